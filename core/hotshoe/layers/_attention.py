from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from hotshoe.layers._model import Cut, ModelContext, WeightedLayer, WeightSpec
from hotshoe.plugin import AttentionInputs, AttentionSpec, Feature, ModelLoadError


class Attention(WeightedLayer):
    """Attends through the platform's backend. A model's i-th, in the order of its modules, takes `batch.layer(i)`.

    With `sinks` it has a weight of that name: a learned score for each head that joins every softmax, as in gpt-oss.
    """

    sinks: Tensor

    def __init__(self, context: ModelContext, spec: AttentionSpec, *, sinks: bool = False) -> None:
        super().__init__(context)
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
        uses: dict[Feature, bool] = {
            "attention_sinks": sinks,
            "chunked_attention": spec.chunk is not None,
            "narrow_values": spec.output_size < spec.head_size and not spec.latent,
            "latent_attention": spec.latent,
        }
        self.needed_features = tuple(feature for feature, used in uses.items() if used)
        if sinks:
            cut = Cut(0, (heads,)) if ranks.count > 1 else None
            self._sinks_spec = WeightSpec("sinks", ((spec.heads,),), cut=cut)

    def weight_specs(self) -> Sequence[WeightSpec]:
        return () if self._sinks_spec is None else (self._sinks_spec,)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs) -> Tensor:
        """Map [tokens, heads, size] inputs to [tokens, heads * the size of a value]."""
        if self._sinks_spec is not None:
            mixed = self._backend.with_sinks(query, key, value, inputs.cache, inputs.metadata, self.spec, self.sinks)
        elif inputs.cache is None:
            mixed = self._backend.cacheless(query, key, value, inputs.metadata, self.spec)
        else:
            mixed = self._backend.paged(query, key, value, inputs.cache, inputs.metadata, self.spec)
        return mixed.flatten(1)
