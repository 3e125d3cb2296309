"""The kinds of transformers modules whose work our layers take over, one file each."""

from hotshoe_models.fallback._adapters.attention import AttentionAdapter
from hotshoe_models.fallback._adapters.base import Adapter
from hotshoe_models.fallback._adapters.experts import ExpertsAdapter
from hotshoe_models.fallback._adapters.llama4 import Llama4MixtureAdapter, QueryTemperatureAdapter
from hotshoe_models.fallback._adapters.matrices import EmbeddingAdapter, LinearAdapter
from hotshoe_models.fallback._adapters.mlp import ActivationAdapter, MLPAdapter
from hotshoe_models.fallback._adapters.norms import NormAdapter
from hotshoe_models.fallback._adapters.other_weights import OtherWeightsAdapter
from hotshoe_models.fallback._adapters.recurrent import GatedDeltaNetAdapter, Mamba2Adapter, ShortConvAdapter
from hotshoe_models.fallback._adapters.rotary import RotaryAdapter
from hotshoe_models.fallback._adapters.router import RouterAdapter

ADAPTERS: tuple[type[Adapter], ...] = (
    GatedDeltaNetAdapter,
    Mamba2Adapter,
    ShortConvAdapter,
    QueryTemperatureAdapter,
    RotaryAdapter,
    AttentionAdapter,
    ExpertsAdapter,
    Llama4MixtureAdapter,
    RouterAdapter,
    MLPAdapter,
    ActivationAdapter,
    NormAdapter,
    EmbeddingAdapter,
    LinearAdapter,
    OtherWeightsAdapter,
)
"""In the order in which they go over a model. Each sees only what those before it have left."""
