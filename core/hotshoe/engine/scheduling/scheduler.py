"""Decides which tokens each generation step computes, and who holds which blocks. It needs no tensor library."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from hotshoe._util.arithmetic import ceil_div
from hotshoe.engine.lora.slots import AdapterQuota
from hotshoe.engine.scheduling.block_pool import BlockPool
from hotshoe.engine.scheduling.fair_queue import GenerationQueue
from hotshoe.engine.scheduling.sequence import Chunk, SequenceT, Swap
from hotshoe.engine.scheduling.state_slots import StateSlots
from hotshoe.engine.scheduling.step_budget import StepBudget
from hotshoe.engine.scheduling.window_blocks import NO_WINDOWS, WindowBlocks, WindowGroups
from hotshoe.plugin import SchedulingLimits, StepSize

# With a larger share, steps would be left so empty that overlapping them gains less than it costs.
_MOST_SITTING_OUT = 0.25


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The budgets that the scheduler works within."""

    step_tokens: int
    sequences: int
    blocks: int
    block_size: int
    host_blocks: int = 0
    state_slots: int = 0
    """Zero unless the model is recurrent."""
    host_state_slots: int = 0
    windows: WindowGroups = NO_WINDOWS
    prefix_caching: bool = True
    max_loras: int = 0
    limits: SchedulingLimits


class Scheduler(Generic[SequenceT]):
    """Chooses the tokens of each step, and gives their sequences KV cache blocks.

    Within a call it is first come, first served, and the youngest is preempted first. `GenerationQueue` decides between
    calls. A sequence's `max_length` must fit in the whole cache, so the oldest can always advance.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks)
        self.host_pool = BlockPool(config.host_blocks)
        self.states: StateSlots | None = None
        if config.state_slots:
            self.states = StateSlots(
                config.state_slots, config.host_state_slots, config.block_size, saves=config.prefix_caching
            )
        self.windows = WindowBlocks(config.windows, self.pool, config.block_size) if config.windows.groups else None
        self.preemptions = 0
        self.paused: set[SequenceT] = set()
        """These sit out every step. They keep their seats and blocks, or lose them, as any other does."""
        self._waiting = GenerationQueue[SequenceT](
            config.sequences, config.step_tokens, config.limits, lends_seats=config.prefix_caching
        )
        self._running: dict[SequenceT, None] = {}
        self._unpublished: set[SequenceT] = set()
        """The running sequences whose full blocks are not all in the prefix cache yet."""
        self._swaps: list[Swap] = []
        self._prompts_turn = False
        size = StepSize(tokens=config.step_tokens, sequences=config.sequences, context=0)
        self.most_samples = config.sequences if config.limits.splits_drafts else size.samples

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def counts(self) -> tuple[int, int]:
        """How many sequences are running, and how many waiting."""
        return len(self._running), len(self._waiting)

    def add(self, sequence: SequenceT) -> None:
        self._waiting.add(sequence)

    def schedule(self, *, in_flight: bool = False, drafts: bool = False) -> list[Chunk[SequenceT]]:
        """Plan the next step. It is empty only if all work is paused, or the step in flight must be read first."""
        if in_flight and self._must_wait():
            return []
        states = self.states
        if states and drafts:
            states.drop_drafts()
        if self._waiting.contended and not self._admit_claimants(in_flight):
            return []
        step = self._plan(in_flight, prompts_only=self._prompts_turn)
        if self._prompts_turn and not step.chunks:
            step = self._plan(in_flight, prompts_only=False)
        self._prompts_turn = step.owes_prompts_a_turn
        if drafts:
            most_drafted = states.pool.available if states else self.most_samples
            step.add_drafts(self.most_samples, most_drafted, self.pool, self.config.windows.groups)
        if states:
            states.route(step.chunks)
        return step.chunks

    def only_decodes(self) -> list[SequenceT]:
        """Return the running sequences if the next step will hold just their decodes, and so has room for drafts."""
        if self._swaps or (self._waiting and len(self._running) < self.config.sequences):
            return []
        if any(map(StepBudget.is_prefill, self._running)):
            return []
        return [each for each in self._running if each not in self.paused]

    def reserve(self, sequence: SequenceT, length: int) -> bool:
        """Give a running sequence blocks for `length` tokens, unless that could make a decode go short."""
        missing = max(0, ceil_div(length, self.config.block_size) - len(sequence.blocks))
        count = missing + (self.windows.missing(sequence, length) if self.windows else 0)
        for_others = (len(self._running) - 1) * (1 + self.config.windows.groups)
        if count and self.pool.available < count + for_others:
            return False
        blocks = self.pool.take(count) or []
        sequence.blocks.extend(blocks[:missing])
        sequence.window_blocks.extend(blocks[missing:])
        return True

    def take_swaps(self) -> list[Swap]:
        """Return the swaps that must happen, in order, before the step just planned."""
        swaps = self._swaps
        self._swaps = []
        return swaps

    def confirm(self, chunk: Chunk[SequenceT]) -> None:
        """Note that a chunk's logits were finite. Only that shows its blocks to be fit for the prefix cache."""
        sequence = chunk.sequence
        sequence.awaited -= 1
        sequence.suspect = False
        sequence.reuses_cache = True
        if chunk.end >= (sequence.published + 1) * self.config.block_size:
            self._publish(sequence, chunk.end)
        if self.states:
            self.states.confirm(sequence, chunk.end)

    def accept(self, sequence: SequenceT) -> None:
        """Note that the sequence's latest token is the one that was drafted, and that the logits after it were finite.

        Until then a drafted token does not count as computed, so a wrong one is overwritten and never published.
        """
        sequence.computed += 1
        self._publish(sequence, sequence.computed)
        if self.states:
            self.states.accept(sequence)

    def remove(self, sequence: SequenceT, *, failed: bool = False) -> None:
        """End a sequence, wherever it is. Steps run in order, so one still in flight cannot harm the next holder."""
        self._running.pop(sequence, None)
        self.paused.discard(sequence)
        self._waiting.remove(sequence)
        self._release(sequence)
        if failed:
            self._forget(sequence.prefixes)

    def restart(self) -> None:
        """Distrust all that was not confirmed: drop the steps in flight, and have every sequence recomputed."""
        self._swaps.clear()
        while self._running:
            self._waiting.unseat(self._running.popitem()[0])
        for sequence in self._waiting:
            self._release(sequence)
            sequence.computed = sequence.awaited = 0
        self._forget(None)  # the workers may have been started anew, with empty caches

    def _must_wait(self) -> bool:
        """Say whether the step in flight must be read first. A few sequences that need it sit out one step instead."""
        held = [each for each in self._running if (each.draft or not each.runs_ahead) and each.awaited]
        return len(held) > _MOST_SITTING_OUT * len(self._running) or any(each.draft for each in held)

    def _plan(self, in_flight: bool, *, prompts_only: bool) -> StepBudget[SequenceT]:
        config = self.config
        step: StepBudget[SequenceT] = StepBudget(
            config.step_tokens, config.limits, config.block_size, prompts_only=prompts_only
        )
        preemptions = self.preemptions
        running = self._waiting.lineup() if self._waiting.contended else list(self._running)
        if self.paused:
            running = [each for each in running if each not in self.paused]
        adapters = AdapterQuota(config.max_loras)
        if config.max_loras:  # the oldest sequences' adapters get the slots, and the others wait their turn
            sitting_out = {each for each in self._running if not adapters.takes(each.adapter)}
            running = [each for each in running if each not in sitting_out]
        if in_flight:
            running = [each for each in running if each.runs_ahead or not each.awaited]
        decodes = 0 if self.windows else step.add_decodes(running, self.pool)
        for sequence in running[decodes:]:
            if sequence not in self._running:
                continue
            if sequence.awaited and (sequence.length >= sequence.max_length or sequence.suspect):
                continue
            if count := step.offer(sequence):
                if self._make_room(sequence, count, step, in_flight):
                    step.add(sequence, count)
                elif in_flight or step.owes_prompts_a_turn:
                    return step

        while self._waiting and step.takes_prompts and self.preemptions == preemptions:
            newcomer = self._waiting.next_in_line() if len(self._running) < config.sequences else None
            if newcomer is None or not self._admit(newcomer):
                break
            if newcomer not in self.paused and adapters.takes(newcomer.adapter) and (count := step.offer(newcomer)):
                if not self._make_room(newcomer, count, step, in_flight):
                    break
                step.add(newcomer, count)
        return step

    def _admit_claimants(self, in_flight: bool) -> bool:
        """Admit calls at the cost of those with more than their share. False: the step in flight must end first."""
        queue = self._waiting
        blocked: list[SequenceT] = []

        def claim(sequence: SequenceT, victim_for: Callable[[SequenceT], SequenceT | None]) -> bool:
            while len(self._running) >= self.config.sequences or not self._admit(sequence):
                victim = victim_for(sequence)
                if victim is None:
                    blocked.append(sequence)
                if victim is None or self._awaits_prefix(sequence):
                    break
                if in_flight:
                    return False
                del self._running[victim]
                self._preempt(victim)
            return True

        for sequence in queue.claimants():
            if queue.may_claim(sequence, blocked) and not claim(sequence, queue.victim_for):
                return False
        for sequence in queue.borrowers():
            if not claim(sequence, queue.lender_for):
                return False
        self._running = queue.running_in_order().copy()
        return True

    def _awaits_prefix(self, sequence: SequenceT) -> bool:
        """Say whether a running sequence is computing blocks, or saving a state, that this one would reuse."""
        cached = [] if sequence.host_blocks else self._cached_prefix(sequence)
        if cached is None or not self.states:
            return cached is None
        prefixes = sequence.prefixes[: len(cached)]
        return self.states.is_saving(sequence, prefixes, self._resumable_blocks(prefixes))

    def _publish(self, sequence: SequenceT, length: int) -> None:
        full = length // self.config.block_size
        if self.config.prefix_caching:
            sequence.hash_full_blocks(self.config.block_size)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.prefixes[index])
            if self.windows:
                self.windows.publish(sequence, full)
        sequence.published = full
        self._unpublished.discard(sequence)

    def _missing_blocks(self, sequence: SequenceT) -> int:
        return ceil_div(sequence.length, self.config.block_size) - len(sequence.blocks)

    def _make_room(self, sequence: SequenceT, count: int, step: StepBudget[SequenceT], in_flight: bool) -> bool:
        """Get the blocks that a running sequence lacks for `count` more tokens, preempting others if need be."""
        missing = max(0, self._missing_blocks(sequence))
        missing_in_windows = 0
        if self.windows:
            missing_in_windows = self.windows.missing(sequence, sequence.computed + count)
            # While there is plenty of room, a long prompt keeps its earlier blocks until they can be published.
            has_plenty = self.pool.available - missing - missing_in_windows > self.pool.size // 2
            self.windows.slide(sequence, keep_unpublished=has_plenty and self.config.prefix_caching)
        while (blocks := self.pool.take(missing + missing_in_windows)) is None:
            if in_flight:  # its result may free blocks, and a victim may be part of it
                return False
            victim = next(reversed(self._running))
            if step.holds(victim):  # a prompt, whose window takes blocks as it goes, must come before the decodes
                step.owes_prompts_a_turn = True
                return False
            del self._running[victim]
            self._preempt(victim)
            if victim is sequence:
                return False
        sequence.blocks.extend(blocks[:missing])
        sequence.window_blocks.extend(blocks[missing:])
        return True

    def _preempt(self, sequence: SequenceT) -> None:
        self.preemptions += 1
        written = sequence.blocks[: ceil_div(sequence.computed, self.config.block_size)].tolist()
        if self.windows:
            written += self.windows.in_use(sequence)
        states = self.states
        state_slot = states.current_slot(sequence) if states else 0
        self._release(sequence)
        if (not states or states.host_pool.available) and (host_blocks := self.host_pool.take(len(written))):
            sequence.host_blocks = host_blocks
            self._swaps.append(Swap(True, written, host_blocks))
            if states:
                self._swaps.append(states.swap_out(sequence, state_slot))
        else:
            sequence.computed = 0
        self._waiting.unseat(sequence)

    def _admit(self, sequence: SequenceT) -> bool:
        """Give a sequence blocks for all its tokens so far, so that a long prompt is not started only to be evicted."""
        cached = [] if sequence.host_blocks else self._cached_prefix(sequence)
        if cached is None or (shared := self._up_to_resumable(sequence, cached)) is None:
            return False
        in_window = self.windows.cached_window(sequence.prefixes[: len(shared)]) if self.windows else []
        missing = self._missing_blocks(sequence) - len(shared)
        if not self.pool.has_room(missing + self._most_window_blocks(sequence) - len(in_window), shared + in_window):
            return False
        self.pool.take(0, in_window)
        sequence.blocks = array("i", self.pool.take(missing, shared) or ())
        if sequence.host_blocks:
            in_window = self._swap_in(sequence)
        else:
            sequence.computed = len(shared) * self.config.block_size
        if self.windows:
            self.windows.start(sequence, in_window)
        if self.states:
            self._swaps += self.states.admit(sequence, len(cached))
        sequence.published = len(shared)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._waiting.seat(sequence)
        self._running[sequence] = None
        if len(shared) < len(sequence.prefixes):
            self._unpublished.add(sequence)
        return True

    def _most_window_blocks(self, sequence: SequenceT) -> int:
        config = self.config
        chunk = config.step_tokens if config.limits.chunked_prefill else sequence.length
        return config.windows.most_blocks(sequence.length, chunk, config.block_size)

    def _swap_in(self, sequence: SequenceT) -> list[int]:
        """Bring back what `_preempt` swapped out, and return the new blocks of its windows."""
        host_blocks = sequence.host_blocks
        written = sequence.blocks[: ceil_div(sequence.computed, self.config.block_size)].tolist()
        in_window = self.pool.take(len(host_blocks) - len(written)) or []
        self._swaps.append(Swap(False, written + in_window, host_blocks))
        self.host_pool.release(host_blocks)
        sequence.host_blocks = []
        return in_window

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
            for other in self._unpublished:
                if not other.is_worth_waiting_for(sequence):
                    continue
                if other.published <= index < len(other.prefixes) and other.prefixes[index] == sequence.prefixes[index]:
                    return None
        return shared

    def _up_to_resumable(self, sequence: SequenceT, cached: list[int]) -> list[int] | None:
        """Cut cached blocks back to where the window or the state is cached too. Return None if it must wait."""
        prefixes = sequence.prefixes[: len(cached)]
        count = self._resumable_blocks(prefixes)
        states = self.states
        if states and (states.is_saving(sequence, prefixes, count) or not states.has_room(prefixes[:count])):
            return None
        return cached[:count]

    def _resumable_blocks(self, prefixes: list[bytes]) -> int:
        while True:
            count = self.windows.cached_blocks(prefixes) if self.windows else len(prefixes)
            saved = self.states.saved_blocks(prefixes[:count]) if self.states else count
            if saved == count:
                return count
            prefixes = prefixes[:saved]

    def _forget(self, prefixes: list[bytes] | None) -> None:
        self.pool.forget(prefixes)
        if self.windows and prefixes:
            self.pool.forget(self.windows.keys(prefixes))
        if self.states:
            self.states.pool.forget(prefixes)

    def _release(self, sequence: SequenceT) -> None:
        if self.states:
            self.states.release(sequence)
        if self.windows:
            self.windows.release(sequence)
        self._unpublished.discard(sequence)
        self.pool.release(sequence.blocks)
        self.host_pool.release(sequence.host_blocks)
        sequence.blocks = array("i")
        sequence.host_blocks = []
