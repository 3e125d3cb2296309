"""The one loader. Every tensor that a model needs must be in the files, and every tensor there must have a place."""

import fnmatch
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hotshoe._errors import ModelLoadError
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import CheckpointNames, WeightedLayer, WeightSpec

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class _Weight:
    """One of a layer's tensors, and the stored ones that make it up."""

    name: str
    parts: tuple[StoredTensor, ...]
    transposed: bool
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts) * self.dtype.itemsize

    def read(self) -> Tensor:
        tensors = []
        for part in self.parts:
            tensor = part.read().to(self.dtype)
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                cause = "" if part.dtype == self.dtype else f" as {self.dtype}"
                raise ModelLoadError(f"the tensor {part.name} holds NaN or infinite values{cause}")
            tensors.append(tensor.T if self.transposed else tensor)
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class WeightLoader:
    """Matches a module tree to stored tensors by their headers alone, so every mismatch shows before any is read."""

    def __init__(self, root: nn.Module, names: CheckpointNames, tensors: Mapping[str, StoredTensor], origin: str):
        self._names = names
        self._origin = origin
        self._prefix = f"{names.base}." if any(name.startswith(f"{names.base}.") for name in tensors) else ""
        self._unclaimed = self._by_plain_name(tensors.values())
        self._missing: list[str] = []
        self._roots_in_use: set[str] = set()
        self._layers = [
            (layer, [weight for spec in layer.weight_specs() if (weight := self._claim(path, layer, spec))])
            for path, layer in root.named_modules()
            if isinstance(layer, WeightedLayer)
        ]
        unexpected = [tensor.name for name, tensor in self._unclaimed.items() if not self._is_harmless(name)]
        faults = [_listing(self._missing, "lacks"), _listing(unexpected, "has no place in the model for")]
        if any(faults):
            raise ModelLoadError(f"{origin} {', and '.join(filter(None, faults))}")

    @property
    def size(self) -> int:
        """The bytes that the weights will take on the device."""
        return sum(weight.size for _, weights in self._layers for weight in weights)

    def load(self, advance: Callable[[int], None]) -> None:
        """Fill every layer, telling `advance` of the bytes as they are done."""
        for layer, weights in self._layers:
            layer.load({weight.name: weight.read() for weight in weights})
            advance(sum(weight.size for weight in weights))

    def _by_plain_name(self, tensors: Collection[StoredTensor]) -> dict[str, StoredTensor]:
        found: dict[str, StoredTensor] = {}
        for tensor in tensors:
            path, dot, last = tensor.name.removeprefix(self._prefix).rpartition(".")
            other = found.setdefault(path + dot + self._names.old_spellings.get(last, last), tensor)
            if other is not tensor:
                raise ModelLoadError(f"{self._origin} has one tensor twice, as {other.name} and as {tensor.name}")
        return found

    def _claim(self, path: str, layer: WeightedLayer, spec: WeightSpec) -> _Weight | None:
        wanted = self._stored_names(f"{path}.{spec.name}".lstrip("."))
        self._roots_in_use.add(wanted[0].partition(".")[0])
        absent = [name for name in wanted if name not in self._unclaimed]
        parts = tuple(self._unclaimed.pop(name) for name in wanted if name not in absent)
        if absent:
            if spec.required or parts:
                self._missing += map(self._as_in_file, absent)
            return None

        shapes = spec.shapes
        if len(parts) == 1:  # a layer that we fuse may be fused in the file already
            shapes = ((sum(shape[0] for shape in shapes), *shapes[0][1:]),)
        is_matrix = len(shapes[0]) == 2
        transposed = is_matrix and path.rpartition(".")[2] in self._names.transposed
        stored_types = []
        for part, shape in zip(parts, shapes, strict=True):
            expected = shape[::-1] if transposed else shape
            if part.shape != expected:
                raise ModelLoadError(
                    f"the tensor {part.name} of {self._origin} has shape {list(part.shape)}, "
                    f"but its config implies {list(expected)}"
                )
            if isinstance(part.dtype, str):
                raise ModelLoadError(
                    f"the tensor {part.name} of {self._origin} is {part.dtype}, not a plain float type"
                )
            stored_types.append(part.dtype)

        precision = layer.context.precision
        as_stored = stored_types[0] if len(set(stored_types)) == 1 else torch.float32
        dtype = (precision.weights or as_stored) if is_matrix else precision.activations
        return _Weight(spec.name, parts, transposed, dtype)

    def _stored_names(self, path: str) -> list[str]:
        names = [""]
        for component in path.split("."):
            renamed = self._names.renames.get(component, component)
            parts = (renamed,) if isinstance(renamed, str) else renamed
            names = [f"{name}.{part}".strip(".") for name in names for part in parts]
        return names

    def _is_head(self, name: str) -> bool:
        return name.partition(".")[0] in self._names.heads

    def _as_in_file(self, name: str) -> str:
        return name if self._is_head(name) else self._prefix + name

    def _is_harmless(self, name: str) -> bool:
        # Another task's head is harmless. A stray tensor on a head in use, such as a bias, is not.
        if self._is_head(name) and name.partition(".")[0] not in self._roots_in_use:
            return True
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._names.ignored)


def _listing(names: Sequence[str], verb: str) -> str:
    if not names:
        return ""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"{verb} the tensor{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"
