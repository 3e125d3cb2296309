"""Decides which tokens each generation step computes, and who holds which blocks. It needs no tensor library."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Generic

from hotshoe.engine.block_pool import BlockPool
from hotshoe.engine.sequence import Chunk, SequenceT, Swap
from hotshoe.engine.step_draft import StepDraft
from hotshoe.plugin import SchedulingLimits


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    step_tokens: int
    sequences: int
    blocks: int
    block_size: int
    host_blocks: int = 0
    prefix_caching: bool = True
    limits: SchedulingLimits


class Scheduler(Generic[SequenceT]):
    """First come, first served: every running sequence is older than every waiting one, and the youngest is
    preempted first. A sequence's `limit` must fit in the whole cache, so the oldest can always advance.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks)
        self.host_pool = BlockPool(config.host_blocks)
        self.preemptions = 0
        self._waiting: OrderedDict[SequenceT, None] = OrderedDict()
        self._running: dict[SequenceT, None] = {}
        self._swaps: list[Swap] = []
        self._prompts_turn = False

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def counts(self) -> tuple[int, int]:
        """How many sequences are running, and how many waiting."""
        return len(self._running), len(self._waiting)

    def add(self, sequence: SequenceT) -> None:
        self._waiting[sequence] = None

    def schedule(self, *, in_flight: bool = False) -> list[Chunk[SequenceT]]:
        """Draft the next step. It is empty only if there is no work, or the step in flight must be read first."""
        if in_flight and any(sequence.awaited and not sequence.runs_ahead for sequence in self._running):
            return []
        draft = self._draft(in_flight, prompts_only=self._prompts_turn)
        if self._prompts_turn and not draft.chunks:
            draft = self._draft(in_flight, prompts_only=False)
        self._prompts_turn = draft.owes_prompts_a_turn
        return draft.chunks

    def take_swaps(self) -> list[Swap]:
        """Return the swaps that must happen, in order, before the step just drafted."""
        swaps, self._swaps = self._swaps, []
        return swaps

    def confirm(self, chunk: Chunk[SequenceT]) -> None:
        """Note that a chunk's logits were finite. Only that shows its blocks to be fit for the prefix cache."""
        sequence, block_size = chunk.sequence, self.config.block_size
        sequence.awaited -= 1
        sequence.suspect = False
        sequence.reuses_cache = True
        full = chunk.end // block_size
        if self.config.prefix_caching and sequence.published < full:
            sequence.hash_full_blocks(block_size)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.prefixes[index])
            sequence.published = full

    def remove(self, sequence: SequenceT, *, failed: bool = False) -> None:
        """End a sequence, wherever it is. Steps run in order, so one still in flight cannot harm the next holder."""
        self._running.pop(sequence, None)
        self._waiting.pop(sequence, None)
        self._release(sequence)
        if failed:
            self.pool.forget(sequence.prefixes)

    def restart(self) -> None:
        """Distrust all that was not confirmed: drop the steps in flight, and have every sequence recomputed."""
        self._swaps.clear()
        while self._running:
            self._requeue(self._running.popitem()[0])
        for sequence in self._waiting:
            self._release(sequence)
            sequence.computed = sequence.awaited = 0

    def _draft(self, in_flight: bool, *, prompts_only: bool) -> StepDraft[SequenceT]:
        config = self.config
        draft = StepDraft[SequenceT](config.step_tokens, config.limits, config.block_size, prompts_only=prompts_only)
        preemptions = self.preemptions
        for sequence in list(self._running):
            if sequence not in self._running:
                break
            if sequence.awaited and (sequence.length >= sequence.limit or sequence.suspect):
                continue
            if count := draft.offer(sequence):
                if not self._make_room(sequence, in_flight):
                    return draft
                draft.add(sequence, count)

        while self._waiting and draft.takes_prompts and self.preemptions == preemptions:
            sequence = next(iter(self._waiting))
            if len(self._running) >= config.sequences or not self._admit(sequence):
                break
            if count := draft.offer(sequence):
                draft.add(sequence, count)
        return draft

    def _missing_blocks(self, sequence: SequenceT) -> int:
        return -(-sequence.length // self.config.block_size) - len(sequence.blocks)

    def _make_room(self, sequence: SequenceT, in_flight: bool) -> bool:
        missing = self._missing_blocks(sequence)
        if missing <= 0:
            return True
        while (blocks := self.pool.take(missing)) is None:
            if in_flight:  # its result may free blocks, and a victim may be part of it
                return False
            victim, _ = self._running.popitem()
            self._preempt(victim)
            if victim is sequence:
                return False
        sequence.blocks += blocks
        return True

    def _preempt(self, sequence: SequenceT) -> None:
        self.preemptions += 1
        written = sequence.blocks[: -(-sequence.computed // self.config.block_size)]
        self._release(sequence)
        if host_blocks := self.host_pool.take(len(written)):
            sequence.host_blocks = host_blocks
            self._swaps.append(Swap(True, written, host_blocks))
        else:
            sequence.computed = 0
        self._requeue(sequence)

    def _admit(self, sequence: SequenceT) -> bool:
        """Give a sequence blocks for all its tokens so far, so that a long prompt is not started only to be evicted."""
        shared = [] if sequence.host_blocks else self._cached_prefix(sequence)
        if shared is None:
            return False
        blocks = self.pool.take(self._missing_blocks(sequence) - len(shared), shared)
        if blocks is None:
            return False
        if host_blocks := sequence.host_blocks:
            self._swaps.append(Swap(False, blocks[: len(host_blocks)], host_blocks))
            self._release(sequence)
        else:
            sequence.computed = len(shared) * self.config.block_size
        sequence.blocks, sequence.published = blocks, len(shared)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self._waiting[sequence]
        self._running[sequence] = None
        return True

    def _cached_prefix(self, sequence: SequenceT) -> list[int] | None:
        """Return the blocks that the sequence can reuse, or None if waiting for a running prompt will yield more."""
        if not self.config.prefix_caching:
            return []
        sequence.hash_full_blocks(self.config.block_size)
        # The last token is always computed, since its logits are not cached.
        reusable = (len(sequence.tokens) - 1) // self.config.block_size if sequence.reuses_cache else 0
        shared = self.pool.match(sequence.prefixes[:reusable])
        index = len(shared)
        if index < reusable:
            for other in self._running:
                if other.published <= index < len(other.prefixes) and other.prefixes[index] == sequence.prefixes[index]:
                    return None
        return shared

    def _release(self, sequence: SequenceT) -> None:
        self.pool.release(sequence.blocks)
        self.host_pool.release(sequence.host_blocks)
        sequence.blocks, sequence.host_blocks = [], []

    def _requeue(self, sequence: SequenceT) -> None:
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
