"""GGUF's block types, rearranged into packed weights. No value changes, and none is widened.

Blocks are first transposed, so that each step works on one 32-bit word of thousands of blocks at once. A "quad" is a
word that holds the codes of four consecutive inputs, one to a byte.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from hotshoe.plugin import PackedWeight

Array = NDArray[Any]
_Fields = dict[str, Array]
"""By name, [the field's elements, blocks]."""

_WEIGHTS_AT_ONCE = 1 << 19  # their quads stay in a core's cache


class BlockType(NamedTuple):
    """A block's fields in the file, and the packed weight that they become."""

    stored: str
    """`name:type*count` for each field, in order."""
    decode: Callable[[_Fields], _Fields]
    """Returns the fields of a `PackedWeight`, with the codes as quads."""
    bits: int
    block_size: int = 32
    group_size: int = 32
    zero: int = 0
    table: Sequence[int] | None = None


def _bits(words: Array, first: int, width: int) -> Array:
    """Take `width` bits of every byte, from bit `first` up."""
    mask = (2**width - 1) * int.from_bytes(b"\1" * words.itemsize, "little")
    taken: Array = words >> words.dtype.type(first) & words.dtype.type(mask)
    return taken


def _spread(words: Array, width: int, stretch: int) -> Array:
    """Give each field of `width` bits its own byte. The lowest of `stretch` words come first, then their next."""
    stretches = words.reshape(len(words) // stretch, stretch, words.shape[1])
    fields = np.concatenate([_bits(stretches, first, width) for first in range(0, 8, width)], axis=1)
    return fields.reshape(len(words) * 8 // width, words.shape[1])


def _simple(block: _Fields) -> _Fields:
    codes = _spread(block["codes"], 4, 4)
    if "fifth_bits" in block:
        nibbles = block["fifth_bits"] >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & np.uint32(15)
        codes |= nibbles * np.uint32(0x02040810) & np.uint32(0x10101010)  # from four adjacent bits to four bytes
    return {"codes": codes, **{name: block[name] for name in ("scales", "offsets") if name in block}}


def _q8_0(block: _Fields) -> _Fields:
    return {"codes": block["codes"] ^ np.uint32(0x80808080), "scales": block["scales"]}


def _mxfp4(block: _Fields) -> _Fields:
    # The table's levels are doubled, so the scale is halved: 2 ** (exponent - 128), as the bits of a bfloat16.
    exponents = block["exponents"].astype(np.int16)
    scales = np.where(exponents < 2, 32 * (exponents + 1), (exponents - 1) << 7).astype(np.int16)
    return {"codes": _spread(block["codes"], 4, 4), "scales": scales}


def _q2_k(block: _Fields) -> _Fields:
    return {
        "codes": _spread(block["codes"], 2, 8),
        "scales": block["scales"],
        "offsets": -block["minimums"],
        "group_scales": _bits(block["groups"], 0, 4),
        "group_offsets": _bits(block["groups"], 4, 4),
    }


def _q3_k(block: _Fields) -> _Fields:
    groups = _spread(block["groups_low"], 4, 8) | _spread(block["groups_high"], 2, 4) << 4
    codes = _spread(block["codes"], 2, 8) | _spread(block["third_bits"], 1, 8) << 2
    return {"codes": codes, "scales": block["scales"], "group_scales": groups - 32}


def _q4_k_or_q5_k(block: _Fields) -> _Fields:
    codes = _spread(block["codes"], 4, 8)
    if "fifth_bits" in block:
        codes |= _spread(block["fifth_bits"], 1, 8) << 4
    # Six bits each. The last four groups have their low bits in `shared`, and the others above the first four's.
    scales, minimums, shared = np.split(block["groups"], 3)
    return {
        "codes": codes,
        "scales": block["scales"],
        "offsets": -block["minimums"],
        "group_scales": np.concatenate([scales & 63, shared & 15 | scales >> 6 << 4]),
        "group_offsets": np.concatenate([minimums & 63, shared >> 4 | minimums >> 6 << 4]),
    }


def _q6_k(block: _Fields) -> _Fields:
    codes = _spread(block["codes"], 4, 16) | _spread(block["high_bits"], 2, 8) << 4
    return {"codes": codes, "scales": block["scales"], "group_scales": block["groups"]}


def _iq4_xs(block: _Fields) -> _Fields:
    groups = _spread(block["groups_low"], 4, 1) | _spread(block["groups_high"], 2, 1) << 4
    return {"codes": _spread(block["codes"], 4, 4), "scales": block["scales"], "group_scales": groups - 32}


_T = GGMLQuantizationType
_K_HEAD = "scales:f2*1 minimums:f2*1 groups:u1*12"
BLOCK_TYPES = {
    _T.Q4_0: BlockType("scales:f2*1 codes:u4*4", _simple, 4, zero=8),
    _T.Q4_1: BlockType("scales:f2*1 offsets:f2*1 codes:u4*4", _simple, 4),
    _T.Q5_0: BlockType("scales:f2*1 fifth_bits:u4*1 codes:u4*4", _simple, 5, zero=16),
    _T.Q5_1: BlockType("scales:f2*1 offsets:f2*1 fifth_bits:u4*1 codes:u4*4", _simple, 5),
    _T.Q8_0: BlockType("scales:f2*1 codes:u4*8", _q8_0, 8, zero=128),
    _T.IQ4_NL: BlockType("scales:f2*1 codes:u4*4", _simple, 4, table=quants.IQ4_NL.kvalues),
    _T.MXFP4: BlockType("exponents:u1*1 codes:u4*4", _mxfp4, 4, table=quants.MXFP4.kvalues),
    _T.Q2_K: BlockType("groups:u1*16 codes:u4*16 scales:f2*1 minimums:f2*1", _q2_k, 2, 256, 16),
    _T.Q3_K: BlockType(
        "third_bits:u4*8 codes:u4*16 groups_low:u1*8 groups_high:u1*4 scales:f2*1", _q3_k, 3, 256, 16, zero=4
    ),
    _T.Q4_K: BlockType(f"{_K_HEAD} codes:u4*32", _q4_k_or_q5_k, 4, 256),
    _T.Q5_K: BlockType(f"{_K_HEAD} fifth_bits:u4*8 codes:u4*32", _q4_k_or_q5_k, 5, 256),
    _T.Q6_K: BlockType("codes:u4*32 high_bits:u4*16 groups:u1*16 scales:f2*1", _q6_k, 6, 256, 16, zero=32),
    _T.IQ4_XS: BlockType(
        "scales:f2*1 groups_high:u1*2 groups_low:u1*4 codes:u4*32", _iq4_xs, 4, 256, table=quants.IQ4_NL.kvalues
    ),
}
# What the decoders' arrays hold. numpy has no bfloat16.
_TORCH_TYPES = {"uint32": torch.uint8, "uint8": torch.int8, "int16": torch.bfloat16, "float16": torch.float16}


def to_packed(kind: BlockType, shape: tuple[int, int], read: Callable[[range], Array]) -> PackedWeight:
    """Make a weight of this shape. `read` returns the bytes of some of its rows, and is asked for a few at a time."""
    outputs, inputs = shape
    fields = [field.replace("*", ":").split(":") for field in kind.stored.split()]
    stored = np.dtype([(name, f"<{element}", (int(count),)) for name, element, count in fields])

    def decoded(blocks: Array) -> _Fields:
        result = kind.decode({name: np.ascontiguousarray(blocks[name].T) for name, *_ in fields})
        return {**result, "codes": _planes(result["codes"], kind.bits)}

    per_row = inputs // kind.block_size
    wholes = {
        name: np.empty((outputs * per_row, len(field)), field.dtype)
        for name, field in decoded(np.empty(0, stored)).items()
    }
    height = max(1, _WEIGHTS_AT_ONCE // inputs)
    for first in range(0, outputs, height):
        rows = range(first, min(first + height, outputs))
        for name, field in decoded(read(rows).reshape(-1).view(stored)).items():
            wholes[name][rows.start * per_row : rows.stop * per_row] = field.T
    tensors = {}
    for name, whole in wholes.items():
        dtype = _TORCH_TYPES[whole.dtype.name]
        by_row = whole.reshape(outputs, per_row * whole.shape[1]).view(f"i{dtype.itemsize}")
        tensors[name] = torch.from_numpy(by_row).view(dtype)
    return PackedWeight(
        bits=kind.bits,
        block_size=kind.block_size,
        group_size=kind.group_size,
        zero=kind.zero,
        table=None if kind.table is None else torch.tensor(kind.table, dtype=torch.int8),
        **tensors,  # type: ignore[arg-type]
    )


def _planes(quads: Array, bits: int) -> Array:
    """Pack each run of eight quads into the bit planes of a `PackedWeight`."""
    runs, blocks = len(quads) // 8, quads.shape[1]
    by_run = quads.reshape(runs, 8, blocks)
    words = np.zeros((runs, bits, blocks), np.uint32)
    low = max(width for width in (2, 4, 8) if width <= bits)
    for first, width in ((0, low), (low, bits - low)):
        if width:
            plane = by_run if width == bits else _bits(by_run, first, width)
            for shift in range(0, 8, width):
                words[:, first : first + width] |= plane[:, shift : shift + width] << np.uint32(shift)
    return words.reshape(runs * bits, blocks)
