"""MXFP4, as gpt-oss is published: 4-bit floats, of which each 32 share a power of two."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import BuiltInFormat, StoredModule
from hotshoe.checkpoint.layouts import Layout, Window, as_slice
from hotshoe.plugin import FourBitWeight

_GROUP = 32
# Twice each e2m1 value, so that all are whole numbers; the scales are halved to match.
_LEVELS = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], dtype=torch.float32)
# A scale's byte is its exponent, biased by 127. The highest stands for NaN.
_SCALES = torch.tensor([*(2.0 ** (byte - 128) for byte in range(255)), torch.nan])


class Mxfp4(BuiltInFormat):
    """Reads a matrix's `blocks`, two weights to a byte with the first in the low half, and its `scales`."""

    telltale = "blocks"

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        return ("blocks", "scales") if "blocks" in present or "scales" in present else None

    def layout(self, module: StoredModule) -> Layout:
        outputs, inputs = module.shape
        if inputs % _GROUP:
            raise ValueError(f"its {inputs} inputs do not make whole groups of {_GROUP}")
        module.expect("blocks", [torch.uint8], (outputs, inputs // _GROUP, _GROUP // 2))
        module.expect("scales", [torch.uint8], (outputs, inputs // _GROUP))
        return Layout(kind="4bit", shape=module.shape, block=(1, _GROUP), has_table=True)

    def read(self, tensors: Mapping[str, Tensor], layout: Layout, window: Window) -> FourBitWeight:
        columns = slice(window.columns.start // 2, window.columns.stop // 2)
        return FourBitWeight(
            codes=tensors["blocks"].flatten(1)[as_slice(window.rows), columns].contiguous(),
            scales=_SCALES[layout.per_block(tensors["scales"], window).int()],
            group_size=layout.within(window).block[1],
            table=_LEVELS,
            integer_products=not self.exact,
        )
