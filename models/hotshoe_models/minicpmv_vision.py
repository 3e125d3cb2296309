"""MiniCPM-V 2.6's image encoder: a SigLIP tower, and a resampler whose learnt queries sum up its patches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hotshoe.layers import (
    Activation,
    Attention,
    Embedding,
    ImageEncoder,
    ImagePiece,
    LayerNorm,
    Linear,
    ModelContext,
    QKVLinear,
    WeightedLayer,
    WeightSpec,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, Matrix, ModelLoadError
from hotshoe_models.minicpmv_slicing import Slicer

_EPS = 1e-6
_RESAMPLER_HEAD_SIZE = 128


def _bidirectional(heads: int, size: int) -> AttentionSpec:
    return AttentionSpec(heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, causal=False)


def _matrix(context: ModelContext, weight: Tensor | Matrix) -> Matrix:
    """For a weight that the file stores in some other shape than [outputs, inputs]."""
    assert isinstance(weight, Tensor)
    return context.ops.dense(weight.cpu().to(context.precision.weights or weight.dtype).contiguous())


class PatchEmbedding(WeightedLayer):
    """A convolution whose stride is its size, which is a matrix over flattened patches."""

    bias: Tensor

    def __init__(self, context: ModelContext, size: int, patch_size: int) -> None:
        super().__init__(context)
        self._shape = (size, 3, patch_size, patch_size)

    def weight_specs(self) -> Sequence[WeightSpec]:
        return WeightSpec("weight", (self._shape,)), WeightSpec("bias", (self._shape[:1],))

    def load(self, weights: Mapping[str, Any]) -> None:
        self.weight = _matrix(self.context, weights["weight"].flatten(1))
        super().load({"bias": weights["bias"]})

    def forward(self, patches: Tensor) -> Tensor:
        return self.weight.linear(patches.to(self.bias.dtype), self.bias)


class TowerBlock(nn.Module):
    """One pre-norm block of the SigLIP tower."""

    def __init__(self, config: Mapping[str, Any], context: ModelContext) -> None:
        super().__init__()
        size = config["hidden_size"]
        inner_size = config["intermediate_size"]
        heads = config["num_attention_heads"]
        spec = _bidirectional(heads, size // heads)
        eps = config.get("layer_norm_eps", _EPS)
        self.layer_norm1 = LayerNorm(context, size, eps)
        self.layer_norm2 = LayerNorm(context, size, eps)
        self.self_attn = nn.ModuleDict(
            {"qkv_proj": QKVLinear(context, size, spec, bias=True), "out_proj": Linear(context, size, size, bias=True)}
        )
        self.attention = Attention(context, spec)
        self.mlp = nn.ModuleDict(
            {"fc1": Linear(context, size, inner_size, bias=True), "fc2": Linear(context, inner_size, size, bias=True)}
        )
        self.activation = Activation(context, config.get("hidden_act", "gelu_pytorch_tanh"))

    def forward(self, hidden: Tensor, residual: Tensor, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        hidden, residual = self.layer_norm1.after_adding(hidden, residual)
        hidden = self.self_attn["out_proj"](self.attention(*self.self_attn["qkv_proj"](hidden), inputs))
        hidden, residual = self.layer_norm2.after_adding(hidden, residual)
        return self.mlp["fc2"](self.activation(self.mlp["fc1"](hidden))), residual


class Tower(nn.Module):
    """The SigLIP vision transformer."""

    def __init__(self, config: Mapping[str, Any], context: ModelContext, depth: int) -> None:
        super().__init__()
        size = config["hidden_size"]
        patch_size = config["patch_size"]
        self.patch_embedding = PatchEmbedding(context, size, patch_size)
        self.position_embedding = Embedding(context, (config["image_size"] // patch_size) ** 2, size)
        self.blocks = nn.ModuleList(TowerBlock(config, context) for _ in range(depth))
        self.post_layernorm = LayerNorm(context, size, config.get("layer_norm_eps", _EPS))

    def forward(self, patches: Tensor, positions: Tensor, inputs: AttentionInputs) -> Tensor:
        hidden = self.patch_embedding(patches)
        residual = self.position_embedding(positions)
        for block in self.blocks:
            hidden, residual = block(hidden, residual, inputs)
        return self.post_layernorm.after_adding(hidden, residual)[0]


class CrossAttention(WeightedLayer):
    """Attention from the resampler's queries to the patches.

    Laid out as torch's MultiheadAttention. Backends take as many queries as keys, so the queries are repeated.
    """

    def __init__(self, context: ModelContext, size: int) -> None:
        super().__init__(context)
        self._size = size
        heads = size // _RESAMPLER_HEAD_SIZE
        self.attention = Attention(context, _bidirectional(heads, size // heads))
        self.out_proj = Linear(context, size, size, bias=True)

    def weight_specs(self) -> Sequence[WeightSpec]:
        size = self._size
        return WeightSpec("in_proj_weight", ((3 * size, size),)), WeightSpec("in_proj_bias", ((3 * size,),))

    def load(self, weights: Mapping[str, Any]) -> None:
        self._matrices = [_matrix(self.context, part) for part in weights["in_proj_weight"].chunk(3)]
        self._biases = [part.clone() for part in weights["in_proj_bias"].chunk(3)]

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, inputs: AttentionInputs) -> Tensor:
        query, key, value = (
            matrix.linear(x, bias).unflatten(-1, (self.attention.spec.heads, -1))
            for x, matrix, bias in zip((queries, keys, values), self._matrices, self._biases, strict=True)
        )
        copies = math.ceil(len(key) / len(query))
        repeated = query.repeat(copies, 1, 1)[: len(key)]
        result: Tensor = self.out_proj(self.attention(repeated, key, value, inputs)[: len(query)])
        return result


class Resampler(WeightedLayer):
    """Sums up a piece's patches in a fixed number of features, by cross-attention."""

    query: Tensor
    frequencies: Tensor

    def __init__(self, context: ModelContext, queries: int, inputs: int, size: int) -> None:
        super().__init__(context)
        self._shape = (queries, size)
        self.kv_proj = nn.Identity() if inputs == size else Linear(context, inputs, size, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (LayerNorm(context, size, _EPS) for _ in range(3))
        self.attn = CrossAttention(context, size)

    def weight_specs(self) -> Sequence[WeightSpec]:
        return WeightSpec("query", (self._shape,)), WeightSpec("proj", ((self._shape[1],) * 2,))

    def load(self, weights: Mapping[str, Any]) -> None:
        count = self._shape[1] // 4
        frequencies = (10000 ** -(torch.arange(count, dtype=torch.float64) / count)).float()
        self.proj = _matrix(self.context, weights["proj"].T)
        super().load({"query": weights["query"], "frequencies": frequencies.to(self.context.device)})

    def forward(self, patches: Tensor, columns: Tensor, rows: Tensor, inputs: AttentionInputs) -> Tensor:
        ops = self.context.ops
        values = self.ln_kv(self.kv_proj(patches))
        angles = (ops.rotary_angles(each, self.frequencies, 1.0).chunk(2, dim=-1) for each in (columns, rows))
        positions = torch.cat([part for cosines, sines in angles for part in (sines, cosines)], dim=-1)
        mixed = self.attn(self.ln_q(self.query), ops.add(values, positions.to(values.dtype)), values, inputs)
        return self.proj.linear(self.ln_post(mixed), None)


class MiniCPMVision(ImageEncoder):
    """The whole image encoder: the tower, then the resampler."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        tower = config.vision_config
        slicing = getattr(config, "slice_config", None) or {}
        slicer = Slicer(
            side=slicing.get("scale_resolution", 448),
            patch_size=tower["patch_size"],
            most_slices=slicing.get("max_slice_nums", 9) if getattr(config, "slice_mode", True) else 1,
            features=getattr(config, "query_num", 64),
            numbers_images=getattr(config, "use_image_id", True),
        )
        if 2 * slicer.features > (slicer.side // slicer.patch_size) ** 2:
            raise ModelLoadError(f"slices of side {slicer.side} have too few patches for {slicer.features} queries")
        super().__init__(context, slicer, hidden_size=config.hidden_size, most_patches=slicer.most_patches)
        self._slicer = slicer
        self._positions_per_side = tower["image_size"] // tower["patch_size"]
        depth = tower["num_hidden_layers"] - bool(getattr(config, "drop_vision_last_layer", True))
        self.vpm = Tower(tower, self.context, depth)
        self.resampler = Resampler(self.context, slicer.features, tower["hidden_size"], config.hidden_size)

    def patches(self, pixels: NDArray[np.uint8]) -> Sequence[NDArray[Any]]:
        size = self._slicer.patch_size
        side = self._positions_per_side
        height = pixels.shape[0] // size
        width = pixels.shape[1] // size
        flat = pixels.reshape(height, size, width, size, 3).transpose(0, 2, 4, 1, 3).reshape(height * width, -1)
        rows, columns = np.divmod(np.arange(height * width, dtype=np.int32), width)
        # Whatever its shape, a piece is stretched over the whole square of learnt positions.
        positions = side * (side * rows // height) + side * columns // width
        return (flat.astype(np.float32) / 255 - 0.5) / 0.5, positions, columns, rows

    def blank_piece(self) -> ImagePiece:
        size = self._slicer.patch_size
        features = self._slicer.features
        return ImagePiece(np.zeros((size, size * features, 3), np.uint8), features)

    def forward(self, patches: Sequence[Tensor], inputs: AttentionInputs) -> Tensor:
        pixels, positions, columns, rows = patches
        features: Tensor = self.resampler(self.vpm(pixels, positions, inputs), columns, rows, inputs)
        return features
