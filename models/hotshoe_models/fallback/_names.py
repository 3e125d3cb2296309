"""From the names and layouts of a checkpoint's tensors to those in memory, by transformers' conversion mapping."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from hotshoe.plugin import ModelLoadError
from hotshoe_models.fallback._skeleton import Skeleton

Views = Mapping[str, Callable[[Tensor], Tensor] | None]

_ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.([^.]+)\..+")
_SPLITS = (["Chunk"], ["Split"])
_TRANSPOSE = ["Transpose"]
# Our experts take matrices one by one, or stacked either way round.
_STACKINGS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class TensorNames:
    """The `convert` and `name_in_file` of a model's `CheckpointNames`. Make it before any module is replaced."""

    def __init__(self, skeleton: Skeleton) -> None:
        whole = skeleton.whole
        transforms: list[Any] = get_model_conversion_mapping(whole)
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._converters: list[Any] = [each for each in transforms if isinstance(each, WeightConverter)]
        self._expert_matrices = _expert_matrices(self._converters)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in whole.state_dict().items()}
        self._paths = {_first(name, parts) for name in self._shapes for parts in range(1, name.count(".") + 2)}
        self._base = whole.base_model_prefix
        self._lacks_towers = skeleton.lacks_towers
        self._ignored = [
            *(whole._keys_to_ignore_on_load_unexpected or ()),
            *(skeleton.body._keys_to_ignore_on_load_unexpected or ()),
            *_draft_layers(skeleton),
        ]
        self._unused: tuple[str, ...] = ()
        self._stored_roots: set[str] = set()
        self._stored_matrices: dict[str, str] = {}
        self._is_bare = False

    def skip_all_but(self, paths: list[str]) -> None:
        """Pass over the tensors of the model's other modules, such as an image tower or an unused head."""
        kept = tuple(f"{path}." for path in paths)
        parents = {_first(path, parts) for path in paths for parts in range(path.count(".") + 1)}
        children = [path for path in self._paths - parents if path.rpartition(".")[0] in parents]
        self._unused = tuple(f"{path}." for path in children if not f"{path}.".startswith(kept))
        for converter in self._converters:
            steps = _steps(converter)
            is_of_experts = "experts" in converter.target_patterns[0]
            if steps in (*_SPLITS, _TRANSPOSE) or (steps in _STACKINGS and is_of_experts):
                continue
            target = converter.target_patterns[0].replace("\\", "")
            if any(target in name and name.startswith(kept) for name in self._shapes):
                raise ModelLoadError(f"its files hold some weights in a form that we cannot convert ({target})")

    def convert(self, stored_name: str, shape: tuple[int, ...]) -> Views:
        self._stored_roots.add(_first(stored_name))
        name = stored_name
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        if _first(name) not in self._paths and f"{self._base}.{_first(name)}" in self._paths:
            self._is_bare = True
            name = f"{self._base}.{name}"
        name, view = self._transposed(name, shape)
        if f"{name}.".startswith(self._unused) or (self._lacks_towers and _first(name, 2) not in self._paths):
            return {}
        if name in self._shapes:
            return {name: view}
        expert = _ONE_EXPERT.fullmatch(name)
        if expert and expert[1] in self._paths:
            matrix = self._expert_matrices.get(expert[2], expert[2])
            self._stored_matrices[matrix] = expert[2]
            return {name[: expert.start(2)] + matrix + name[expert.end(2) :]: None}
        if any(re.search(pattern, each) for pattern in self._ignored for each in (name, stored_name)):
            return {}
        return self._split(name, shape) or {name: None}

    def name_in_file(self, name: str) -> str:
        if expert := _ONE_EXPERT.fullmatch(name):
            name = name[: expert.start(2)] + self._stored_matrices.get(expert[2], expert[2]) + name[expert.end(2) :]
        if self._is_bare and self._base not in self._stored_roots:
            name = name.removeprefix(f"{self._base}.")
        for renaming in reversed(self._renamings):
            if renaming.was_used():
                name, _ = renaming.reverse_transform().rename_source_key(name)
        # A module that is missing altogether has had no chance to use its renaming.
        for renaming in self._renamings if _first(name) not in self._stored_roots else ():
            if not renaming.was_used():
                name, _ = renaming.reverse_transform().rename_source_key(name)
        return name

    def _transposed(self, name: str, shape: tuple[int, ...]) -> tuple[str, Callable[[Tensor], Tensor] | None]:
        """Follow a converter that only swaps two axes. Our experts see to their own."""
        for converter in self._converters:
            if _steps(converter) != _TRANSPOSE or "experts" in converter.target_patterns[0]:
                continue
            renamed, matched = converter.rename_source_key(name)
            if matched:
                (swap,) = converter.operations
                if swap.check_dims and shape == self._shapes.get(renamed):
                    return renamed, None
                return renamed, partial(torch.transpose, dim0=swap.dim0, dim1=swap.dim1)
        return name, None

    def _split(self, name: str, shape: tuple[int, ...]) -> Views:
        """Return the parts of a tensor that is fused in the file and apart in memory."""
        for converter in self._converters:
            first, matched = converter.rename_source_key(name)
            if not matched or _steps(converter) not in _SPLITS:
                continue
            names = [first.replace(converter.target_patterns[0], each) for each in converter.target_patterns]
            if not all(each in self._shapes for each in names):
                continue
            axis = converter.operations[0].dim
            sizes = [self._shapes[each][axis] for each in names]
            if sum(sizes) == shape[axis]:
                return {
                    each: partial(torch.narrow, dim=axis, start=sum(sizes[:index]), length=sizes[index])
                    for index, each in enumerate(names)
                }
        return {}


def _first(name: str, parts: int = 1) -> str:
    return ".".join(name.split(".")[:parts])


def _steps(converter: Any) -> list[str]:
    return [type(operation).__name__ for operation in converter.operations]


def _expert_matrices(converters: list[Any]) -> dict[str, str]:
    """Map what files call an expert's matrices, such as "w1", to what our layer does."""
    names: dict[str, str] = {}
    for converter in converters:
        if _steps(converter)[0] == "MergeModulelist":
            stored = [re.findall(r"\w+", pattern)[-2] for pattern in converter.source_patterns]
            stack = re.findall(r"\w+", converter.target_patterns[0])[-1]
            names.update(zip(stored, ("gate_proj", "up_proj") if len(stored) == 2 else (stack,), strict=False))
    return names


def _draft_layers(skeleton: Skeleton) -> list[str]:
    """Return patterns for the layers that only draft tokens, which some checkpoints hold after the last or apart."""
    stated = [getattr(skeleton.config, name, None) for name in ("num_nextn_predict_layers", "num_mtp_layers")]
    count = max([each for each in stated if isinstance(each, int)], default=0)
    first = skeleton.config.num_hidden_layers if count else 0
    body = re.escape(skeleton.body_path)
    return [r"^(model\.)?mtp[._]", *(rf"^{body}\.layers\.{index}\." for index in range(first, first + count))]
