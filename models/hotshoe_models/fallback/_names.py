"""From the names and layouts of a checkpoint's tensors to those in memory, by transformers' conversion mapping."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from hotshoe_models.fallback._skeleton import Skeleton

Views = Mapping[str, Callable[[Tensor], Tensor] | None]


class TensorNames:
    """The `convert` and `name_in_file` of a model's `CheckpointNames`. Make it before any module is replaced."""

    def __init__(self, skeleton: Skeleton) -> None:
        whole = skeleton.whole
        transforms: list[Any] = get_model_conversion_mapping(whole)
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._converters: list[Any] = [each for each in transforms if isinstance(each, WeightConverter)]
        self._shapes = {name: tuple(tensor.shape) for name, tensor in whole.state_dict().items()}
        self._roots = {name.partition(".")[0] for name in self._shapes}
        self._base = whole.base_model_prefix
        self._ignored = list(whole._keys_to_ignore_on_load_unexpected or ())
        self._stored_roots: set[str] = set()
        self._is_bare = False
        self._unused: set[str] = set()

    def skip_all_but(self, paths: list[str]) -> None:
        """Pass over the tensors of the model's other modules, such as an image tower or an unused head."""
        for name in self._shapes:
            parts = name.split(".")
            if not any(name.startswith(f"{path}.") for path in paths):
                prefixes = (".".join(parts[: end + 1]) + "." for end in range(len(parts)))
                self._unused.add(next(each for each in prefixes if not any(path.startswith(each) for path in paths)))

    def convert(self, stored_name: str, shape: tuple[int, ...]) -> Views:
        self._stored_roots.add(stored_name.partition(".")[0])
        name = stored_name
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        if name.partition(".")[0] not in self._roots and f"{self._base}.{name}" in self._shapes:
            self._is_bare = True
        if name.partition(".")[0] not in self._roots and self._base not in self._stored_roots:
            name = f"{self._base}.{name}"
        if f"{name}.".startswith(tuple(self._unused)):
            return {}
        if name in self._shapes:
            return {name: None}
        if any(re.search(pattern, each) for pattern in self._ignored for each in (name, stored_name)):
            return {}
        return self._split(name, shape) or {name: None}

    def name_in_file(self, name: str) -> str:
        if self._is_bare:
            name = name.removeprefix(f"{self._base}.")
        for renaming in reversed(self._renamings):
            if renaming.was_used() or name.partition(".")[0] not in self._stored_roots:
                name, _ = renaming.reverse_transform().rename_source_key(name)
        return name

    def _split(self, name: str, shape: tuple[int, ...]) -> Views:
        """Return the parts of a tensor that is fused in the file and apart in memory."""
        for converter in self._converters:
            first, matched = converter.rename_source_key(name)
            operation, *others = converter.operations
            if not matched or others or type(operation).__name__ not in ("Chunk", "Split"):
                continue
            names = [first.replace(converter.target_patterns[0], each) for each in converter.target_patterns]
            if not all(each in self._shapes for each in names):
                continue
            sizes = [self._shapes[each][operation.dim] for each in names]
            if sum(sizes) == shape[operation.dim]:
                return {
                    each: partial(torch.narrow, dim=operation.dim, start=sum(sizes[:index]), length=sizes[index])
                    for index, each in enumerate(names)
                }
        return {}
