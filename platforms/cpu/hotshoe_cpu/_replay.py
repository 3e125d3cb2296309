"""Replays a recorded forward pass at any token count.

Every integer in a recording, addresses included, is a straight line in the number of tokens. Two recordings give
the lines and a third checks them, so a step costs a few array operations and one native call.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_unflatten

from hotshoe.plugin import Batch
from hotshoe_cpu._kernels import CALL_WORDS, Kernels
from hotshoe_cpu._pages import map_bytes
from hotshoe_cpu._recording import (
    Handle,
    KernelRun,
    NotReplayableError,
    Number,
    Recording,
    TorchCall,
    View,
    inputs_of,
    record,
)

# From 2, because torch gives a dimension of size 1 arbitrary strides.
_RECORDED_TOKENS = (2, 3, 7)
_CHECKED_TOKENS = (1, 5)
_ALIGNMENT = 64


class _Lines(NamedTuple):
    base: NDArray[np.int64]
    slope: NDArray[np.int64]

    def at(self, tokens: int) -> NDArray[np.int64]:
        return self.base + self.slope * tokens


class _Program(NamedTuple):
    """A recording at one token count."""

    tokens: int
    words: NDArray[np.int64]
    address: int
    inputs: list[tuple[NDArray[np.intp], NDArray[np.int64]]]
    """For each of a batch's tensors, the words that point into it and their offsets."""
    addresses: NDArray[np.int64]
    numbers: NDArray[np.int64]
    tensors: dict[int, Tensor]


class Replay:
    """A recorded forward pass, called in place of the model. The next call overwrites its result."""

    def __init__(
        self, model: Callable[[Batch], Tensor], make_batch: Callable[[int], Batch], kernels: Kernels, most_tokens: int
    ) -> None:
        recordings = [record(model, make_batch(tokens), kernels) for tokens in _RECORDED_TOKENS]
        self._kernels = kernels
        self._recording = recording = recordings[0]
        if any(other != recording for other in recordings[1:]):
            raise NotReplayableError("it runs other operations for another batch")
        self._words = _fit([each.words for each in recordings])
        self._numbers = _fit([each.numbers for each in recordings])
        self._word_regions = np.array(recording.word_regions, np.intp)

        self._most_tokens = max(most_tokens, *_CHECKED_TOKENS)
        self._addresses, arena_bytes = _lay_out(recording, self._numbers, self._most_tokens)
        self._arena = map_bytes(arena_bytes)
        self._addresses.base[list(recording.temporaries)] += self._arena.data_ptr()
        self._addresses.base[list(recording.constant_addresses)] = list(recording.constant_addresses.values())
        regions = range(1, 1 + len(inputs_of(make_batch(1))))
        self._input_places = [np.flatnonzero(self._word_regions == region) for region in regions]
        self._program = self._program_for(1)

        for batch in map(make_batch, _CHECKED_TOKENS):
            if not torch.equal(self(batch).view(torch.int32), model(batch).view(torch.int32)):
                raise NotReplayableError("its replay gives another result")

    @property
    def segments(self) -> int:
        """How many times a replay returns to Python."""
        return len(self._recording.segments)

    @property
    def is_mostly_native(self) -> bool:
        """Whether most calls are kernels. If not it is slower than the model, as torch calls cost more to replay."""
        torch_calls = sum(isinstance(segment, TorchCall) for segment in self._recording.segments)
        return torch_calls * CALL_WORDS <= len(self._word_regions)

    def __call__(self, batch: Batch, wanted_rows: NDArray[np.int32] | None = None) -> Tensor:
        """With `wanted_rows`, the result's other rows may hold anything."""
        tokens = batch.token_ids.shape[0]
        inputs = inputs_of(batch)
        program = self._program
        if program.tokens != tokens:  # decodes mostly have as many as the step before
            self._program = program = self._program_for(tokens)
        for tensor, (places, offsets) in zip(inputs, program.inputs, strict=True):
            program.words[places] = offsets + tensor.data_ptr()

        result: Tensor = self._real(program, inputs, self._recording.result)
        for segment in self._recording.segments:
            if not isinstance(segment, KernelRun):
                _call_torch(segment, partial(self._real, program, inputs))
                continue
            address = program.address + segment.first * CALL_WORDS * 8
            if wanted_rows is not None and segment is self._recording.segments[-1]:
                self._kernels.run_for_rows(address, segment.count, result, wanted_rows)
            else:
                self._kernels.run(address, segment.count)
        return result

    def _program_for(self, tokens: int) -> _Program:
        if tokens > self._most_tokens:
            raise ValueError(f"a step of {tokens} tokens exceeds the {self._most_tokens} that were planned for")
        addresses = self._addresses.at(tokens)
        words = self._words.at(tokens) + addresses[self._word_regions]
        inputs = [(places, words[places]) for places in self._input_places]
        return _Program(tokens, words, words.ctypes.data, inputs, addresses, self._numbers.at(tokens), {})

    def _real(self, program: _Program, inputs: Sequence[Tensor], stand_in: Any) -> Any:
        if isinstance(stand_in, Number):
            return int(program.numbers[stand_in.index])
        if not isinstance(stand_in, View):
            return stand_in.value if isinstance(stand_in, Handle) else stand_in
        if stand_in.region <= len(inputs):
            return _tensor(stand_in, program, inputs[stand_in.region - 1].untyped_storage(), 0)
        if stand_in.index not in program.tensors:
            storage = self._recording.constants.get(stand_in.region, self._arena.untyped_storage())
            start = int(program.addresses[stand_in.region]) - storage.data_ptr()
            program.tensors[stand_in.index] = _tensor(stand_in, program, storage, start)
        return program.tensors[stand_in.index]


def _tensor(view: View, program: _Program, storage: torch.UntypedStorage, start: int) -> Tensor:
    offset, *geometry = program.numbers[view.index : view.index + 1 + 2 * view.ndim].tolist()
    tensor = torch.empty(0, dtype=view.dtype, device="cpu")
    return tensor.set_(storage, (start + offset) // view.dtype.itemsize, geometry[: view.ndim], geometry[view.ndim :])


def _call_torch(call: TorchCall, real: Callable[[Any], Any]) -> None:
    args, kwargs = tree_unflatten([real(argument) for argument in call.arguments], call.nesting)
    for result, view in zip(tree_leaves(call.operation(*args, **kwargs)), call.results, strict=True):
        if view is not None:
            target = real(view)
            if target.shape != result.shape:
                raise RuntimeError(f"{call.operation} changed its shape since it was recorded; set enforce_eager")
            target.copy_(result)
        elif isinstance(result, torch.ScriptObject):
            result.wait()  # type: ignore[attr-defined]  # a collective, which its caller waited for unseen


def _fit(samples: Sequence[Sequence[int]]) -> _Lines:
    first, second, third = (np.array(sample, np.int64) for sample in samples)
    slope = (second - first) // (_RECORDED_TOKENS[1] - _RECORDED_TOKENS[0])
    lines = _Lines(first - slope * _RECORDED_TOKENS[0], slope)
    if not np.array_equal(lines.at(_RECORDED_TOKENS[2]), third):
        raise NotReplayableError("one of its sizes is not proportional to the number of tokens")
    return lines


def _lay_out(recording: Recording, numbers: _Lines, most_tokens: int) -> tuple[_Lines, int]:
    """Give each temporary an offset, reusing the place of a dead one of the same size. Returns the total too."""
    regions = 1 + max(*recording.word_regions, *recording.temporaries, *recording.constants, len(Batch._fields))
    offsets = _Lines(np.zeros(regions, np.int64), np.zeros(regions, np.int64))
    end_base = end_slope = 0
    last_tenants: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for region, temporary in recording.temporaries.items():
        size = tuple(-(-max(0, int(part[temporary.size.index])) // _ALIGNMENT) * _ALIGNMENT for part in numbers)
        tenants = last_tenants[size]
        dead = next((other for other in tenants if recording.temporaries[other].last_used < temporary.born), None)
        if dead is None:
            offsets.base[region], offsets.slope[region] = end_base, end_slope
            end_base, end_slope = end_base + size[0], end_slope + size[1]
        else:
            offsets.base[region], offsets.slope[region] = offsets.base[dead], offsets.slope[dead]
            tenants.remove(dead)
        tenants.append(region)
    return offsets, end_base + end_slope * most_tokens
