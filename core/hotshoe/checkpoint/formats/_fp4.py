"""4-bit floats (e2m1), two to a byte with the first in the low half.

In MXFP4 each 32 share a power of two. In NVFP4 each 16 share an fp8 scale, and the whole tensor a float.
"""

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import FLOATS, ONE_VALUE
from hotshoe.checkpoint.formats._unpacking import rows_of
from hotshoe.plugin import FourBitWeight, StoredModule, WeightLayout, WeightShard

MXFP4_GROUP = 32
NVFP4_GROUP = 16

# Twice each e2m1 value, so that all are whole numbers; the scales are halved to match.
_LEVELS = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], dtype=torch.float32)
# A scale's byte is its exponent, biased by 127. The highest stands for NaN.
_HALVED_POWERS = torch.tensor([*(2.0 ** (byte - 128) for byte in range(255)), torch.nan])


def mxfp4_layout(module: StoredModule, scales: str) -> WeightLayout:
    return _layout(module, scales, torch.uint8, MXFP4_GROUP)


def nvfp4_layout(module: StoredModule, scales: str, tensor_scale: str) -> WeightLayout:
    module.expect(tensor_scale, FLOATS, *ONE_VALUE)
    return _layout(module, scales, torch.float8_e4m3fn, NVFP4_GROUP)


def mxfp4_shard(codes: Tensor, exponents: Tensor, shard: WeightShard) -> FourBitWeight:
    halved = _HALVED_POWERS[shard.per_block(exponents).int()]
    return _shard(codes, halved, shard, integer_products=shard.integer_products)


def nvfp4_shard(codes: Tensor, scales: Tensor, shard: WeightShard) -> FourBitWeight:
    """`scales` are the shard's own, in float32, with the tensor's scale applied."""
    return _shard(codes, scales / 2, shard, integer_products=False)


def _layout(module: StoredModule, scales: str, dtype: torch.dtype, group: int) -> WeightLayout:
    outputs, inputs = module.shape
    if inputs % group:
        raise ValueError(f"its {inputs} inputs do not make whole groups of {group}")
    module.expect(scales, [dtype], (outputs, inputs // group))
    return WeightLayout(kind="4bit", shape=module.shape, block=(1, group), has_table=True)


def _shard(codes: Tensor, halved_scales: Tensor, shard: WeightShard, *, integer_products: bool) -> FourBitWeight:
    return FourBitWeight(
        codes=rows_of(codes, shard.rows)[:, shard.columns.start // 2 : shard.columns.stop // 2].contiguous(),
        scales=halved_scales,
        group_size=shard.block[1],
        table=_LEVELS,
        integer_products=integer_products,
    )
