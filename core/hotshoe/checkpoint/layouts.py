"""The geometry of a quantised weight, apart from its values: what a cut or a join makes of it, and its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
from hotshoe.plugin import WeightKind


class Window(NamedTuple):
    """The part of a matrix that one rank holds."""

    rows: range
    columns: range

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Window":
        return cls(range(shape[0]), range(shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The kind and shape of a quantised weight, and of its scales."""

    kind: WeightKind
    shape: tuple[int, int]
    block: tuple[int, int]
    """The rows and columns that share a scale. Blocks at the edges may be partial."""
    has_table: bool = False
    permuted: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of the scales."""
        return ceil_div(self.shape[0], self.block[0]), ceil_div(self.shape[1], self.block[1])

    @property
    def size(self) -> int:
        """The bytes that the weight takes on a device."""
        weights = math.prod(self.shape)
        scales = math.prod(self.grid)
        if self.kind != "4bit":
            return weights + 4 * scales
        levels = 4 * 16 if self.has_table else scales
        permutation = 4 * self.shape[1] if self.permuted else 0
        return weights // 2 + 4 * scales + levels + permutation

    def within(self, window: Window) -> "Layout":
        """Return the layout of a window of this weight.

        Blocks that the window's edges pass through are divided, and the pieces repeat their scale.
        """
        height, width = (
            block if len(span) == size else math.gcd(block, span.start, len(span))
            for block, size, span in zip(self.block, self.shape, window, strict=True)
        )
        if self.kind == "4bit":
            if window.columns.start % 2 or len(window.columns) % 2:
                raise ValueError(f"4-bit weights come two to a byte, so a device cannot hold {window.shape[1]} inputs")
            width = math.gcd(width, len(window.columns))
        return replace(self, shape=window.shape, block=(height, width))

    def block_starts(self, window: Window) -> tuple[Tensor, Tensor]:
        """Return the first row and the first column of each block of `within(window)`, counted in the whole."""
        rows, columns = window
        height, width = self.within(window).block
        return torch.arange(rows.start, rows.stop, height), torch.arange(columns.start, columns.stop, width)

    def per_block(self, values: Tensor, window: Window) -> Tensor:
        """Given a value for each block of the whole, return one for each of the window's. No other is read."""
        rows, columns = self.block_starts(window)
        return values[rows[:, None] // self.block[0], columns // self.block[1]]


def joined(parts: Sequence[Layout]) -> Layout | None:
    """Return the layout of a fused layer's parts as one weight, if they can be one."""
    first = parts[0]
    if len({(part.kind, part.block[1], part.has_table, part.permuted) for part in parts}) > 1:
        return None
    height = math.gcd(*(part.block[0] for part in parts), *(part.shape[0] for part in parts[:-1]))
    outputs = sum(part.shape[0] for part in parts)
    return replace(first, shape=(outputs, first.shape[1]), block=(height, first.block[1]))


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
