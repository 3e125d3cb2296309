"""The one loader. Every tensor that a model needs must be in the files, and every tensor there must have a place."""

import fnmatch
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hotshoe._errors import ModelLoadError, one_line
from hotshoe.checkpoint.quantised import Weight, check_decoded, kind_of, to_matrix
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import CheckpointNames, WeightedLayer, WeightSpec
from hotshoe.plugin import Matrix, WeightFormat, WeightKind

_NAMES_SHOWN = 4


class Wanted(NamedTuple):
    """A tensor that a layer looks for in the files: a whole weight, or one part of a fused one."""

    name: str
    shape: tuple[int, ...]
    transposed: bool

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape


class _Part(NamedTuple):
    size: int
    read: Callable[[], Weight]


def wanted_tensors(root: nn.Module, names: CheckpointNames) -> Iterator[tuple[WeightedLayer, WeightSpec, list[Wanted]]]:
    for path, layer in root.named_modules():
        for spec in layer.weight_specs() if isinstance(layer, WeightedLayer) else ():
            stored = [""]
            for component in f"{path}.{spec.name}".split("."):
                renamed = names.renames.get(component, component)
                parts = (renamed,) if isinstance(renamed, str) else renamed
                stored = [f"{name}.{part}".strip(".") for name in stored for part in parts]
            shapes = spec.shapes
            if len(stored) == 1:  # a layer that we fuse may be fused in the file already
                shapes = ((sum(shape[0] for shape in shapes), *shapes[0][1:]),)
            transposed = spec.is_matrix and path.rpartition(".")[2] in names.transposed
            yield layer, spec, [Wanted(name, shape, transposed) for name, shape in zip(stored, shapes, strict=True)]


class WeightLoader:
    """Matches a module tree to stored tensors by their headers alone, so every mismatch shows before any is read."""

    def __init__(
        self,
        root: nn.Module,
        names: CheckpointNames,
        tensors: Mapping[str, StoredTensor],
        origin: str,
        weight_format: WeightFormat | None = None,
        device_kinds: Collection[WeightKind] = (),
    ) -> None:
        self._root = root
        self._names = names
        self._origin = origin
        self._format = weight_format
        self._device_kinds = device_kinds
        self._prefix = f"{names.base}." if any(name.startswith(f"{names.base}.") for name in tensors) else ""
        self._unclaimed = self._by_plain_name(tensors.values())
        self._missing: list[str] = []
        self._layers: dict[WeightedLayer, list[tuple[WeightSpec, list[_Part]]]] = {}
        roots_in_use = set()
        for layer, spec, wanted in wanted_tensors(root, names):
            roots_in_use.add(wanted[0].name.partition(".")[0])
            parts = [part for each in wanted if (part := self._claim(layer, spec, each))]
            self._layers.setdefault(layer, []).extend([(spec, parts)] * bool(parts))

        unexpected = [each.name for name, each in self._unclaimed.items() if not self._is_harmless(name, roots_in_use)]
        faults = [_listing(self._missing, "lacks"), _listing(unexpected, "has no place in the model for")]
        if any(faults):
            raise ModelLoadError(f"{origin} {', and '.join(filter(None, faults))}")

    @property
    def size(self) -> int:
        """The bytes that the weights will take on the device."""
        return sum(part.size for weights in self._layers.values() for _, parts in weights for part in parts)

    def load(self, advance: Callable[[int], None]) -> None:
        """Fill every layer, telling `advance` of the bytes as they are done."""
        for layer, weights in self._layers.items():
            layer.load({spec.name: _to_device(layer, spec, [part.read() for part in parts]) for spec, parts in weights})
            advance(sum(part.size for _, parts in weights for part in parts))
        for module in self._root.modules():
            if isinstance(module, WeightedLayer):
                module.after_loading()

    def _by_plain_name(self, tensors: Collection[StoredTensor]) -> dict[str, StoredTensor]:
        found: dict[str, StoredTensor] = {}
        for tensor in tensors:
            path, dot, last = tensor.name.removeprefix(self._prefix).rpartition(".")
            other = found.setdefault(path + dot + self._names.old_spellings.get(last, last), tensor)
            if other is not tensor:
                raise ModelLoadError(f"{self._origin} has one tensor twice, as {other.name} and as {tensor.name}")
        return found

    def _claim(self, layer: WeightedLayer, spec: WeightSpec, wanted: Wanted) -> _Part | None:
        # Whether a module is quantised is read from its own tensors, never from a list in the config.
        if self._format and spec.is_matrix:
            module = wanted.name.removesuffix(spec.name)
            present = [name.removeprefix(module) for name in self._unclaimed if name.startswith(module)]
            if present and (needed := self._format.needs(present)) is not None:
                return self._claim_quantised(self._format, module, needed, wanted)

        tensor = self._take(wanted.name, required=spec.required)
        if tensor is None:
            return None
        where = f"the tensor {tensor.name} of {self._origin}"
        if tensor.shape != wanted.stored_shape:
            implied = list(wanted.stored_shape)
            raise ModelLoadError(f"{where} has shape {list(tensor.shape)}, but its config implies {implied}")
        if isinstance(tensor.dtype, str):
            raise ModelLoadError(f"{where} is {tensor.dtype}, not a plain float type")
        precision = layer.context.precision
        dtype = (precision.weights or tensor.dtype) if spec.is_matrix else precision.activations

        def read() -> Tensor:
            values = _read_finite(tensor, dtype)
            return values.T if wanted.transposed else values

        return _Part(math.prod(tensor.shape) * dtype.itemsize, read)

    def _claim_quantised(self, reader: WeightFormat, module: str, needed: Collection[str], wanted: Wanted) -> _Part:
        tensors = {suffix: tensor for suffix in needed if (tensor := self._take(module + suffix, required=True))}
        where = f"the module {self._as_in_file(module.rstrip('.'))} of {self._origin}"
        outputs, inputs = wanted.shape

        def read() -> Weight:
            stored = {suffix: _read_finite(tensor, None) for suffix, tensor in tensors.items()}
            try:
                weight = reader.decode(stored, (outputs, inputs))
                check_decoded(weight, (outputs, inputs))
            except Exception as error:
                raise ModelLoadError(f"{where} cannot be decoded: {one_line(error)}") from error
            if kind_of(weight) not in self._device_kinds:
                raise ModelLoadError(
                    f"{where} is {kind_of(weight)}, and the device takes {', '.join(self._device_kinds)}"
                )
            return weight

        return _Part(sum(tensor.size for tensor in tensors.values()), read)

    def _take(self, name: str, *, required: bool) -> StoredTensor | None:
        if required and name not in self._unclaimed:
            self._missing.append(self._as_in_file(name))
        return self._unclaimed.pop(name, None)

    def _as_in_file(self, name: str) -> str:
        return name if name.partition(".")[0] in self._names.heads else self._prefix + name

    def _is_harmless(self, name: str, roots_in_use: Collection[str]) -> bool:
        # Another task's head is harmless. A stray tensor on a head in use, such as a bias, is not.
        root = name.partition(".")[0]
        if root in self._names.heads and root not in roots_in_use:
            return True
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._names.ignored)


def _read_finite(tensor: StoredTensor, dtype: torch.dtype | None) -> Tensor:
    values = tensor.read() if dtype is None else tensor.read().to(dtype)
    if not isinstance(tensor.dtype, str) and not all(extreme.isfinite() for extreme in values.aminmax()):
        cause = "" if tensor.dtype == values.dtype else f" as {dtype}"
        raise ModelLoadError(f"the tensor {tensor.name} holds NaN or infinite values{cause}")
    return values


def _to_device(layer: WeightedLayer, spec: WeightSpec, parts: Sequence[Weight]) -> Tensor | Matrix:
    if spec.is_matrix:
        return to_matrix(parts, layer.context.ops)
    return torch.cat([part for part in parts if isinstance(part, Tensor)]).to(layer.context.device)


def _listing(names: Sequence[str], verb: str) -> str:
    if not names:
        return ""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"{verb} the tensor{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"
