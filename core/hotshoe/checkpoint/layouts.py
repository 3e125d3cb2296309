"""The geometry of a quantised weight, apart from its values: what a cut or a join makes of it, and its size."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hotshoe.plugin import WeightLayout, WeightShard


def size_of(layout: WeightLayout) -> int:
    """Return the bytes that a weight takes on a device."""
    weights = math.prod(layout.shape)
    scales = math.prod(layout.grid)
    permutation = 4 * layout.shape[1] if layout.permuted else 0
    if layout.kind != "4bit":
        return weights + 4 * scales + permutation
    levels = 4 * 16 if layout.has_table else scales
    return weights // 2 + 4 * scales + levels + permutation


def layout_within(shard: WeightShard) -> WeightLayout:
    """Return the layout of a shard as a weight of its own."""
    inputs = len(shard.columns)
    if shard.layout.kind == "4bit" and (shard.columns.start % 2 or inputs % 2):
        raise ValueError(f"4-bit weights come two to a byte, so a device cannot hold {inputs} inputs")
    return replace(shard.layout, shape=(len(shard.rows), inputs), block=shard.block)


def joined(parts: Sequence[WeightLayout]) -> WeightLayout | None:
    """Return the layout of a fused layer's parts as one weight, if they can be one."""
    first = parts[0]
    if len({(part.kind, part.block[1], part.has_table, part.permuted) for part in parts}) > 1:
        return None
    height = math.gcd(*(part.block[0] for part in parts), *(part.shape[0] for part in parts[:-1]))
    outputs = sum(part.shape[0] for part in parts)
    return replace(first, shape=(outputs, first.shape[1]), block=(height, first.block[1]))


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
