"""Shares out one step's token budget within a runner's limits."""

from collections.abc import Sequence
from typing import Generic

from hotshoe._util.arithmetic import ceil_div
from hotshoe.engine.scheduling.block_pool import BlockPool
from hotshoe.engine.scheduling.sequence import Chunk, SequenceT
from hotshoe.plugin import SchedulingLimits


class StepBudget(Generic[SequenceT]):
    """The chunks of one step so far, and the room that is left for more.

    Sequences apply in the scheduler's order. Once one prompt is turned away, so are all later ones.
    """

    def __init__(self, budget: int, limits: SchedulingLimits, block_size: int, *, prompts_only: bool) -> None:
        self.chunks: list[Chunk[SequenceT]] = []
        self.takes_prompts = True
        self.owes_prompts_a_turn = False
        """Decodes kept a prompt out, and would go on doing so."""
        self._takes_decodes = not prompts_only
        self._limits = limits
        self._block_size = block_size
        self._left = budget
        self._prompts = self._samples = self._decode_blocks = self._prompt_blocks = 0

    def add_decodes(self, sequences: Sequence[SequenceT], pool: BlockPool) -> int:
        """Start the step with the leading sequences that plainly decode, and say how many were dealt with.

        `offer` and `add` would do the same, at several times the cost, and most steps hold nothing else.
        """
        if self._limits.decode_blocks or not self._takes_decodes:
            return 0
        chunks = self.chunks
        block_size = self._block_size
        passed = 0
        for sequence in sequences[: self._left]:
            start = sequence.computed
            end = len(sequence.tokens) + sequence.awaited
            if end - start != 1 or start < sequence.prompt_length or sequence.suspect:
                break
            if end >= sequence.max_length:
                passed += 1  # its last token is on its way
                continue
            if end > len(sequence.blocks) * block_size:
                if (block := pool.take(1)) is None:
                    break
                sequence.blocks.extend(block)
            sample = len(chunks)
            chunks.append(Chunk(sequence, start, end, sample))
            sequence.computed = end
            sequence.last_sample = sample
            sequence.awaited += 1
        self._samples = len(chunks)
        self._left -= len(chunks)
        self.takes_prompts = self._left > 0
        return len(chunks) + passed

    def holds(self, sequence: SequenceT) -> bool:
        return any(chunk.sequence is sequence for chunk in self.chunks)

    def offer(self, sequence: SequenceT) -> int:
        """Say how many tokens the sequence may compute."""
        if not self.is_prefill(sequence):
            if self._decode_blocks and self._limits.decode_blocks:
                self._takes_decodes &= self._decode_blocks + self._blocks(sequence) <= self._limits.decode_blocks
            return 1 if self._takes_decodes and self._left > 0 else 0
        if not self.takes_prompts:
            return 0
        count = self._keeping_images_whole(sequence, self._prefill_tokens(sequence))
        if self._prompts and self._limits.prompt_blocks:
            blocks = self._prompt_blocks + ceil_div(sequence.computed + count, self._block_size)
            count = count if blocks <= self._limits.prompt_blocks else 0
        if not count:
            self.takes_prompts = False
            self.owes_prompts_a_turn = bool(self.chunks) and not self._prompts
        return count

    def add(self, sequence: SequenceT, count: int) -> None:
        """Take up an offer, and advance the sequence as if the step had run."""
        if self.is_prefill(sequence):
            self._prompts += 1
            self._prompt_blocks += ceil_div(sequence.computed + count, self._block_size)
            self._left = 0 if sequence.suspect else self._left - self._limits.prompt_cost(count)
            self._takes_decodes &= self._limits.mixed_steps
        else:
            self._left -= 1
            self._decode_blocks += self._blocks(sequence)
        self.takes_prompts &= self._left > 0 and self._prompts != self._limits.prompts_per_step

        start = sequence.computed
        end = sequence.computed + count
        is_sampled = end == sequence.length
        self.chunks.append(Chunk(sequence, start, end, self._samples if is_sampled else None))
        sequence.computed = end
        if is_sampled:
            sequence.last_sample = self._samples
            sequence.awaited += 1
            self._samples += 1

    def add_drafts(self, most_samples: int, most_drafted: int, pool: BlockPool, window_groups: int) -> None:
        """Give what a step of decodes leaves over to drafts. Nobody is preempted, or waits, for the sake of a guess."""
        if self._prompts:
            return
        limits = self._limits
        block_size = self._block_size
        added = 0
        room = min(self._left, most_samples - self._samples, most_drafted)
        for index, chunk in enumerate(self.chunks):
            sequence = chunk.sequence
            chunk.sample = sequence.last_sample = index + added
            if not sequence.draft or chunk.end > len(sequence.tokens):
                continue
            most_blocks = len(sequence.blocks) + pool.available // (1 + window_groups)
            reach = min(sequence.max_length - 1, most_blocks * block_size)
            count = min(len(sequence.draft), room - added, reach - chunk.end)
            blocks = ceil_div(chunk.end + count, block_size)
            if limits.decode_blocks:
                count = min(count, (limits.decode_blocks - self._decode_blocks) // blocks)
            if count > 0:
                missing = ceil_div(chunk.end + count, block_size) - len(sequence.blocks)
                sequence.blocks.extend(pool.take(missing) or ())
                sequence.window_blocks.extend(pool.take(missing * window_groups) or ())
                chunk.draft = sequence.draft[:count]
                self._decode_blocks += count * blocks
                added += count

    def _keeping_images_whole(self, sequence: SequenceT, count: int) -> int:
        """End a chunk before tokens that must run together. If it begins among them, it waits to be a step's first."""
        start = sequence.computed
        for image in sequence.images:
            for run in image.unbroken:
                if count and run.start < start + count < run.stop:
                    if start < run.start:
                        return run.start - start
                    return 0 if self.chunks else run.stop - start
        return count

    def _blocks(self, sequence: SequenceT) -> int:
        return ceil_div(sequence.length, self._block_size)

    @staticmethod
    def is_prefill(sequence: SequenceT) -> bool:
        """Say whether the sequence needs a prefill, which includes recomputing after a preemption."""
        return sequence.computed < sequence.prompt_length or sequence.computed + 1 < sequence.length or sequence.suspect

    def _prefill_tokens(self, sequence: SequenceT) -> int:
        limits = self._limits
        remaining = sequence.length - sequence.computed
        is_first = not self.chunks
        if not is_first and (sequence.suspect or (not limits.mixed_steps and not self._prompts)):
            return 0
        if not limits.chunked_prefill:
            fits = is_first or limits.prompt_cost(remaining) <= self._left
            return remaining if fits else 0
        sizes = limits.prompt_buckets or (self._left,)
        room = max((size for size in sizes if size <= self._left), default=0)
        if not room and is_first:
            # Even the smallest bucket exceeds the budget, but a step's first chunk is let through all the same.
            room = self._left
        return min(remaining, room)
