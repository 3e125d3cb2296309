"""The kinds of transformers modules whose work our layers take over, one file each."""

from hotshoe_models.fallback._adapters.attention import AttentionAdapter
from hotshoe_models.fallback._adapters.base import Adapter
from hotshoe_models.fallback._adapters.matrices import EmbeddingAdapter, LinearAdapter
from hotshoe_models.fallback._adapters.other_weights import OtherWeightsAdapter

ADAPTERS: tuple[type[Adapter], ...] = (
    AttentionAdapter,
    EmbeddingAdapter,
    LinearAdapter,
    OtherWeightsAdapter,
)
"""In the order in which they go over a model. Each sees only what those before it have left."""
