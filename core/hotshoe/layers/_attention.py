from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from hotshoe.layers._model import Cut, ModelContext, WeightedLayer, WeightSpec
from hotshoe.plugin import AttentionInputs, AttentionSpec, Feature, ModelLoadError


class Attention(WeightedLayer):
    """Attends through the platform's backend. A model's i-th, in the order of its modules, takes `batch.layer(i)`.

    With `sinks` it has a weight of that name: a learned score for each head that joins every softmax, as in gpt-oss.
    `position_bias` gives the table of `AttentionBackend.with_position_bias` for this rank's heads, as in MPNet.
    """

    sinks: Tensor

    def __init__(
        self,
        context: ModelContext,
        spec: AttentionSpec,
        *,
        sinks: bool = False,
        position_bias: Callable[[], Tensor] | None = None,
    ) -> None:
        super().__init__(context)
        if sinks and position_bias:
            raise ModelLoadError("attention cannot have both sinks and a position bias")
        if spec.heads % spec.kv_heads:
            raise ModelLoadError(f"{spec.heads} attention heads cannot share {spec.kv_heads} key-value heads evenly")
        if context.task == "generate" and not spec.causal:
            raise ModelLoadError("this model's attention is bidirectional, so it cannot generate; use runner='pooling'")
        if spec.output_size > spec.head_size:
            raise ModelLoadError(f"values of size {spec.value_size} cannot be wider than keys of {spec.head_size}")
        ranks = context.ranks
        heads = ranks.share(spec.heads, "attention heads")
        self.spec = replace(spec, heads=len(heads), kv_heads=len(ranks.heads(spec.kv_heads)))
        """With only this rank's heads. The projection that follows needs `split="inputs"`."""
        self._backend = context.attention
        self._sinks_spec: WeightSpec | None = None
        self._position_bias = position_bias
        self._lookahead: Callable[[Tensor], Tensor] | None = None
        uses: dict[Feature, bool] = {
            "attention_sinks": sinks,
            "position_bias": position_bias is not None,
            "chunked_attention": spec.chunk is not None,
            "narrow_values": spec.output_size < spec.head_size and not spec.latent,
            "latent_attention": spec.latent,
        }
        self.needed_features = tuple(feature for feature, used in uses.items() if used)
        if sinks:
            cut = Cut(0, (heads,)) if ranks.count > 1 else None
            self._sinks_spec = WeightSpec("sinks", ((spec.heads,),), cut=cut)

    def look_ahead(self, counts: Callable[[Tensor], Tensor]) -> None:
        """Let tokens see ahead, as in `AttentionBackend.with_lookahead`. `counts` is the `forward` of a side buffer."""
        if self._sinks_spec or self._position_bias:
            raise ModelLoadError("attention with sinks or a position bias cannot look ahead")
        self._lookahead = counts
        self.needed_features += ("lookahead",)

    def weight_specs(self) -> Sequence[WeightSpec]:
        return () if self._sinks_spec is None else (self._sinks_spec,)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs) -> Tensor:
        """Map [tokens, heads, size] inputs to [tokens, heads * the size of a value]."""
        paged = (query, key, value, inputs.cache, inputs.metadata, self.spec)
        if self._sinks_spec is not None:
            mixed = self._backend.with_sinks(*paged, self.sinks)
        elif self._position_bias is not None:
            mixed = self._backend.with_position_bias(*paged, self._position_bias())
        elif self._lookahead is not None:
            mixed = self._backend.with_lookahead(*paged, self._lookahead(query))
        elif inputs.cache is None:
            mixed = self._backend.cacheless(query, key, value, inputs.metadata, self.spec)
        else:
            mixed = self._backend.paged(*paged)
        return mixed.flatten(1)


class PositionBias(WeightedLayer):
    """A learned score for each head and each bucket of distances, stored as [buckets, heads]. Layers may share one.

    `rows` has the bucket of each distance from a query to a key, from `-reach` to `reach`.
    """

    weight: Tensor
    _table: Tensor

    def __init__(self, context: ModelContext, heads: int, buckets: int, *, rows: Sequence[int]) -> None:
        super().__init__(context)
        self._shape = (buckets, heads)
        self._rows = list(rows)

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (WeightSpec("weight", (self._shape,)),)

    def after_loading(self) -> None:
        own = self.context.ranks.share(self._shape[1], "attention heads")
        table = self.weight.cpu()[self._rows, own.start : own.stop].T.contiguous()
        self.register_buffer("_table", table.to(self.context.device))

    def forward(self) -> Tensor:
        """Return the table that `Attention` takes."""
        return self._table
