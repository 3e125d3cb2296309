"""compressed-tensors: fp8 or int8 as they are, integers of 4 or 8 bits packed into words, NVFP4 or MXFP4."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import (
    ACTIVATION_SCALES,
    Block,
    BuiltInFormat,
    expect_activation_scales,
    expect_scales,
    group_block,
    names_module,
    require_option,
    stated_block,
    with_optional,
)
from hotshoe.checkpoint.formats._fp4 import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    mxfp4_layout,
    mxfp4_shard,
    nvfp4_layout,
    nvfp4_shard,
)
from hotshoe.checkpoint.formats._unpacking import (
    eight_bit_layout,
    eight_bit_shard,
    four_bit_codes,
    nibbles_of,
    per_block,
    per_group,
    signed_bytes,
    sorted_by_group,
)
from hotshoe.plugin import EightBitWeight, FourBitWeight, StoredModule, WeightLayout, WeightShard

_FORMATS = (
    None,
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
)
_STRATEGIES = (None, "tensor", "channel", "group", "tensor_group", "block")
_GLOBAL_SCALE = "weight_global_scale"
_OPTIONAL = ("weight_zero_point", "weight_g_idx", *ACTIVATION_SCALES)


class CompressedTensors(BuiltInFormat):
    """Reads checkpoints saved by the compressed-tensors library."""

    telltale = "weight_scale"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        require_option("format", config.get("format"), *_FORMATS)
        require_option("sparsity_config.format", (config.get("sparsity_config") or {}).get("format"), None, "dense")
        if config.get("transform_config"):
            raise ValueError("transform_config (rotated weights) is not supported")
        groups = (config.get("config_groups") or {}).values()
        self._schemes: list[Mapping[str, Any]] = [each for each in groups if each.get("weights")]
        for scheme in self._schemes:
            weights = scheme["weights"]
            bits = weights.get("num_bits", 8)
            require_option("format", scheme.get("format"), *_FORMATS)
            require_option("num_bits", bits, 4, 8)
            require_option("strategy", weights.get("strategy"), *_STRATEGIES)
            if bits == 4 and weights.get("type") == "float":
                require_option("group_size", weights.get("group_size"), NVFP4_GROUP, MXFP4_GROUP)
                require_option("symmetric", weights.get("symmetric", True), True)
            if bits == 8 and not weights.get("symmetric", True):
                raise ValueError("8-bit weights are supported only with symmetric=True")

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        if "weight_shape" in present:
            return with_optional(present, ("weight_packed", "weight_scale", "weight_shape"), *_OPTIONAL)
        is_fp4 = str(self.config.get("format")).endswith("fp4-pack-quantized")
        if "weight_packed" in present or (is_fp4 and "weight_scale" in present and "weight" not in present):
            return with_optional(present, ("weight_packed", "weight_scale"), _GLOBAL_SCALE, *ACTIVATION_SCALES)
        if "weight_scale" in present:
            return with_optional(present, ("weight", "weight_scale"), *_OPTIONAL)
        return None

    def inspect(self, module: StoredModule) -> WeightLayout:
        outputs, inputs = module.shape
        headers = module.headers
        if (
            "weight_packed" in headers
            and "weight_shape" not in headers
            and headers["weight_packed"].dtype != torch.int32
        ):
            return _fp4_layout(module)
        scheme = self._scheme_for(module.path)
        weights = scheme.get("weights", {})
        activations = scheme.get("input_activations")
        bits = 8
        if "weight_packed" in headers:
            shapes = {bits: (outputs, math.ceil(inputs * bits / 32)) for bits in (weights.get("num_bits", 4), 4, 8)}
            stored = module.expect("weight_packed", [torch.int32], *shapes.values())
            module.expect("weight_shape", [torch.int64, torch.int32], (2,))
            bits = next(bits for bits, shape in shapes.items() if shape == stored)
        else:
            module.expect("weight", [torch.int8, torch.float8_e4m3fn], module.shape)
        grid = module.expect("weight_scale")
        block = self.block_of(module, grid, [_declared_block(weights, module.shape)], by_row=bits == 4)
        expect_scales(module, "weight_scale", block)
        expect_activation_scales(module, static=bool(activations) and not scheme["input_activations"].get("dynamic"))

        if "weight_zero_point" in headers or not weights.get("symmetric", True):
            module.expect("weight_zero_point")
            if bits == 4 and headers["weight_zero_point"].dtype == torch.int32:
                module.expect(
                    "weight_zero_point", [torch.int32], (math.ceil(outputs / 8), math.ceil(inputs / block[1]))
                )
            else:  # as older releases saved it
                module.expect("weight_zero_point", [torch.int8, torch.float8_e4m3fn], grid)
        if "weight_g_idx" in headers or weights.get("actorder") in ("group", "dynamic", True):
            module.expect("weight_g_idx", [torch.int32, torch.int64], (inputs,))
        if bits == 8:
            dtype = headers["weight"].dtype if "weight" in headers else torch.int8
            return eight_bit_layout(dtype, module.shape, block, permuted="weight_g_idx" in headers)
        if block[0] > 1 and block != module.shape:
            raise ValueError("4-bit weights with strategy='block' are not supported")
        return WeightLayout(kind="4bit", shape=module.shape, block=(1, block[1]), permuted="weight_g_idx" in headers)

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight | FourBitWeight:
        if shard.layout.has_table:
            return _fp4_shard(tensors, shard)
        groups = tensors.get("weight_g_idx")
        zeros = tensors.get("weight_zero_point")
        if groups is not None and (groups == -1).all():  # it was never filled in
            groups = None
        permutation = sorted_by_group(groups, shard)
        if shard.layout.kind != "4bit" and zeros is not None and zeros.float().any():
            raise ValueError("8-bit weights are supported only if they are symmetric")
        if "weight" in tensors:
            return eight_bit_shard(tensors["weight"], tensors["weight_scale"], shard, permutation)

        shape = tensors["weight_shape"].tolist()
        if shape != list(shard.layout.shape):
            raise ValueError(f"its weight_shape is {shape}, but its config implies {list(shard.layout.shape)}")
        words = tensors["weight_packed"]
        block = shard.block
        scales = per_block(tensors["weight_scale"], shard).float()
        if shard.layout.kind == "int8":
            values = signed_bytes(words, shard, permutation)
            return EightBitWeight(values=values, scales=scales, block=block, permutation=permutation)
        if zeros is None:
            zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
        elif zeros.dtype == torch.int32:
            zeros = per_group(nibbles_of(zeros.T, shard.rows).T, shard)
        else:
            zeros = (per_block(zeros, shard) + 8).to(torch.uint8)
        codes = four_bit_codes(words, shard, permutation)
        return FourBitWeight(codes=codes, scales=scales, group_size=block[1], zeros=zeros, permutation=permutation)

    def _scheme_for(self, path: str) -> Mapping[str, Any]:
        """Return the config's quantisation scheme for a module.

        A target that names the module beats a pattern, and a pattern beats the name of a class.
        """
        targets = [(str(target), scheme) for scheme in self._schemes for target in scheme.get("targets", ())]
        class_name = "Embedding" if "embed" in path else "Linear"
        matches = [
            *(scheme for target, scheme in targets if target == path),
            *(scheme for target, scheme in targets if names_module(target, path)),
            *(scheme for target, scheme in targets if target == class_name),
        ]
        if matches:
            return matches[0]
        return self._schemes[0] if len(self._schemes) == 1 else {}


def _fp4_layout(module: StoredModule) -> WeightLayout:
    outputs, inputs = module.shape
    module.expect("weight_packed", [torch.uint8], (outputs, inputs // 2))
    expect_activation_scales(module, static=False)
    if _GLOBAL_SCALE in module.headers or module.headers["weight_scale"].dtype == torch.float8_e4m3fn:
        return nvfp4_layout(module, "weight_scale", _GLOBAL_SCALE)
    return mxfp4_layout(module, "weight_scale")


def _fp4_shard(tensors: Mapping[str, Tensor], shard: WeightShard) -> FourBitWeight:
    if _GLOBAL_SCALE not in tensors:
        return mxfp4_shard(tensors["weight_packed"], tensors["weight_scale"], shard)
    scales = shard.per_block(tensors["weight_scale"]).float() / tensors[_GLOBAL_SCALE].float()  # ModelOpt's multiplies
    return nvfp4_shard(tensors["weight_packed"], scales, shard)


def _declared_block(weights: Mapping[str, Any], shape: tuple[int, int]) -> Block:
    if weights.get("strategy") == "block":
        return stated_block(weights.get("block_structure"))
    if weights.get("strategy") == "tensor":
        return shape
    return group_block(weights.get("group_size"), shape[1])
