"""The weight loader.

Every tensor that a model needs must be in the files, and every tensor there must have a place.
"""

from __future__ import annotations

import bisect
import fnmatch
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hotshoe._types.errors import ModelLoadError
from hotshoe.checkpoint.cache_scales import CACHE_SCALES
from hotshoe.checkpoint.experts import load_stacked, unstack_experts
from hotshoe.checkpoint.formats._undeclared import recognise
from hotshoe.checkpoint.parts import (
    PLAIN_FLOATS,
    Part,
    Share,
    Wanted,
    dense_parts,
    dequantised,
    quantised_parts,
    same_share,
    size_on_device,
)
from hotshoe.checkpoint.quantised import KINDS_OF_EVERY_DEVICE, Weight, kind_of, to_matrix
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import CheckpointNames, Embedding, OutputHead, RoutedExperts, WeightedLayer, WeightSpec
from hotshoe.plugin import Matrix, ShardableFormat, StoredModule, WeightFormat, WeightKind

if TYPE_CHECKING:
    from hotshoe.checkpoint.quantizer import Quantizer

__all__ = ["Wanted", "WeightLoader", "wanted_tensors"]

_logger = logging.getLogger("hotshoe")

_NAMES_SHOWN = 4


def wanted_tensors(root: nn.Module, names: CheckpointNames) -> Iterator[tuple[WeightedLayer, WeightSpec, list[Wanted]]]:
    """Yield each of a model's weights, with the tensors that hold it in the files."""
    for path, layer in root.named_modules():
        if not isinstance(layer, WeightedLayer):
            continue
        for spec in layer.weight_specs():
            stored = [""]
            for component in f"{path}.{spec.name}".split("."):
                renamed = names.renames.get(component, component)
                parts = (renamed,) if isinstance(renamed, str) else renamed
                stored = [f"{name}.{part}".strip(".") for name in stored for part in parts]
            transposed = spec.is_matrix and path.rpartition(".")[2] in names.transposed
            tensors = _fused_in_file(spec) if len(stored) < len(spec.shapes) else _apart_in_file(spec)
            wanted = zip(stored, tensors, strict=True)
            yield layer, spec, [Wanted(name, shape, transposed, shares) for name, (shape, shares) in wanted]


def _apart_in_file(spec: WeightSpec) -> list[tuple[tuple[int, ...], tuple[Share, ...]]]:
    shares = [[range(size) for size in shape] for shape in spec.shapes]
    if spec.cut:
        for share, own in zip(shares, spec.cut.ranges, strict=True):
            share[spec.cut.axis] = own
    return [(shape, (tuple(share),)) for shape, share in zip(spec.shapes, shares, strict=True)]


def _fused_in_file(spec: WeightSpec) -> list[tuple[tuple[int, ...], tuple[Share, ...]]]:
    shares = []
    first = 0
    for shape, ((rows, *others),) in _apart_in_file(spec):
        shares.append((range(first + rows.start, first + rows.stop), *others))
        first += shape[0]
    whole = (first, *spec.shapes[0][1:])
    if not spec.cut:
        shares = [tuple(map(range, whole))]
    return [(whole, tuple(shares))]


class WeightLoader:
    """Matches a module tree to stored tensors by their headers, so every mismatch shows before any is loaded."""

    def __init__(
        self,
        root: nn.Module,
        names: CheckpointNames,
        tensors: Mapping[str, StoredTensor],
        origin: str,
        weight_format: WeightFormat | None = None,
        device_kinds: Collection[WeightKind] = (),
        quantizer: Quantizer | None = None,
        *,
        exact: bool = True,
    ) -> None:
        self._root = root
        self._names = names
        self._origin = origin
        self._format = weight_format or recognise(tensors, origin)
        self._device_kinds = device_kinds
        self._quantizer = quantizer
        self._exact = exact
        self._prefix = f"{names.base}." if any(name.startswith(f"{names.base}.") for name in tensors) else ""
        self._unclaimed = self._by_plain_name(tensors.values())
        self._missing: list[str] = []
        self._quantised_modules: list[str] = []
        self._embeddings: dict[tuple[int, ...], StoredTensor] = {}
        self._layers: dict[WeightedLayer, list[tuple[WeightSpec, list[Part]]]] = {}
        roots_in_use = set()
        weights = list(wanted_tensors(root, names))
        unstack_experts(self._unclaimed, weights, origin)
        self._sorted_names = sorted(self._unclaimed)
        self._tied_heads = {each.shape: each.name for layer, spec, (each, *_) in weights if _is_tied_head(layer, spec)}
        for layer, spec, wanted in weights:
            roots_in_use.add(wanted[0].name.partition(".")[0])
            parts = [part for each in wanted for part in self._claim(layer, spec, each)]
            claimed = self._layers.setdefault(layer, [])
            if parts:
                claimed.append((spec, parts))
        # Some tools give every layer that they quantise a bias, which is zero if the model has none.
        biases = [self._take(f"{module}bias", required=False) for module in self._quantised_modules]
        self._spare_biases = [bias for bias in biases if bias]

        strays = [each.name for name, each in self._unclaimed.items() if not self._is_harmless(name, roots_in_use)]
        unexpected = list(dict.fromkeys(strays))  # the slices of a stack share its name
        faults = [_listing(self._missing, "lacks"), _listing(unexpected, "has no place in the model for")]
        if any(faults):
            raise ModelLoadError(f"{origin} {', and '.join(filter(None, faults))}")
        if weight_format and not self._quantised_modules:
            _logger.warning("%s has a quantization_config, but no quantised layer; going by the tensors", origin)

    @property
    def size(self) -> int:
        """The bytes that this rank's weights will take on its device."""
        return sum(size_on_device(parts) for weights in self._layers.values() for _, parts in weights)

    def load(self, advance: Callable[[int], None]) -> None:
        """Fill every layer, telling `advance` of the bytes as they are done."""
        biases = [bias.name for bias in self._spare_biases if bias.read().any()]
        if biases:
            raise ModelLoadError(f"{self._origin} {_listing(biases, 'has no place in the model for')}")
        for layer, weights in self._layers.items():
            readers = {spec.name: partial(self._read, parts) for spec, parts in weights}
            if not (isinstance(layer, RoutedExperts) and load_stacked(layer, readers)):
                layer.load({spec.name: self._to_device(layer, spec, self._read(parts)) for spec, parts in weights})
            advance(sum(size_on_device(parts) for _, parts in weights))
        for module in self._root.modules():
            if isinstance(module, WeightedLayer):
                module.after_loading()

    def _read(self, parts: Sequence[Part]) -> list[Weight]:
        weights = [part.read() for part in parts]
        if not self._quantizer:  # which makes only the kinds that the device takes
            self._require_kinds({kind_of(weight) for weight in weights})
        return weights

    def _to_device(self, layer: WeightedLayer, spec: WeightSpec, weights: Sequence[Weight]) -> Tensor | Matrix:
        if not spec.is_matrix or spec.dtype:
            tensors = [each for each in weights if isinstance(each, Tensor)]
            tensor = torch.cat(tensors) if tensors[0].ndim else tensors[0].clone()
            return tensor.to(layer.context.device)
        return to_matrix(weights, layer.context, inputs_are_cut=spec.cut is not None and spec.cut.axis == 1)

    def _require_kinds(self, kinds: Collection[WeightKind]) -> None:
        for kind in kinds:
            if kind not in KINDS_OF_EVERY_DEVICE and kind not in self._device_kinds:
                taken = ", ".join(self._device_kinds)
                raise ModelLoadError(f"a weight of {self._origin} is {kind}, and the device takes {taken}")

    def _by_plain_name(self, tensors: Collection[StoredTensor]) -> dict[str, StoredTensor]:
        found: dict[str, StoredTensor] = {}
        for name, tensor in _converted(tensors, self._names):
            path, dot, last = name.removeprefix(self._prefix).rpartition(".")
            other = found.setdefault(path + dot + self._names.old_spellings.get(last, last), tensor)
            if other is not tensor:
                raise ModelLoadError(f"{self._origin} has one tensor twice, as {other.name} and as {tensor.name}")
        return found

    def _claim(self, layer: WeightedLayer, spec: WeightSpec, wanted: Wanted) -> list[Part]:
        # Whether a module is quantised is read from its own tensors, never from a list in the config.
        if self._format and spec.is_matrix and wanted.name.endswith("weight"):
            module = wanted.name.removesuffix("weight")
            needed = self._needs(self._format, module)
            if needed is not None:
                parts = self._claim_quantised(self._format, module, needed, wanted)
                return dequantised(parts, wanted, spec.dtype) if spec.dtype else parts
        name = wanted.name
        # Of two tied tensors, safetensors' own `save_model` keeps the one whose name sorts first: the head.
        head = self._tied_heads.get(wanted.shape, "")
        if isinstance(layer, Embedding) and name not in self._unclaimed and head in self._unclaimed:
            name = head
        tensor = self._take(name, required=spec.required)
        if tensor is None:
            return []
        parts = list(dense_parts(tensor, self._origin, wanted, layer, spec, self._quantizer))
        if spec.is_matrix and spec.dtype:
            return dequantised(parts, wanted, spec.dtype)
        if isinstance(layer, Embedding):
            self._embeddings.setdefault(wanted.shape, tensor)
        elif _is_tied_head(layer, spec) and (embedding := self._embeddings.get(wanted.shape)):
            # Many saves hold a copy of the embedding here. With only headers to go by, the config is believed.
            if not (tensor.is_downloaded and embedding.is_downloaded) or same_share(tensor, embedding, wanted):
                return []
            _logger.warning("%s says tie_word_embeddings, but %s differs; going by it", self._origin, tensor.name)
        return parts

    def _needs(self, reader: WeightFormat, module: str) -> Collection[str] | None:
        first = bisect.bisect_left(self._sorted_names, module)
        later = (self._sorted_names[index] for index in range(first, len(self._sorted_names)))
        own = itertools.takewhile(lambda name: name.startswith(module), later)
        present = [name.removeprefix(module) for name in own if name in self._unclaimed]
        needed = reader.needs(present) if present else None
        weight = self._unclaimed.get(f"{module}weight")
        telltale = reader.telltale if isinstance(reader, ShardableFormat) else None
        if needed is None and telltale and weight and weight.dtype not in PLAIN_FLOATS:
            return reader.needs([*present, telltale])
        return needed

    def _claim_quantised(
        self, reader: WeightFormat, module: str, needed: Collection[str], wanted: Wanted
    ) -> list[Part]:
        self._quantised_modules.append(module)
        tensors = {suffix: tensor for suffix in needed if (tensor := self._take(module + suffix, required=True))}
        if len(tensors) < len(set(needed)):
            return []
        outputs, inputs = wanted.shape
        path = self._as_in_file(module.rstrip("."))
        stored = StoredModule(origin=self._origin, path=path, shape=(outputs, inputs), headers=tensors)
        parts = list(quantised_parts(tensors, stored, wanted, reader, exact=self._exact))
        self._require_kinds({part.layout.kind for part in parts if part.layout})
        return parts

    def _take(self, name: str, *, required: bool) -> StoredTensor | None:
        if required and name not in self._unclaimed:
            self._missing.append(self._as_in_file(name))
        return self._unclaimed.pop(name, None)

    def _as_in_file(self, name: str) -> str:
        if self._names.name_in_file:
            return self._names.name_in_file(name)
        return name if name.partition(".")[0] in self._names.heads else self._prefix + name

    def _is_harmless(self, name: str, roots_in_use: Collection[str]) -> bool:
        # Another task's head is harmless. A stray tensor on a head in use, such as a bias, is not.
        root = name.partition(".")[0]
        if root in self._names.heads and root not in roots_in_use:
            return True
        patterns = self._names.ignored
        if self._format:
            patterns += CACHE_SCALES
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _converted(tensors: Collection[StoredTensor], names: CheckpointNames) -> Iterator[tuple[str, StoredTensor]]:
    for tensor in tensors:
        views = names.convert(tensor.name, tensor.shape) if names.convert else {tensor.name: None}
        for name, view in views.items():
            yield name, _viewed(tensor, view) if view else tensor


def _viewed(tensor: StoredTensor, view: Callable[[Tensor], Tensor]) -> StoredTensor:
    shape = view(torch.empty(tensor.shape, device="meta")).shape
    size = tensor.size * math.prod(shape) // math.prod(tensor.shape)
    read = (lambda: view(tensor.read())) if tensor.is_downloaded else tensor.read
    return replace(tensor, shape=tuple(shape), size=size, read=read, read_rows=None)


def _is_tied_head(layer: WeightedLayer, spec: WeightSpec) -> bool:
    return isinstance(layer, OutputHead) and not spec.required


def _listing(names: Sequence[str], verb: str) -> str:
    if not names:
        return ""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    noun = "tensors" if len(names) > 1 else "tensor"
    return f"{verb} the {noun} {', '.join(names[:_NAMES_SHOWN])}{more}"
