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
from hotshoe.checkpoint.formats._base import ACTIVATION_SCALES, BuiltInFormat, StoredModule
from hotshoe.checkpoint.layouts import Layout, Window, as_slice, joined
from hotshoe.checkpoint.packed import bytes_per_row, cut_columns
from hotshoe.checkpoint.quantised import Weight, check_decoded, cut, is_finite
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import WeightedLayer, WeightSpec
from hotshoe.plugin import PackedWeight, WeightFormat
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
    layout: Layout | None = None


def size_on_device(parts: Sequence[Part]) -> int:
    layouts = [part.layout for part in parts if part.layout]
    if layouts and len(layouts) == len(parts):
        whole = joined(layouts)
        if whole:
            return whole.size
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
            yield from (_packed_part(tensor.read_rows, empty, Window(*share)) for share in wanted.shares)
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


def _packed_part(read_rows: Callable[[range], Weight], empty: PackedWeight, window: Window) -> Part:
    def read() -> Weight:
        rows = read_rows(window.rows)
        assert isinstance(rows, PackedWeight)
        return cut_columns(rows, window.columns)

    return Part(len(window.rows) * bytes_per_row(cut_columns(empty, window.columns)), read)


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
    tensors: Mapping[str, StoredTensor], module: StoredModule, wanted: Wanted, reader: WeightFormat
) -> Iterator[Part]:
    windows = [Window(*share) for share in wanted.shares]
    if isinstance(reader, BuiltInFormat):
        with _naming(module):
            layout = reader.inspect(module)
            for window in windows:
                own = layout.within(window)
                yield Part(own.size, partial(_read_window, tensors, module, reader, layout, window), own)
        return
    # Of any other format we know only its size in the files, and it has to be decoded whole.
    stored_size = sum(tensor.size for tensor in tensors.values())
    for window in windows:
        size = stored_size * math.prod(window.shape) // math.prod(module.shape)
        yield Part(size, partial(_decode_and_cut, tensors, module, reader, window))


def _read_window(
    tensors: Mapping[str, StoredTensor], module: StoredModule, reader: BuiltInFormat, layout: Layout, window: Window
) -> Weight:
    for suffix in tensors.keys() & ACTIVATION_SCALES:
        _read_finite(tensors[suffix])
    with _naming(module):
        weight = reader.read({suffix: tensor.read() for suffix, tensor in tensors.items()}, layout, window)
        try:
            check_decoded(weight, window.shape, is_cut=window.shape != module.shape)
        except ValueError:
            for tensor in sorted(tensors.values(), key=lambda each: each.size):  # which of them is to blame?
                _read_finite(tensor)
            raise
    return weight


def _decode_and_cut(
    tensors: Mapping[str, StoredTensor], module: StoredModule, reader: WeightFormat, window: Window
) -> Weight:
    with _naming(module):
        weight = reader.decode({suffix: _read_finite(tensor) for suffix, tensor in tensors.items()}, module.shape)
        check_decoded(weight, module.shape)
        return cut(weight, window)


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
