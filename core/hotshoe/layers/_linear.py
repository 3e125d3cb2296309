"""Layers that hold a matrix. Their sizes are the whole model's, however many ranks share it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from hotshoe.layers._lora import LoraStacks
from hotshoe.layers._model import Cut, ModelContext, WeightedLayer, WeightSpec
from hotshoe.plugin import AttentionSpec, Matrix


class Linear(WeightedLayer):
    """`x @ weight.T + bias`. Several `outputs` make one fused layer out of as many in the checkpoint.

    With `split="outputs"` each rank computes its share of every part. With `split="inputs"` each takes such a share,
    and all get the whole result. Otherwise every rank holds the whole layer.
    """

    weight: Matrix
    _lora: LoraStacks | None

    def __init__(
        self,
        context: ModelContext,
        inputs: int,
        outputs: int | Sequence[int],
        *,
        bias: bool,
        split: Literal["outputs", "inputs"] | None = None,
    ) -> None:
        super().__init__(context)
        self.inputs = inputs
        self.outputs = (outputs,) if isinstance(outputs, int) else tuple(outputs)
        self._has_bias = bias
        self._lora = None
        self.bias: Tensor | None
        self.register_buffer("bias", None)
        self._cut: Cut | None = None
        if split and context.ranks.count > 1:
            sizes = self.outputs if split == "outputs" else [inputs] * len(self.outputs)
            self._cut = Cut(int(split == "inputs"), tuple(context.ranks.share(size, "features") for size in sizes))
        self._sums_ranks = self._cut is not None and split == "inputs"

    def weight_specs(self) -> Sequence[WeightSpec]:
        shapes = tuple((size, self.inputs) for size in self.outputs)
        weight = WeightSpec("weight", shapes, is_matrix=True, cut=self._cut)
        bias = WeightSpec("bias", tuple((size,) for size in self.outputs), cut=None if self._sums_ranks else self._cut)
        return (weight, bias) if self._has_bias else (weight,)

    def forward(self, x: Tensor) -> Tensor:
        ranks = self.context.ranks
        y = self.weight.linear(x, None if self._sums_ranks and ranks.index else self.bias)
        if self._lora is not None:
            y = self._lora.forward(y, x)
        return ranks.sum(y) if self._sums_ranks else y


class QKVLinear(Linear):
    """The fused projection before attention. Each rank computes its own heads."""

    def __init__(self, context: ModelContext, inputs: int, spec: AttentionSpec, *, bias: bool) -> None:
        ranks, size = context.ranks, spec.head_size
        super().__init__(context, inputs, [spec.heads * size, spec.kv_heads * size, spec.kv_heads * size], bias=bias)
        own = (ranks.share(spec.heads, "attention heads"), ranks.heads(spec.kv_heads), ranks.heads(spec.kv_heads))
        self._heads = [len(heads) for heads in own]
        self._head_size = size
        if ranks.count > 1:
            self._cut = Cut(0, tuple(range(heads.start * size, heads.stop * size) for heads in own))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Return queries, keys and values, each [tokens, its heads, head size]."""
        return self.separate(self.all_heads(x))

    def all_heads(self, x: Tensor) -> Tensor:
        """Return the three in one [tokens, heads, head size] tensor with no gaps."""
        heads: Tensor = super().forward(x).unflatten(-1, (-1, self._head_size))
        return heads

    def separate(self, heads: Tensor) -> tuple[Tensor, ...]:
        """Cut the result of `all_heads` into queries, keys and values."""
        return heads.split_with_sizes(self._heads, dim=1)


class Embedding(WeightedLayer):
    """A lookup table. With `split`, which is worth it for a vocabulary, each rank holds a share of the entries."""

    weight: Matrix

    def __init__(self, context: ModelContext, entries: int, size: int, *, split: bool = False) -> None:
        super().__init__(context)
        self.shape = (entries, size)
        ranks = context.ranks
        self._cut: Cut | None = None
        if split and ranks.count > 1 and entries >= ranks.count**2:
            # Shares are equal, so the last reaches back into its neighbour's if the entries do not divide.
            share = -(-entries // ranks.count)
            self._first_owned = ranks.index * share
            start = min(self._first_owned, entries - share)
            self._cut = Cut(0, (range(start, start + share),))

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (WeightSpec("weight", (self.shape,), is_matrix=True, cut=self._cut),)

    def forward(self, ids: Tensor) -> Tensor:
        if self._cut is None:
            return self.weight.rows(ids)
        (held,) = self._cut.ranges
        foreign = (ids < self._first_owned) | (ids >= held.stop)
        found = self.weight.rows((ids - held.start).masked_fill(foreign, 0))
        return self.context.ranks.sum(found.masked_fill(foreign[:, None], 0))


class PositionEmbedding(WeightedLayer):
    """Learned positions. Position 0 is row `first` of the checkpoint's table; the rows before it are not loaded."""

    weight: Matrix

    def __init__(self, context: ModelContext, positions: int, size: int, *, first: int = 0) -> None:
        super().__init__(context)
        self._shape = (first + positions, size)
        self._cut = Cut(0, (range(first, first + positions),)) if first else None

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (WeightSpec("weight", (self._shape,), is_matrix=True, cut=self._cut),)

    def forward(self, positions: Tensor) -> Tensor:
        return self.weight.rows(positions)


class OutputHead(WeightedLayer):
    """Logits over the vocabulary. When `tied` it shares the embedding's matrix, unless the file has its own."""

    weight: Matrix

    def __init__(self, context: ModelContext, embedding: Embedding, *, tied: bool) -> None:
        super().__init__(context)
        self._embedding = (embedding,)  # in a tuple, or torch would adopt it as a second child
        self._tied = tied

    def weight_specs(self) -> Sequence[WeightSpec]:
        (embedding,) = self._embedding
        return (WeightSpec("weight", (embedding.shape,), required=not self._tied, is_matrix=True, cut=embedding._cut),)

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        super().load(weights or {"weight": self._embedding[0].weight})

    def forward(self, hidden: Tensor) -> Tensor:
        (embedding,) = self._embedding
        own = self.weight.linear(hidden, None)
        if embedding._cut is None:
            return own
        logits = self.context.ranks.gather(own)
        last, repeated = logits.shape[1] - own.shape[1], logits.shape[1] - embedding.shape[0]
        return torch.cat((logits[:, :last], logits[:, last + repeated :]), dim=-1) if repeated else logits
