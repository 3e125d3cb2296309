"""Reading one rank's share of a weight. Headers are checked at once; values when the share is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hotshoe._types.errors import ConfigurationError, ModelLoadError, one_line
from hotshoe.checkpoint.layouts import as_slice, joined, layout_within, size_of
from hotshoe.checkpoint.packed import bytes_per_row, cut_columns
from hotshoe.checkpoint.quantised import Weight, check_decoded, cut, is_finite
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import WeightedLayer, WeightSpec
from hotshoe.plugin import PackedWeight, ShardableFormat, StoredModule, WeightFormat, WeightLayout, WeightShard
from hotshoe.portable import dequantize

if TYPE_CHECKING:
    from hotshoe.checkpoint.quantizer import Quantizer

PLAIN_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Share = tuple[range, ...]
"""A range along each axis."""


class Wanted(NamedTuple):
    """A tensor that a layer looks for in the files: a whole weight, or one part of a fused one."""

    name: str
    shape: tuple[int, ...]
    transposed: bool
    shares: tuple[Share, ...]
    """What this rank holds of it. There are several if the tensor is fused in the file and each part is cut."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape


class Part(NamedTuple):
    """One rank's share of one stored weight: its size on the device, and how to read it."""

    size: int
    read: Callable[[], Weight]
    layout: WeightLayout | None = None


def size_on_device(parts: Sequence[Part]) -> int:
    layouts = [part.layout for part in parts if part.layout]
    if layouts and len(layouts) == len(parts):
        whole = joined(layouts)
        if whole:
            return size_of(whole)
    return sum(part.size for part in parts)


def dense_parts(
    tensor: StoredTensor,
    origin: str,
    wanted: Wanted,
    layer: WeightedLayer,
    spec: WeightSpec,
    quantizer: Quantizer | None,
) -> Iterator[Part]:
    where = f"the tensor {tensor.name} of {origin}"
    if isinstance(tensor.dtype, str) or tensor.dtype not in PLAIN_FLOATS:
        raise ModelLoadError(f"{where} is {tensor.dtype}, not a plain float type")
    if tensor.shape != wanted.stored_shape:
        implied = list(wanted.stored_shape)
        raise ModelLoadError(f"{where} has shape {list(tensor.shape)}, but its config implies {implied}")
    if spec.is_matrix and not wanted.transposed and tensor.read_rows:
        empty = tensor.read_rows(range(0))
        if isinstance(empty, PackedWeight):
            if quantizer:
                raise ConfigurationError(f"{origin} is quantised already, so leave out quantization")
            yield from (_packed_part(tensor.read_rows, empty, *share) for share in wanted.shares)
            return
    precision = layer.context.precision
    dtype = spec.dtype or ((precision.weights or tensor.dtype) if spec.is_matrix else precision.activations)

    def read(share: Share, dtype: torch.dtype) -> Tensor:
        stored_share = share[::-1] if wanted.transposed else share
        stored = tensor.read()[tuple(map(as_slice, stored_share))]
        values = stored.to(dtype).contiguous()
        if not is_finite(values):
            raise _not_finite(tensor, f" as {dtype}" if is_finite(stored) else "")
        return values.T if wanted.transposed else values

    def read_and_round(share: Share, dtype: torch.dtype, quantizer: Quantizer) -> Weight:
        return quantizer(layer, read(share, dtype))

    for share in wanted.shares:
        shape = tuple(map(len, share))
        size = quantizer.size(layer, shape) if quantizer and spec.is_matrix else None
        if quantizer and size is not None:
            yield Part(size, partial(read_and_round, share, tensor.dtype, quantizer))
        else:
            yield Part(math.prod(shape) * dtype.itemsize, partial(read, share, dtype))


def _packed_part(read_rows: Callable[[range], Weight], empty: PackedWeight, rows: range, columns: range) -> Part:
    def read() -> Weight:
        whole_rows = read_rows(rows)
        assert isinstance(whole_rows, PackedWeight)
        return cut_columns(whole_rows, columns)

    return Part(len(rows) * bytes_per_row(cut_columns(empty, columns)), read)


def dequantised(parts: Sequence[Part], wanted: Wanted, dtype: torch.dtype) -> list[Part]:
    """Return the parts of a weight, which may be quantised, as plain tensors."""

    def read(part: Part) -> Tensor:
        weight = part.read()
        return weight if isinstance(weight, Tensor) else dequantize(weight).to(dtype)

    sizes = [math.prod(map(len, share)) * dtype.itemsize for share in wanted.shares]
    return [Part(size, partial(read, part)) for size, part in zip(sizes, parts, strict=False)]


def same_share(one: StoredTensor, other: StoredTensor, wanted: Wanted) -> bool:
    own = tuple(map(as_slice, wanted.shares[0]))
    return one.dtype == other.dtype and torch.equal(one.read()[own], other.read()[own])


def quantised_parts(
    tensors: Mapping[str, StoredTensor], module: StoredModule, wanted: Wanted, reader: WeightFormat, *, exact: bool
) -> Iterator[Part]:
    if isinstance(reader, ShardableFormat):
        with _naming(module):
            layout = reader.layout(module)
            for rows, columns in wanted.shares:
                shard = WeightShard(layout=layout, rows=rows, columns=columns, integer_products=not exact)
                own = layout_within(shard)
                yield Part(size_of(own), partial(_decode_shard, tensors, module, reader, shard), own)
        return
    # Of any other format we know only its size in the files, and it has to be decoded whole.
    stored_size = sum(tensor.size for tensor in tensors.values())
    for rows, columns in wanted.shares:
        size = stored_size * len(rows) * len(columns) // math.prod(module.shape)
        yield Part(size, partial(_decode_and_cut, tensors, module, reader, rows, columns))


def _decode_shard(
    tensors: Mapping[str, StoredTensor], module: StoredModule, reader: ShardableFormat, shard: WeightShard
) -> Weight:
    # A lone value may leave no trace in the weight: it is for the activations, or it is a divisor.
    mapped = {
        suffix: _read_finite(each) if math.prod(each.shape) == 1 else each.read() for suffix, each in tensors.items()
    }
    with _naming(module):
        weight = reader.decode_shard(mapped, shard)
        try:
            check_decoded(weight, (len(shard.rows), len(shard.columns)), module.shape[1])
        except ValueError:
            for tensor in sorted(tensors.values(), key=lambda each: each.size):  # which of them is to blame?
                _read_finite(tensor)
            raise
    return weight


def _decode_and_cut(
    tensors: Mapping[str, StoredTensor], module: StoredModule, reader: WeightFormat, rows: range, columns: range
) -> Weight:
    with _naming(module):
        weight = reader.decode({suffix: _read_finite(tensor) for suffix, tensor in tensors.items()}, module.shape)
        check_decoded(weight, module.shape, module.shape[1])
        return cut(weight, rows, columns)


@contextmanager
def _naming(module: StoredModule) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else one_line(error)
        raise ModelLoadError(f"the module {module.path} of {module.origin} cannot be decoded: {cause}") from error


def _read_finite(tensor: StoredTensor) -> Tensor:
    values = tensor.read()
    if not is_finite(values):
        raise _not_finite(tensor)
    return values


def _not_finite(tensor: StoredTensor, cause: str = "") -> ModelLoadError:
    return ModelLoadError(f"the tensor {tensor.name} holds NaN or infinite values{cause}")
