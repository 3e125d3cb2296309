"""Checking, cutting and joining packed weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor

from hotshoe._types.errors import ConfigurationError
from hotshoe.plugin import PackedWeight

RUN = 32
"""The inputs whose codes are packed together."""

_PER_ROW = ("codes", "scales", "offsets", "group_scales", "group_offsets")


def inputs_of(weight: PackedWeight) -> int:
    return weight.scales.shape[1] * weight.block_size


def bytes_per_row(weight: PackedWeight) -> int:
    return sum(tensor.shape[1] * tensor.itemsize for tensor in _per_row(weight).values())


def check_packed(weight: PackedWeight, shape: tuple[int, int]) -> None:
    """Raise ValueError unless the weight is as its class describes. Kernels index by these shapes unchecked."""
    outputs, inputs = shape
    two_levels = weight.group_scales is not None
    if weight.bits not in (2, 3, 4, 5, 6, 8) or not 0 <= weight.zero < 2**weight.bits:
        raise ValueError(f"codes cannot have {weight.bits} bits and the zero point {weight.zero}")
    if weight.block_size < RUN or weight.block_size % RUN or inputs % weight.block_size:
        raise ValueError(f"{inputs} inputs do not make whole blocks of {weight.block_size}, in runs of {RUN}")
    if weight.group_size not in ((16, 32) if two_levels else (weight.block_size,)):
        raise ValueError(f"blocks of {weight.block_size} cannot have groups of {weight.group_size}")
    if (weight.group_offsets is not None) != (two_levels and weight.offsets is not None):
        raise ValueError("its offsets must have as many levels as its scales")
    if weight.scales.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"its scales are {weight.scales.dtype}, not a 16-bit float type")
    per_block = (weight.scales.dtype, (outputs, inputs // weight.block_size))
    per_group = (torch.int8, (outputs, inputs // weight.group_size))
    expected = {
        "codes": (torch.uint8, (outputs, inputs * weight.bits // 8)),
        "scales": per_block,
        "offsets": per_block,
        "group_scales": per_group,
        "group_offsets": per_group,
        "table": (torch.int8, (2**weight.bits,)),
    }
    for name, (dtype, size) in expected.items():
        tensor = getattr(weight, name)
        if tensor is None:
            continue
        if (tensor.dtype, tensor.shape) != (dtype, size):
            raise ValueError(f"its {name} are {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(size)}")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ValueError(f"its {name} hold NaN or infinite values")


def cut_columns(weight: PackedWeight, columns: range) -> PackedWeight:
    """Keep some of the inputs. Blocks that the edges pass through are divided, and the pieces repeat their scale."""
    if len(columns) == inputs_of(weight):
        return weight
    if columns.start % RUN or len(columns) % RUN:
        raise ConfigurationError(f"packed weights come in runs of {RUN}, so a rank cannot hold {len(columns)} inputs")
    block_size = math.gcd(weight.block_size, columns.start, len(columns))
    blocks = torch.arange(columns.start, columns.stop, block_size) // weight.block_size

    def own(name: str, tensor: Tensor) -> Tensor:
        if name in ("scales", "offsets"):
            return tensor[:, blocks]
        start, stop = (edge * tensor.shape[1] // inputs_of(weight) for edge in (columns.start, columns.stop))
        return tensor[:, start:stop].contiguous()

    return replace(map_rows(weight, own), block_size=block_size, group_size=min(weight.group_size, block_size))


def reorder_columns(weight: PackedWeight, order: Tensor) -> PackedWeight:
    """Divide the inputs into `len(order)` equal spans, and make span i the old `order[i]`. Blocks are divided too."""
    span = inputs_of(weight) // len(order)
    if span % RUN:
        raise ValueError(f"packed weights come in runs of {RUN}, so heads of {span} inputs cannot be put in order")
    block_size = math.gcd(weight.block_size, span)

    def reordered(name: str, tensor: Tensor) -> Tensor:
        if name in ("scales", "offsets"):
            tensor = tensor.repeat_interleave(weight.block_size // block_size, dim=1)
        return torch.unflatten(tensor, 1, (len(order), -1))[:, order].flatten(1)

    return replace(map_rows(weight, reordered), block_size=block_size, group_size=min(weight.group_size, block_size))


def join_packed(parts: Sequence[PackedWeight]) -> PackedWeight | None:
    """Stack the parts' rows, or return None if they differ in anything but their values."""
    first = parts[0]
    if any(_description(part) != _description(first) for part in parts):
        return None
    return map_rows(first, lambda name, _: torch.cat([getattr(part, name) for part in parts]))


def map_rows(weight: PackedWeight, change: Callable[[str, Tensor], Tensor]) -> PackedWeight:
    """Replace each tensor that has a row for every output by `change(its name, it)`."""
    changed = {name: change(name, tensor) for name, tensor in _per_row(weight).items()}
    return replace(weight, **changed)  # type: ignore[arg-type]


def _per_row(weight: PackedWeight) -> dict[str, Tensor]:
    return {name: tensor for name in _PER_ROW if (tensor := getattr(weight, name)) is not None}


def _description(weight: PackedWeight) -> dict[str, object]:
    described = {field.name: getattr(weight, field.name) for field in fields(weight)}
    described.update({name: tensor.dtype for name, tensor in _per_row(weight).items()})
    described["table"] = None if weight.table is None else weight.table.tolist()
    return described
