"""compressed-tensors: fp8 or int8 as they are, or integers of 4 or 8 bits packed into words."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
from hotshoe.checkpoint.formats._base import (
    ACTIVATION_SCALES,
    Block,
    BuiltInFormat,
    StoredModule,
    group_block,
    names_module,
    require_option,
    stated_block,
    with_optional,
)
from hotshoe.checkpoint.formats._unpacking import (
    eight_bit_layout,
    eight_bit_window,
    four_bit_codes,
    nibbles_of,
    per_block,
    per_group,
    signed_bytes,
    sorted_by_group,
)
from hotshoe.checkpoint.layouts import Layout, Window
from hotshoe.plugin import EightBitWeight, FourBitWeight

_FORMATS = (None, "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense")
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
            is_float = weights.get("type") == "float"
            require_option("format", scheme.get("format"), *_FORMATS)
            supported_bits = (8,) if is_float else (4, 8)
            require_option("num_bits", bits, *supported_bits)
            require_option("strategy", weights.get("strategy"), None, "tensor", "channel", "group", "block")
            if bits == 8 and not weights.get("symmetric", True):
                raise ValueError("8-bit weights are supported only with symmetric=True")

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        if "weight_packed" in present or "weight_shape" in present:
            return with_optional(present, ("weight_packed", "weight_scale", "weight_shape"), *_OPTIONAL)
        if "weight_scale" in present:
            return with_optional(present, ("weight", "weight_scale"), *_OPTIONAL)
        return None

    def layout(self, module: StoredModule) -> Layout:
        outputs, inputs = module.shape
        headers = module.headers
        scheme = self._scheme_for(module.path)
        weights = scheme.get("weights", {})
        activations = scheme.get("input_activations")
        bits = 8
        if "weight_packed" in headers:
            shapes = {bits: (outputs, ceil_div(inputs * bits, 32)) for bits in (weights.get("num_bits", 4), 4, 8)}
            module.expect("weight_packed", [torch.int32], *shapes.values())
            module.expect("weight_shape", [torch.int64, torch.int32], (2,))
            bits = next(bits for bits, shape in shapes.items() if shape == module.shape_of("weight_packed"))
        else:
            module.expect("weight", [torch.int8, torch.float8_e4m3fn], module.shape)
        grid = module.shape_of("weight_scale")
        block = self.block_of(module, grid, [_declared_block(weights, module.shape)], by_row=bits == 4)
        module.expect_scales("weight_scale", block)
        module.expect_activation_scales(static=bool(activations) and not scheme["input_activations"].get("dynamic"))

        if "weight_zero_point" in headers or not weights.get("symmetric", True):
            module.shape_of("weight_zero_point")
            if bits == 4 and headers["weight_zero_point"].dtype == torch.int32:
                module.expect("weight_zero_point", [torch.int32], (ceil_div(outputs, 8), ceil_div(inputs, block[1])))
            else:  # as older releases saved it
                module.expect("weight_zero_point", [torch.int8, torch.float8_e4m3fn], grid)
        if "weight_g_idx" in headers or weights.get("actorder") in ("group", "dynamic", True):
            module.expect("weight_g_idx", [torch.int32, torch.int64], (inputs,))
        if bits == 8:
            dtype = headers["weight"].dtype if "weight" in headers else torch.int8
            return eight_bit_layout(dtype, module.shape, block)
        if block[0] > 1 and block != module.shape:
            raise ValueError("4-bit weights with strategy='block' are not supported")
        return Layout(kind="4bit", shape=module.shape, block=(1, block[1]), permuted="weight_g_idx" in headers)

    def read(self, tensors: Mapping[str, Tensor], layout: Layout, window: Window) -> EightBitWeight | FourBitWeight:
        groups = tensors.get("weight_g_idx")
        zeros = tensors.get("weight_zero_point")
        if groups is not None and (groups == -1).all():  # it was never filled in
            groups = None
        permutation = sorted_by_group(groups, layout, window)
        if layout.kind != "4bit" and zeros is not None and zeros.float().any():
            raise ValueError("8-bit weights are supported only if they are symmetric")
        if "weight" in tensors:
            return eight_bit_window(tensors["weight"], tensors["weight_scale"], layout, window)

        shape = tensors["weight_shape"].tolist()
        if shape != list(layout.shape):
            raise ValueError(f"its weight_shape is {shape}, but its config implies {list(layout.shape)}")
        words = tensors["weight_packed"]
        block = layout.within(window).block
        scales = per_block(tensors["weight_scale"], layout, window).float()
        if layout.kind == "int8":
            return EightBitWeight(values=signed_bytes(words, window), scales=scales, block=block)
        if zeros is None:
            zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
        elif zeros.dtype == torch.int32:
            zeros = per_group(nibbles_of(zeros.T, window.rows).T, layout, window)
        else:
            zeros = (per_block(zeros, layout, window) + 8).to(torch.uint8)
        codes = four_bit_codes(words, window, permutation)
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


def _declared_block(weights: Mapping[str, Any], shape: tuple[int, int]) -> Block:
    if weights.get("strategy") == "block":
        return stated_block(weights.get("block_structure"))
    if weights.get("strategy") == "tensor":
        return shape
    return group_block(weights.get("group_size"), shape[1])
