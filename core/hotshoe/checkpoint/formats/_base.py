"""What the built-in formats have beyond `WeightFormat`: they are sized from headers, and read a window at a time."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hotshoe._errors import ModelLoadError
from hotshoe.checkpoint.layouts import Layout, Window
from hotshoe.checkpoint.quantised import Quantised
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.plugin import WeightFormat

_logger = logging.getLogger("hotshoe")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ONE_VALUE: tuple[tuple[int, ...], ...] = ((), (1,), (1, 1))
ACTIVATION_SCALES = ("input_scale", "input_zero_point", "input_scale_ub", "activation_scale")
"""Checked, but not used: activations stay in floating point, or are scaled as they come."""


@dataclass(frozen=True)
class StoredModule:
    """One quantised layer, as the file's headers describe it."""

    origin: str
    path: str
    shape: tuple[int, int]
    headers: Mapping[str, StoredTensor | Tensor]

    def shape_of(self, suffix: str) -> tuple[int, ...]:
        if suffix not in self.headers:
            raise ModelLoadError(f"{self.origin} lacks the tensor {self.path}.{suffix}")
        return tuple(self.headers[suffix].shape)

    def expect(self, suffix: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> None:
        """Require a tensor of one of these types, and of one of these shapes if any are given."""
        shape, dtype = self.shape_of(suffix), self.headers[suffix].dtype
        where = f"the tensor {self.path}.{suffix} of {self.origin}"
        if dtype not in dtypes:
            raise ModelLoadError(f"{where} is {dtype}, but its format takes {' or '.join(map(str, dtypes))}")
        if shapes and shape not in shapes:
            raise ModelLoadError(f"{where} has shape {list(shape)}, but its config implies {list(shapes[0])}")

    def expect_activation_scales(self, *, static: bool) -> None:
        if static and "activation_scale" not in self.headers:
            self.shape_of("input_scale")
        for suffix in self.headers.keys() & ACTIVATION_SCALES:
            self.expect(suffix, (*FLOATS, torch.int8, torch.float8_e4m3fn), *ONE_VALUE)


class BuiltInFormat(WeightFormat):
    telltale: ClassVar[str]
    """The tensor to ask for when a module's `weight` is of a quantised type and stands alone."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._warned: set[str] = set()

    @abstractmethod
    def layout(self, module: StoredModule) -> Layout:
        """Check the module's headers, and say what they describe."""

    @abstractmethod
    def read(self, tensors: Mapping[str, Tensor], layout: Layout, window: Window) -> Quantised:
        """Decode a window. The tensors are mapped from their files, so only what is touched gets read."""

    def decode(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Quantised:
        layout = self.layout(StoredModule("the checkpoint", "*", shape, tensors))
        return self.read(tensors, layout, Window.whole(shape))

    def believe_tensors(self, disagreement: str) -> None:
        if disagreement not in self._warned:
            self._warned.add(disagreement)
            _logger.warning("the checkpoint's quantization_config %s; going by the tensors", disagreement)

    def group_size(self, inputs: int, groups: int, declared: int | None) -> int:
        """Return the size of the `groups` that a row has scales for; the declared one, if no size would fit."""
        stated = inputs if declared is None or declared <= 0 else min(declared, inputs)
        if not groups or -(-inputs // stated) == groups or inputs % groups:
            return stated
        found = inputs // groups
        if groups > 1 and found & (found - 1):  # no tool writes such groups, so the scales are damaged
            return stated
        if self.config:
            self.believe_tensors(f"implies groups of {stated} inputs, but the scales are for groups of {found}")
        return found


def with_optional(present: Collection[str], required: Collection[str], *optional: str) -> list[str]:
    return [*required, *(suffix for suffix in optional if suffix in present)]
