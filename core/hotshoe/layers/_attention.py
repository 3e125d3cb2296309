from torch import Tensor, nn

from hotshoe.layers._model import ModelContext
from hotshoe.plugin import AttentionSpec, Batch, ModelLoadError


class Attention(nn.Module):
    """Attends through the platform's backend. `index` counts the model's attention layers from 0."""

    def __init__(self, context: ModelContext, index: int, spec: AttentionSpec) -> None:
        super().__init__()
        if spec.heads % spec.kv_heads:
            raise ModelLoadError(f"{spec.heads} attention heads cannot share {spec.kv_heads} key-value heads evenly")
        if context.task == "generate" and not spec.causal:
            raise ModelLoadError("this model's attention is bidirectional, so it cannot generate; use runner='pooling'")
        self.index = index
        self.spec = spec
        self._backend = context.attention

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """Map [tokens, heads, size] inputs to [tokens, heads * size]."""
        if batch.cache is None:
            mixed = self._backend.cacheless(query, key, value, batch.attention, self.spec)
        else:
            mixed = self._backend.paged(query, key, value, batch.cache[self.index], batch.attention, self.spec)
        return mixed.flatten(1)
