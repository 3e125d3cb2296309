from dataclasses import replace

from torch import Tensor, nn

from hotshoe.layers._model import ModelContext
from hotshoe.plugin import AttentionInputs, AttentionSpec, ModelLoadError


class Attention(nn.Module):
    """Attends through the platform's backend. A model's i-th, in the order of its modules, takes `batch.layer(i)`."""

    def __init__(self, context: ModelContext, spec: AttentionSpec) -> None:
        super().__init__()
        if spec.heads % spec.kv_heads:
            raise ModelLoadError(f"{spec.heads} attention heads cannot share {spec.kv_heads} key-value heads evenly")
        if context.task == "generate" and not spec.causal:
            raise ModelLoadError("this model's attention is bidirectional, so it cannot generate; use runner='pooling'")
        ranks = context.ranks
        heads, kv_heads = ranks.share(spec.heads, "attention heads"), ranks.heads(spec.kv_heads)
        self.spec = replace(spec, heads=len(heads), kv_heads=len(kv_heads))
        """With only this rank's heads. The projection that follows needs `split="inputs"`."""
        self._backend = context.attention

    def forward(self, query: Tensor, key: Tensor, value: Tensor, inputs: AttentionInputs) -> Tensor:
        """Map [tokens, heads, size] inputs to [tokens, heads * size]."""
        if inputs.cache is None:
            return self._backend.cacheless(query, key, value, inputs.metadata, self.spec).flatten(1)
        return self._backend.paged(query, key, value, inputs.cache, inputs.metadata, self.spec).flatten(1)
