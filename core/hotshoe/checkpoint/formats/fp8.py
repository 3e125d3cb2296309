"""e4m3 weights beside the scales that they are multiplied by."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import (
    ACTIVATION_SCALES,
    BuiltInFormat,
    expect_activation_scales,
    expect_scales,
    require_option,
    stated_block,
    with_optional,
)
from hotshoe.checkpoint.formats._unpacking import eight_bit_layout, eight_bit_shard
from hotshoe.plugin import EightBitWeight, FourBitWeight, StoredModule, WeightLayout, WeightShard


class Fp8(BuiltInFormat):
    """Reads FP8 checkpoints.

    They have one `weight_scale` for the tensor or for each row, or `weight_scale_inv` for blocks, which is no inverse.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        require_option("fmt", config.get("fmt"), None, "e4m3")
        require_option("activation_scheme", config.get("activation_scheme"), None, "dynamic", "static")
        sizes = config.get("weight_block_size")
        self._block = None if sizes is None else stated_block(sizes)
        self.telltale = "weight_scale_inv" if self._block else "weight_scale"

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        scale = _scale_among(present)
        if scale not in present:
            return None
        return with_optional(present, ("weight", scale), *ACTIVATION_SCALES)

    def inspect(self, module: StoredModule) -> WeightLayout:
        scale = _scale_among(module.headers)
        declared = [self._block] if self._block else [module.shape, (1, module.shape[1])]
        block = self.block_of(module, module.expect(scale), declared, by_row=False)
        module.expect("weight", [torch.float8_e4m3fn], module.shape)
        expect_scales(module, scale, block)
        expect_activation_scales(module, static=self.config.get("activation_scheme") == "static")
        return eight_bit_layout(torch.float8_e4m3fn, module.shape, block)

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight | FourBitWeight:
        return eight_bit_shard(tensors["weight"], tensors[_scale_among(tensors)], shard)


class FbgemmFp8(Fp8):
    """Reads Meta's FP8 checkpoints, which always have a `weight_scale` for each row."""

    def inspect(self, module: StoredModule) -> WeightLayout:
        expect_scales(module, "weight_scale", (1, module.shape[1]))
        return super().inspect(module)


def _scale_among(present: Collection[str]) -> str:
    return "weight_scale_inv" if "weight_scale_inv" in present else "weight_scale"
