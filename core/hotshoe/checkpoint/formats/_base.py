"""What the built-in formats share: reading their configs, and believing the tensors where those disagree."""

import logging
import math
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from hotshoe.plugin import ShardableFormat, StoredModule, WeightLayout

_logger = logging.getLogger("hotshoe")

Block = tuple[int, int]

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "llm_int8_skip_modules")
_USUAL_SIZES = (16, 32, 64, 128, 256, 512, 1024)

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ONE_VALUE: tuple[tuple[int, ...], ...] = ((), (1,), (1, 1))
ACTIVATION_SCALES = ("input_scale", "input_zero_point", "input_scale_ub", "input_global_scale", "activation_scale")
"""Checked, but not used: activations stay in floating point, or are scaled as they come."""


class BuiltInFormat(ShardableFormat):
    """A format that goes by a module's tensors, and warns once of each thing that its config says otherwise."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._warned: set[str] = set()

    @abstractmethod
    def inspect(self, module: StoredModule) -> WeightLayout:
        """Check the module's headers, and say what they describe."""

    def layout(self, module: StoredModule) -> WeightLayout:
        skipped = [str(entry) for key in _SKIP_LISTS for entry in self.config.get(key) or ()]
        if any(names_module(entry, module.path) for entry in skipped):
            self.believe_tensors("lists layers as not quantised that are", module.path)
        return self.inspect(module)

    def believe_tensors(self, disagreement: str, example: str = "") -> None:
        if self.config and disagreement not in self._warned:
            self._warned.add(disagreement)
            where = f", such as {example}" if example else ""
            _logger.warning("the quantization_config %s%s; going by the tensors", disagreement, where)

    def block_of(
        self, module: StoredModule, grid: tuple[int, ...], declared: Sequence[Block], *, by_row: bool
    ) -> Block:
        """Return the block that scales of shape `grid` are for. If no usual one fits, return the one declared first."""
        outputs, inputs = module.shape
        usual = [(1, inputs), *((1, size) for size in _USUAL_SIZES if inputs % size == 0)]
        if not by_row:
            usual += [(outputs, inputs), *((size, size) for size in _USUAL_SIZES)]
        while len(grid) < 2:
            grid = (*grid, 1)
        for height, width in (*declared, *usual):
            if (math.ceil(outputs / height), math.ceil(inputs / width)) == grid:
                if (height, width) not in declared:
                    self.believe_tensors("implies other groups than the scales are for", module.path)
                return height, min(width, inputs)
        return declared[0]


def expect_scales(module: StoredModule, suffix: str, block: Block) -> None:
    """Require one scale for each block. They may lack the axes along which there is only one."""
    grid = WeightLayout(kind="int8", shape=module.shape, block=block).grid
    shapes: list[tuple[int, ...]] = [grid]
    if grid[1] == 1:
        shapes.append(grid[:1])
    if grid == (1, 1):
        shapes.append(())
    module.expect(suffix, FLOATS, *shapes)


def expect_activation_scales(module: StoredModule, *, static: bool) -> None:
    if static and "activation_scale" not in module.headers:
        module.expect("input_scale")
    for suffix in module.headers.keys() & ACTIVATION_SCALES:
        module.expect(suffix, (*FLOATS, torch.int8, torch.float8_e4m3fn), *ONE_VALUE)


def names_module(entry: str, path: str) -> bool:
    """Say whether an entry of a config's list names the module at `path`.

    Entries match by whole components, so that layers.1 is not layers.12.
    """
    if entry.startswith("re:"):
        return bool(re.match(entry.removeprefix("re:"), path))
    return f".{entry}." in f".{path}."


def group_block(size: object, inputs: int) -> Block:
    """Return the block for a `group_size`, where none or -1 stands for a whole row."""
    if size is None or size == -1:
        return 1, inputs
    if type(size) is not int or size < 1:
        raise ValueError(f"its group_size is {size!r}, not a positive whole number or -1")
    return 1, size


def stated_block(sizes: object) -> Block:
    match sizes:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise ValueError(f"its block size is {sizes!r}, not two positive whole numbers")


def require_option(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = ", ".join(repr(each) for each in supported if each is not None)
        raise ValueError(f"{name}={value!r} is not supported, only {choices}")


def with_optional(present: Collection[str], required: Collection[str], *optional: str) -> list[str]:
    return [*required, *(suffix for suffix in optional if suffix in present)]
