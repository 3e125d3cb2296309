"""Random packed weights, in each layout that checkpoints have."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.plugin import PackedWeight


class PackedLayout(NamedTuple):
    """All that describes a `PackedWeight` but its shape and values."""

    bits: int
    zero: int = 0
    group_size: int | None = None
    """None for one level of scales."""
    has_offsets: bool = False
    table_reach: int = 0
    """The size of the largest level in its table, if it has one."""
    scale_type: torch.dtype = torch.float16


PACKED_LAYOUTS = {
    "4 bits": PackedLayout(4, zero=8),
    "4 bits with offsets": PackedLayout(4, has_offsets=True),
    "5 bits": PackedLayout(5, zero=16),
    "5 bits with offsets": PackedLayout(5, has_offsets=True),
    "8 bits": PackedLayout(8, zero=128),
    "a table of small levels": PackedLayout(4, table_reach=12, scale_type=torch.bfloat16),
    "a table": PackedLayout(4, table_reach=127),
    "2 bits on two levels": PackedLayout(2, group_size=16, has_offsets=True),
    "3 bits on two levels": PackedLayout(3, zero=4, group_size=16),
    "5 bits on two levels": PackedLayout(5, group_size=32, has_offsets=True),
    "6 bits on two levels": PackedLayout(6, zero=32, group_size=16),
    "a table on two levels": PackedLayout(4, group_size=32, table_reach=127),
    "4 bits on two levels": PackedLayout(4, group_size=32, has_offsets=True),
}


def random_packed(layout: PackedLayout, shape: tuple[int, int], block_size: int = 32) -> PackedWeight:
    """Make a weight whose products are of order one. `block_size` counts only with two levels of scales."""
    outputs, inputs = shape
    if not layout.group_size:
        block_size = 32
    size = (64 if layout.group_size else 1) * math.sqrt(inputs)

    def per_block(reach: int) -> Tensor:
        return (torch.randn(outputs, inputs // block_size) / (size * reach)).to(layout.scale_type)

    def per_group() -> Tensor | None:
        if not layout.group_size:
            return None
        return torch.randint(-128, 128, (outputs, inputs // layout.group_size), dtype=torch.int8)

    reach = layout.table_reach
    return PackedWeight(
        codes=torch.randint(256, (outputs, inputs * layout.bits // 8), dtype=torch.uint8),
        bits=layout.bits,
        scales=per_block(reach or 2 ** (layout.bits - 1)),
        block_size=block_size,
        group_size=layout.group_size or block_size,
        zero=layout.zero,
        table=torch.linspace(-reach, reach, 16).to(torch.int8)[torch.randperm(16)] if reach else None,
        group_scales=per_group(),
        offsets=per_block(1) if layout.has_offsets else None,
        group_offsets=per_group() if layout.has_offsets else None,
    )
