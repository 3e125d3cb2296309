"""A `PackedWeight` as the panels that csrc/packed.h describes."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import PackedWeight

_LARGEST_BLOCK = 256
# As `with_scheme` lists them: bits, whether there is a table, the levels' range, group size, whether there are two
# levels of scales. A weight takes the first that it fits.
_SCHEMES = (
    (4, False, (-16, 16), 32, False),
    (5, False, (-16, 16), 32, False),
    (5, False, (-32, 32), 32, False),
    (8, False, (-128, 127), 32, False),
    (4, True, (-16, 16), 32, False),
    (4, True, (-128, 127), 32, False),
    (2, False, (-32, 32), 16, True),
    (3, False, (-32, 32), 16, True),
    (4, False, (0, 15), 32, True),
    (5, False, (-32, 32), 32, True),
    (6, False, (-32, 32), 16, True),
    (4, True, (-128, 127), 32, True),
)


def packed_format(weight: PackedWeight) -> Tensor | None:
    """Return the bytes of the C++ `PackedFormat`, or None if no kernel takes such a weight."""
    tabled = weight.table is not None
    levels: list[int] = [-weight.zero, 2**weight.bits - 1 - weight.zero]
    if weight.table is not None:
        levels = weight.table.tolist()
    described = (weight.bits, tabled, weight.group_size, weight.group_scales is not None)
    if weight.block_size > _LARGEST_BLOCK:
        return None
    for scheme, (bits, has_table, (lowest, highest), group_size, two_levels) in enumerate(_SCHEMES):
        if described != (bits, has_table, group_size, two_levels) or min(levels) < lowest or max(levels) > highest:
            continue
        zero = -lowest if tabled else weight.zero
        table = bytes(level + zero for level in levels) if tabled else b""
        flags = (weight.offsets is not None, weight.scales.dtype == torch.bfloat16)
        fields = struct.pack("<5i16s", scheme, zero, weight.block_size, *flags, table)
        return torch.frombuffer(bytearray(fields), dtype=torch.uint8)
    return None


def packed_panels(weight: PackedWeight, panel_columns: int, allocate: Callable[[int], Tensor]) -> Tensor:
    """Interleave the rows of each panel. Codes move as whole words, and nothing is widened."""
    outputs, blocks = weight.scales.shape
    missing = -outputs % panel_columns
    pieces = [weight.codes.view(torch.int32), weight.group_scales, weight.group_offsets, weight.scales, weight.offsets]
    present = [piece for piece in pieces if piece is not None]
    widths = [piece.shape[1] // blocks * piece.itemsize * panel_columns for piece in present]
    shape = ((outputs + missing) // panel_columns, blocks, sum(widths))
    panels = allocate(torch.Size(shape).numel()).view(shape)
    for piece, target in zip(present, panels.split(widths, dim=-1), strict=True):
        padded = functional.pad(piece, (0, 0, 0, missing)) if missing else piece
        by_panel = padded.unflatten(0, (-1, panel_columns)).unflatten(2, (blocks, -1))
        target.view(piece.dtype).unflatten(2, (-1, panel_columns)).copy_(by_panel.permute(0, 2, 3, 1))
    return panels
