"""Reads a LoRA adapter that PEFT saved. Every tensor in it must have a place in the base model."""

import fnmatch
import math
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotshoe._types.errors import ModelLoadError
from hotshoe.checkpoint.parts import PLAIN_FLOATS
from hotshoe.checkpoint.source import ADAPTER_CONFIG, ADAPTER_FILES, ModelSource
from hotshoe.checkpoint.tensors import StoredTensor, list_adapter_tensors

_MERGE = "merge it into its base with PEFT's merge_and_unload, and load that"
_MATRIX_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Settings that make an adapter more than pairs of matrices. So does any unknown "use_..." or "..._config".
_REFUSED_SETTINGS = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
    "target_parameters": "adapted parameters, such as a mixture's experts",
    "trainable_token_indices": "trained tokens",
}
_HARMLESS_SETTINGS = (
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "runtime_config",
)
# The others, such as PiSSA, change the base's weights too, unless PEFT was asked to convert the adapter as it saved.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


class LoraMatrices(NamedTuple):
    """One module's part of an adapter, in float32: it adds `x @ a.T @ b.T`."""

    a: NDArray[np.float32]
    b: NDArray[np.float32]
    """The adapter's scale is folded in."""


@dataclass(frozen=True, kw_only=True)
class LoraTargets:
    """What an adapter of one model may hold. It is plain data, keyed by what `without_wrappers` makes of names."""

    wrappers: frozenset[str]
    """Leading components that a module's name may or may not have, depending on the class that was adapted."""
    modules: Mapping[str, str | None]
    """For each spelling of a module with weights, its name in `shapes`, or None if it takes no adapter."""
    shapes: Mapping[str, tuple[int, ...]]
    """(outputs, inputs)"""
    unused: tuple[str, ...]
    """Shell-style patterns of tensors that the base has and this task leaves out, such as another task's head."""
    largest_value: float
    """Of the type that the device keeps adapters in."""


def without_wrappers(module: str, wrappers: Collection[str]) -> str:
    components = module.split(".")
    while len(components) > 1 and components[0] in wrappers:
        components.pop(0)
    return ".".join(components)


def open_adapter(path: str, **hub: Any) -> ModelSource:
    return ModelSource(path, **hub, weights=lambda files: any(name in files for name in ADAPTER_FILES))


class AdapterConfig:
    """An adapter's adapter_config.json. Constructing one refuses the variants of LoRA that cannot be served."""

    def __init__(self, source: ModelSource) -> None:
        self._name = source.name
        fields = source.read_json(ADAPTER_CONFIG)
        if fields is None:
            raise ModelLoadError(f"{source.name} has no {ADAPTER_CONFIG}, so it is not an adapter that PEFT saved")
        self.fields: Mapping[str, Any] = fields
        self._refuse_variants()
        self._ranks = self._patterns("r", "rank_pattern", (int,))
        self._alphas = self._patterns("lora_alpha", "alpha_pattern", (int, float))
        self.largest_rank = int(max(rank for _, rank in self._ranks))
        if min(rank for _, rank in self._ranks) < 1:
            raise ModelLoadError(f"{ADAPTER_CONFIG} of {source.name} states a rank below 1")

    def rank(self, module: str) -> int:
        return int(next(rank for pattern, rank in self._ranks if pattern.fullmatch(module)))

    def scale(self, module: str) -> float:
        alpha = next(alpha for pattern, alpha in self._alphas if pattern.fullmatch(module))
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)

    def _refuse_variants(self) -> None:
        fields = self.fields
        if str(fields.get("peft_type", "LORA")).upper() != "LORA":
            raise self._unsupported("peft_type")
        if fields.get("init_lora_weights") not in _PLAIN_INITIALISATIONS:
            raise self._unsupported("init_lora_weights", "it needs a base whose weights were changed to suit")
        for name, value in fields.items():
            is_variant = name in _REFUSED_SETTINGS or name.startswith("use_") or name.endswith("_config")
            if value and is_variant and name not in _HARMLESS_SETTINGS:
                raise self._unsupported(name, _REFUSED_SETTINGS.get(name))

    def _unsupported(self, name: str, meaning: str | None = None) -> ModelLoadError:
        setting = f"{name}={reprlib.repr(self.fields[name])}" + (f" ({meaning})" if meaning else "")
        return ModelLoadError(f"the adapter {self._name} has {setting}, which is not supported; {_MERGE}")

    def _patterns(self, usual: str, exceptions: str, types: tuple[type, ...]) -> list[tuple[re.Pattern[str], float]]:
        """Pair each pattern of module names with its value. The last is for every other module."""
        where = f"{ADAPTER_CONFIG} of {self._name}"
        stated = self.fields.get(exceptions) or {}
        if not isinstance(stated, dict):
            raise ModelLoadError(f"{exceptions} in {where} should be a JSON dict")
        entries = [(exceptions, key, value) for key, value in stated.items()]
        entries.append((usual, ".*", self.fields.get(usual, 8)))  # PEFT's default for both
        patterns = []
        for field, key, value in entries:
            if type(value) not in types or not abs(value) < 2**31:
                raise ModelLoadError(f"{field} in {where} cannot be {reprlib.repr(value)}")
            try:
                patterns.append((re.compile(rf"(?:.*\.)?(?:{key})", re.DOTALL), value))
            except re.error as error:
                raise ModelLoadError(f"{reprlib.repr(key)} of {field} in {where} is no pattern: {error}") from None
        return patterns


def read_adapter(source: ModelSource, targets: LoraTargets, max_rank: int) -> dict[str, LoraMatrices]:
    """Return an adapter's matrices, by their names in `targets.shapes`. All shapes are checked before any is read."""
    config = AdapterConfig(source)
    reader = _Reader(source.name, config, targets, max_rank)
    placed: dict[str, tuple[str, Sequence[StoredTensor]]] = {}
    for module, pair in reader.pairs(list_adapter_tensors(source)).items():
        target = reader.place(module, *pair)
        if target in placed:
            raise ModelLoadError(f"{source.name} adapts one module twice, as {placed[target][0]} and as {module}")
        if target:
            placed[target] = (module, pair)
    if not placed:
        raise ModelLoadError(f"the adapter {source.name} has no LoRA matrices for any layer of this model")
    return {
        target: LoraMatrices(reader.read(a, 1.0), reader.read(b, config.scale(module)))
        for target, (module, (a, b)) in placed.items()
    }


@dataclass(frozen=True)
class _Reader:
    """Checks one adapter's tensors against its config and its base."""

    name: str
    config: AdapterConfig
    targets: LoraTargets
    max_rank: int

    def pairs(self, tensors: Mapping[str, StoredTensor]) -> dict[str, tuple[StoredTensor, StoredTensor]]:
        """Return A and B, by the name that PEFT had for their module."""
        pairs = {}
        for name, tensor in tensors.items():
            found = _MATRIX_NAME.fullmatch(name)
            if found is None:
                if not self._is_unused(name.rpartition(".")[0]):
                    raise self._not_a_matrix(tensor)
                continue
            a, b = (f"{name[: found.start(2)]}{letter}.weight" for letter in "AB")
            if missing := {a, b} - tensors.keys():
                raise ModelLoadError(f"the adapter {self.name} lacks the tensor {missing.pop()}")
            if tensor.dtype not in PLAIN_FLOATS:
                raise self._fault(tensor, f"is {tensor.dtype}, not a plain float type")
            pairs[found[1]] = (tensors[a], tensors[b])
        return pairs

    def place(self, module: str, a: StoredTensor, b: StoredTensor) -> str | None:
        """Return the target of a pair, or None if it can be left out without changing any result."""
        key = without_wrappers(module, self.targets.wrappers)
        target = self.targets.modules.get(key)
        if target is None:
            # Training on text alone leaves B at zero in an image tower that the targets happened to match.
            if self._is_unused(module) or not b.read().any():
                return None
            if key in self.targets.modules:
                reason = (
                    "adapts a layer that takes no adapter: only the plain linear layers inside the model's blocks do"
                )
                raise self._fault(a, f"{reason}; {_MERGE}")
            raise self._fault(a, "has no place in the model; is it an adapter of another base?")
        outputs, inputs = self.targets.shapes[target]
        rank = self.config.rank(module)
        for tensor, shape in ((a, (rank, inputs)), (b, (outputs, rank))):
            if tensor.shape != shape:
                implied = f"its base and its rank of {rank} imply {list(shape)}"
                raise self._fault(tensor, f"has shape {list(tensor.shape)}, but {implied}")
        if rank > self.max_rank:
            raise self._fault(a, f"has rank {rank}, above max_lora_rank={self.max_rank}")
        return target

    def read(self, tensor: StoredTensor, scale: float) -> NDArray[np.float32]:
        values: NDArray[np.float32] = (tensor.read().to(torch.float32) * scale).numpy()  # it outlives the file
        if not np.isfinite(values).all():
            raise self._fault(tensor, "holds NaN or infinite values")
        if np.abs(values).max() > self.targets.largest_value:
            raise self._fault(tensor, "holds values too large for the model's dtype")
        return values

    def _is_unused(self, module: str) -> bool:
        key = without_wrappers(module, self.targets.wrappers)
        is_held = any(f"{key}.".startswith(f"{held}.") for held in self.targets.modules)
        return not is_held and any(fnmatch.fnmatchcase(f"{key}.weight", each) for each in self.targets.unused)

    def _not_a_matrix(self, tensor: StoredTensor) -> ModelLoadError:
        if ".lora_embedding_" in tensor.name:
            return self._fault(tensor, f"adapts an embedding, which is not supported; {_MERGE}")
        if ".lora_" in tensor.name:
            return self._fault(tensor, f"is of a variant of LoRA that is not supported; {_MERGE}")
        fields = self.config.fields
        cause = "modules_to_save" if fields.get("modules_to_save") else "save_embedding_layers"
        if tensor.name.endswith(".bias") and fields.get("bias") in ("all", "lora_only"):
            cause = f"bias={fields['bias']!r}"
        return self._fault(tensor, f"replaces a weight of the base ({cause}), which is not supported; {_MERGE}")

    def _fault(self, tensor: StoredTensor, fault: str) -> ModelLoadError:
        return ModelLoadError(f"the tensor {tensor.name} of the adapter {self.name} {fault}")
