"""A worker's side of LoRA: room for adapters in the model's linear layers, and the writing of their slots."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hotshoe._types.engine_args import EngineArgs
from hotshoe.checkpoint.layouts import as_slice
from hotshoe.checkpoint.loader import Wanted, wanted_tensors
from hotshoe.checkpoint.lora import LoraTargets, without_wrappers
from hotshoe.engine.feeders import Feeder
from hotshoe.engine.lora.slots import NO_ADAPTER
from hotshoe.layers import Linear, Model, ModelContext, SideBuffer
from hotshoe.layers._lora import LoraStacks
from hotshoe.plugin import ModelRunner, Step, StepSize, Transfer
from hotshoe.plugin._steps import Floats, Ints

# What transformers calls the modules that only wrap a decoder.
_WRAPPERS = ("base_model", "model", "language_model")


class _Layer(NamedTuple):
    stacks: LoraStacks
    parts: Sequence[Wanted]
    """The checkpoint's matrices that the layer is made of. An adapter has a pair for each that it adapts."""


class LoraLayers:
    """Adds `LoraStacks` to the linear layers inside a model's blocks, but for those in `excluded`.

    Heads lie outside the blocks, and run on chosen rows only, so the tokens' slots would not line up with them.
    """

    def __init__(self, model: Model, context: ModelContext, args: EngineArgs, excluded: Collection[nn.Module]) -> None:
        self.slots = SideBuffer(context, _token_slots, padding=NO_ADAPTER)
        self.layers: list[_Layer] = []
        self._names = model.names
        self._dtype = context.precision.activations
        self._slot_rank = args.max_loras * args.max_lora_rank
        self._all_modules: list[str] = []
        for layer, spec, parts in list(wanted_tensors(model, model.names)):
            self._all_modules += map(_module_of, parts)
            is_in_a_block = any(component.isdigit() for component in parts[0].name.split("."))
            if isinstance(layer, Linear) and spec.is_matrix and is_in_a_block and layer not in excluded:
                inputs = len(parts[0].shares[0][1])
                outputs = tuple(sum(len(rows) for rows, _ in part.shares) for part in parts)
                layer._lora = LoraStacks(context, self.slots, args.max_loras, args.max_lora_rank, inputs, outputs)
                self.layers.append(_Layer(layer._lora, parts))
        model.add_module("_lora_slots", self.slots)
        self.size = sum(layer.stacks.size for layer in self.layers)

    @property
    def have_run(self) -> bool:
        return any(layer.stacks.rows_seen for layer in self.layers)

    def allocate(self) -> None:
        for layer in self.layers:
            layer.stacks.allocate()

    def workspace_bytes(self, tokens: int) -> int:
        """Bound the temporaries of the portable op, and of writing a slot."""
        widths = [3 * sum(stacks.outputs) + 3 * len(stacks.outputs) * self._slot_rank for stacks, _ in self.layers]
        uploads = [2 * stacks.size for stacks, _ in self.layers]
        return tokens * max(widths, default=0) * self._dtype.itemsize + max(uploads, default=0)

    def targets(self) -> LoraTargets:
        """Describe the layers that take adapters. Call it after a step, which shows which have a row for each token."""
        names = self._names
        tokens = Counter(layer.stacks.rows_seen for layer in self.layers).most_common(1)
        served = [part for stacks, parts in self.layers if stacks.rows_seen == tokens[0][0] for part in parts]
        shapes = {_module_of(part): part.shape for part in served}
        wrappers = {*_WRAPPERS, *names.base.split(".")}
        if not names.base:  # the names then include the prefix, which an adapter of the bare model lacks
            wrappers.update(module.partition(".")[0] for module in shapes)
        modules: dict[str, str | None] = {}
        for spelling, module in self._spellings():
            modules.setdefault(without_wrappers(spelling, wrappers), module if module in shapes else None)
        return LoraTargets(
            wrappers=frozenset(wrappers),
            modules=modules,
            shapes=shapes,
            unused=(*names.ignored, *(f"{head}.*" for head in names.heads)),
            largest_value=torch.finfo(self._dtype).max,
        )

    def _spellings(self) -> Iterator[tuple[str, str]]:
        """Yield each module's name in memory, and then in the files, which older releases of transformers kept."""
        yield from ((module, module) for module in self._all_modules)
        if name_in_file := self._names.name_in_file:
            for module in self._all_modules:
                yield name_in_file(f"{module}.weight").removesuffix(".weight"), module


class LoraFeeder(Feeder):
    """Writes the adapters that come with a step into their slots."""

    def __init__(self, layers: LoraLayers, runner: ModelRunner[Any, Any], transfer: Transfer) -> None:
        self._layers = layers
        self._runner = runner
        self._transfer = transfer

    def workspace_bytes(self, size: StepSize) -> int:
        return self._layers.workspace_bytes(size.tokens)

    def allocate(self, size: StepSize) -> None:
        """The slots do not depend on the size of a step, so they are allocated with the weights."""

    def feed(self, step: Step) -> None:
        for slot, matrices in step.lora.loads.items() if step.lora else ():
            self._runner.run(partial(self._write, slot, matrices))

    def _write(self, slot: int, matrices: Mapping[str, tuple[Floats, Floats]]) -> None:
        for layer in self._layers.layers:
            stacks = layer.stacks
            for stack, values in zip((stacks.a, stacks.b, stacks.ranks), _own_share(layer, matrices), strict=True):
                stack[slot].copy_(self._transfer.upload(values))


def _own_share(layer: _Layer, matrices: Mapping[str, tuple[Floats, Floats]]) -> tuple[Floats, Floats, Ints]:
    """Cut an adapter as the layer's own weight is cut. Where that is by inputs, the ranks' products add up."""
    stacks = layer.stacks
    own_a = np.zeros(stacks.a.shape[1:], np.float32)
    own_b = np.zeros(stacks.b.shape[1:], np.float32)
    ranks = np.zeros(len(layer.parts), np.int32)
    for index, part in enumerate(layer.parts):
        if _module_of(part) not in matrices:
            continue
        a, b = matrices[_module_of(part)]
        rank = ranks[index] = len(a)
        own_a[index, :rank] = a[:, as_slice(part.shares[0][1])]
        first = sum(stacks.outputs[:index])
        for rows, _ in part.shares:
            own_b[:rank, first : first + len(rows)] = b[as_slice(rows)].T
            first += len(rows)
    return own_a, own_b, ranks


def _module_of(tensor: Wanted) -> str:
    return tensor.name.rpartition(".")[0]


def _token_slots(step: Step) -> Ints:
    return step.lora.slots if step.lora else np.empty(0, np.int32)
