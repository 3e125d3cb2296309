"""What models are made of. Layers call the platform's ops, and allocate nothing until the loader fills them."""

from hotshoe.layers._attention import Attention, PositionBias
from hotshoe.layers._experts import ExpertNames, Experts, RoutedExperts, Router
from hotshoe.layers._images import ImageEncoder, ImagePiece, ImageProcessor, ProcessedImage, WholeImageEncoder
from hotshoe.layers._latent_attention import LatentAttention
from hotshoe.layers._linear import Embedding, Linear, OutputHead, PositionEmbedding, QKVLinear
from hotshoe.layers._mlp import MLP, Activation, GatedMLP, activation_kind
from hotshoe.layers._model import CheckpointNames, Cut, Model, ModelContext, WeightedLayer, WeightSpec
from hotshoe.layers._norms import AcrossHeadsRMSNorm, LayerNorm, RMSNorm
from hotshoe.layers._ranks import Ranks
from hotshoe.layers._rotary import Rotary
from hotshoe.layers._side_buffer import SideBuffer
from hotshoe.layers._state import RecurrentState

__all__ = [
    "MLP",
    "AcrossHeadsRMSNorm",
    "Activation",
    "Attention",
    "CheckpointNames",
    "Cut",
    "Embedding",
    "ExpertNames",
    "Experts",
    "GatedMLP",
    "ImageEncoder",
    "ImagePiece",
    "ImageProcessor",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "Model",
    "ModelContext",
    "OutputHead",
    "PositionBias",
    "PositionEmbedding",
    "ProcessedImage",
    "QKVLinear",
    "RMSNorm",
    "Ranks",
    "RecurrentState",
    "Rotary",
    "RoutedExperts",
    "Router",
    "SideBuffer",
    "WeightSpec",
    "WeightedLayer",
    "WholeImageEncoder",
    "activation_kind",
]
