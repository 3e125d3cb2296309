"""Layers that hold a matrix."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from hotshoe.layers._model import ModelContext, WeightedLayer, WeightSpec
from hotshoe.plugin import AttentionSpec, Matrix


class Linear(WeightedLayer):
    """`x @ weight.T + bias`. Several `outputs` make one fused layer out of as many in the checkpoint."""

    weight: Matrix

    def __init__(self, context: ModelContext, inputs: int, outputs: int | Sequence[int], *, bias: bool) -> None:
        super().__init__(context)
        self.inputs = inputs
        self.outputs = (outputs,) if isinstance(outputs, int) else tuple(outputs)
        self._has_bias = bias
        self.bias: Tensor | None
        self.register_buffer("bias", None)

    def weight_specs(self) -> Sequence[WeightSpec]:
        weight = WeightSpec("weight", tuple((size, self.inputs) for size in self.outputs), is_matrix=True)
        bias = WeightSpec("bias", tuple((size,) for size in self.outputs))
        return (weight, bias) if self._has_bias else (weight,)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.linear(x, self.bias)


class QKVLinear(Linear):
    """The fused projection before attention."""

    def __init__(self, context: ModelContext, inputs: int, spec: AttentionSpec, *, bias: bool) -> None:
        self._heads = (spec.heads, spec.kv_heads, spec.kv_heads)
        self._head_size = spec.head_size
        super().__init__(context, inputs, [heads * spec.head_size for heads in self._heads], bias=bias)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Return queries, keys and values, each [tokens, its heads, head size]."""
        fused: Tensor = super().forward(x).unflatten(-1, (-1, self._head_size))
        return fused.split_with_sizes(self._heads, dim=1)


class Embedding(WeightedLayer):
    weight: Matrix

    def __init__(self, context: ModelContext, entries: int, size: int) -> None:
        super().__init__(context)
        self.shape = (entries, size)

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (WeightSpec("weight", (self.shape,), is_matrix=True),)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.rows(ids)


class OutputHead(WeightedLayer):
    """Logits over the vocabulary. When `tied` it shares the embedding's matrix, unless the file has its own."""

    weight: Matrix

    def __init__(self, context: ModelContext, embedding: Embedding, *, tied: bool) -> None:
        super().__init__(context)
        self._embedding = (embedding,)  # in a tuple, or torch would adopt it as a second child
        self._tied = tied

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (WeightSpec("weight", (self._embedding[0].shape,), required=not self._tied, is_matrix=True),)

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        super().load(weights or {"weight": self._embedding[0].weight})

    def forward(self, hidden: Tensor) -> Tensor:
        return self.weight.linear(hidden, None)
