"""A step as the kernels read it: one array of int32, so that one copy brings it to the card.

Attention's work is a list of spans. Each has eight fields: its first row, its number of tokens, their first position,
the sequence's context, where its block tables start and how far apart those of the cache groups lie, and which part
it is of how many. A prompt is cut into spans of up to `SPAN_TOKENS`. A decode is one token, in as many parts as its
context deserves. A span of no tokens is padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import GenerationStep, PoolingStep, Step

Ints = NDArray[np.int32]

SPAN_TOKENS = 64
LEAST_PART_KEYS = 256

_SPAN_FIELDS = 8
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes
_NO_SPANS = np.zeros((0, _SPAN_FIELDS), np.int32)
_NOTHING = np.zeros(0, np.int32)


class Layout(NamedTuple):
    """The sections of the array on the card."""

    token_ids: Tensor
    positions: Tensor
    token_types: Tensor
    slots: Tensor
    """[cache groups, tokens]"""
    prompts: Tensor
    decodes: Tensor
    merges: Tensor
    """The first span of each decode that has several parts, or -1."""
    tables: Tensor
    portable: Callable[[], Any] | None = None
    """Returns the portable backend's metadata, for a layer whose kernel failed its check."""


class Room(NamedTuple):
    """The size of each section. The tables come last, and take what remains."""

    tokens: int
    groups: int
    prompts: int
    decodes: int
    merges: int

    def holds(self, other: "Room") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))

    def sections(self, array: Any) -> list[Any]:
        """Cut an array on the host, or a tensor on the card, into the fields of a `Layout`."""
        sections = []
        start = 0
        for size in self._sizes():
            sections.append(array[start : start + size])
            start += _aligned(size)
        token_ids, positions, token_types, slots, prompts, decodes, merges = sections
        slots = slots.reshape(self.groups, _aligned(self.tokens))[:, : self.tokens]
        prompts = prompts.reshape(self.prompts, _SPAN_FIELDS)
        decodes = decodes.reshape(self.decodes, _SPAN_FIELDS)
        return [token_ids, positions, token_types, slots, prompts, decodes, merges, array[start:]]

    def length(self, table_entries: int) -> int:
        return sum(map(_aligned, self._sizes())) + table_entries

    def _sizes(self) -> list[int]:
        slots = self.groups * _aligned(self.tokens)
        return [*[self.tokens] * 3, slots, self.prompts * _SPAN_FIELDS, self.decodes * _SPAN_FIELDS, self.merges]


class Work:
    """A step's spans, slots and tables, on the host. Its decodes are cut into about `pieces` parts of equal length."""

    def __init__(self, step: Step, pieces: int) -> None:
        self.step = step
        lengths = step.query_lens
        sequences = np.zeros((len(lengths), _SPAN_FIELDS), np.int32)
        sequences[:, 0] = np.cumsum(lengths) - lengths
        sequences[:, 1] = sequences[:, 3] = lengths
        sequences[:, 7] = 1
        self.slots = np.zeros((0, len(step.token_ids)), np.int32)
        self.tables = self.merges = _NOTHING
        self.decodes = _NO_SPANS
        if isinstance(step, GenerationStep):
            self.slots, tables = _slots_and_tables(step)
            self.tables = tables.reshape(-1)
            sequences[:, 2] = step.context_lens - lengths
            sequences[:, 3] = step.context_lens
            sequences[:, 4] = np.arange(len(lengths)) * tables[0].size
            sequences[:, 5] = 0 if step.window_tables is None else tables.shape[2]
            self.decodes, self.merges = _decode_spans(sequences[lengths == 1], pieces)
            sequences = sequences[lengths > 1]
        self.prompts = _prompt_spans(sequences)
        self.room = Room(len(step.token_ids), len(self.slots), len(self.prompts), len(self.decodes), len(self.merges))

    def pack(self, room: Room, spare_slot: int = 0) -> Ints:
        """Fill a room that holds the step. Its other rows belong to no sequence, and write to `spare_slot`."""
        step, rows = self.step, self.room.tokens
        array = blank(room, spare_slot, len(self.tables))
        token_ids, positions, token_types, slots, prompts, decodes, merges, tables = room.sections(array)
        token_ids[:rows] = step.token_ids
        positions[:rows] = step.positions
        if isinstance(step, PoolingStep):
            token_types[:rows] = step.token_types
        slots[:, :rows] = self.slots
        prompts[: len(self.prompts)] = self.prompts
        decodes[: len(self.decodes)] = self.decodes
        merges[: len(self.merges)] = self.merges
        tables[:] = self.tables
        return array


def blank(room: Room, spare_slot: int, table_entries: int) -> Ints:
    """Return a step that is all padding."""
    array = np.zeros(room.length(table_entries), np.int32)
    _, _, _, slots, _, _, merges, _ = room.sections(array)
    slots[:] = spare_slot
    merges[:] = -1
    return array


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _slots_and_tables(step: GenerationStep) -> tuple[Ints, Ints]:
    """Return [groups, tokens] and [sequences, groups, blocks]."""
    if step.window_tables is None:
        return step.slots[None], step.block_tables[:, None]
    owners = np.repeat(np.arange(len(step.query_lens)), step.query_lens)
    indices, offsets = np.divmod(step.positions, step.block_size)
    slots = step.window_tables[:, owners, indices] * step.block_size + offsets
    return np.vstack((step.slots, slots)), np.stack((step.block_tables, *step.window_tables), 1)


def _repeated(sequences: Ints, counts: NDArray[Any]) -> tuple[Ints, NDArray[Any]]:
    """Repeat each sequence, and number its copies."""
    spans = np.repeat(sequences, counts, axis=0)
    return spans, np.arange(len(spans)) - np.repeat(np.cumsum(counts) - counts, counts)


def _prompt_spans(sequences: Ints) -> Ints:
    if not len(sequences):
        return _NO_SPANS
    spans, numbers = _repeated(sequences, -(-sequences[:, 1] // SPAN_TOKENS))
    done = numbers * SPAN_TOKENS
    spans[:, 0] += done
    spans[:, 1] = np.minimum(spans[:, 1] - done, SPAN_TOKENS)
    spans[:, 2] += done
    return spans[::-1]  # the last read the most keys, so they should not be the last to start


def _decode_spans(sequences: Ints, pieces: int) -> tuple[Ints, Ints]:
    """Fewer than `pieces` decodes have several parts, and they add fewer than `pieces` spans."""
    contexts = sequences[:, 3]
    keys = max(LEAST_PART_KEYS, -(-int(contexts.sum()) // pieces))
    parts = -(-contexts // keys)
    sequences[:, 7] = parts
    spans, numbers = _repeated(sequences, parts)
    spans[:, 6] = numbers
    return spans, np.flatnonzero((numbers == 0) & (spans[:, 7] > 1)).astype(np.int32)
