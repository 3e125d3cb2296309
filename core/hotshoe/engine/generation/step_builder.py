"""Turns the scheduler's chunks into the plain data that a runner gets."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hotshoe.engine.generation.images import position_shifts
from hotshoe.engine.generation.request import GenerationSequence
from hotshoe.engine.generation.sampling import SamplingBuilder, ints
from hotshoe.engine.lora.slots import AdapterSlots
from hotshoe.engine.scheduling.scheduler import SchedulerConfig
from hotshoe.engine.scheduling.sequence import Chunk
from hotshoe.engine.scheduling.state_slots import NO_SLOT
from hotshoe.plugin import CarriedTokens, GenerationStep, PromptScoring, StepImage


class StepBuilder:
    """Builds the `GenerationStep` for each scheduled batch of chunks."""

    def __init__(self, config: SchedulerConfig, vocab_size: int) -> None:
        self._block_size = config.block_size
        self._splits_drafts = config.limits.splits_drafts
        self._window_groups = config.windows.groups
        self._is_recurrent = config.state_slots > 0
        self._adapters = AdapterSlots(config.max_loras) if config.max_loras else None
        self._sampling = SamplingBuilder(config, vocab_size)

    def build(self, chunks: Sequence[Chunk[GenerationSequence]]) -> GenerationStep:
        step = _PackedStep(chunks, self._block_size, splits_drafts=self._splits_drafts)
        carried = scoring = lora = None
        if self._adapters:
            lengths = [chunk.end - chunk.start + len(chunk.draft) for chunk in chunks]
            lora = self._adapters.place([chunk.sequence.adapter for chunk in chunks], lengths)
        if step.carried_rows:
            carried = CarriedTokens(rows=ints(step.carried_rows), samples=ints(step.carried_samples))
        if step.scored_rows:
            rows = ints(step.scored_rows)
            targets = ints(step.scored_targets)
            scoring = PromptScoring(rows=rows, targets=targets, logprobs=step.likeliest)
        return GenerationStep(
            token_ids=ints(step.token_ids),
            positions=ints(step.positions),
            query_lens=ints(step.query_lens),
            context_lens=ints(step.context_lens),
            slots=ints(step.slots),
            block_tables=np.ndarray((len(step.query_lens), step.width), np.int32, step.block_tables),
            block_size=self._block_size,
            sampling=self._sampling.build(step.sampled_sequences, step.sampled_rows, step.positions),
            prompt_scoring=scoring,
            carried=carried,
            lora=lora,
            images=tuple(step.images),
            position_shifts=position_shifts(chunks, step.positions),
            window_tables=self._window_tables(chunks, step) if self._window_groups else None,
            state_routes=_state_routes(chunks) if self._is_recurrent else None,
        )

    def _window_tables(self, chunks: Sequence[Chunk[GenerationSequence]], step: "_PackedStep") -> NDArray[np.int32]:
        tables = np.zeros((self._window_groups, len(step.query_lens), step.width), np.int32)
        first = 0
        for chunk in chunks:
            count = 1 + len(chunk.draft) if self._splits_drafts else 1
            blocks = np.array(chunk.sequence.window_blocks, np.int32).reshape(-1, self._window_groups).T
            tables[:, first : first + count, : blocks.shape[1]] = blocks[:, None]
            first += count
        return tables


def scored_positions(chunk: Chunk[GenerationSequence]) -> range:
    """The chunk's positions whose logits give the logprob of a prompt token."""
    sequence = chunk.sequence
    if not sequence.scores_prompt:
        return range(0)
    return range(chunk.start, min(chunk.end, sequence.prompt_length - 1))


def _state_routes(chunks: Sequence[Chunk[GenerationSequence]]) -> NDArray[np.int32]:
    """Describe each chunk, with its draft, as one run of the recurrent ops."""
    routes: list[int] = []
    for chunk in chunks:
        for offset in range(chunk.end + len(chunk.draft) - chunk.start):
            routes += (chunk.state_source, offset, chunk.state_targets.get(chunk.start + offset + 1, NO_SLOT))
    return ints(routes).reshape(-1, 3)


class _PackedStep:
    """A step's columns as lists, which grow faster than arrays."""

    def __init__(self, chunks: Sequence[Chunk[GenerationSequence]], block_size: int, *, splits_drafts: bool) -> None:
        self._block_size = block_size
        self.width = max([len(chunk.sequence.blocks) for chunk in chunks])
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.query_lens: list[int] = []
        self.context_lens: list[int] = []
        self.block_tables = array("i")
        self.sampled_sequences: list[GenerationSequence] = []
        self.sampled_rows: list[int] = []
        self.carried_rows: list[int] = []
        self.carried_samples: list[int] = []
        self.scored_rows: list[int] = []
        self.scored_targets: list[int] = []
        self.likeliest = 0
        self.images: list[StepImage] = []

        # Decodes are most of the work, and this loop is most of their cost, so it calls nothing for them.
        padding = array("i", bytes(4 * self.width))
        for chunk in chunks:
            sequence = chunk.sequence
            start = chunk.start
            end = chunk.end
            row = len(self.slots)
            blocks = sequence.blocks
            if end - start > 1 or start < sequence.prompt_length:
                self._add_prefill(chunk)
                row += end - start - 1
            else:
                if end > len(sequence.tokens):
                    self.carried_rows.append(row)
                    self.carried_samples.append(chunk.carried_sample)
                    self.token_ids.append(0)
                else:
                    self.token_ids.append(sequence.tokens[start])
                self.positions.append(start)
                self.slots.append(blocks[start // block_size] * block_size + start % block_size)
            self.query_lens.append(end - start)
            self.context_lens.append(end)
            self.block_tables += blocks
            self.block_tables += padding[len(blocks) :]
            if chunk.sample is not None:
                self.sampled_sequences.append(sequence)
                self.sampled_rows.append(row)
            if chunk.draft:
                self._add_draft(chunk, splits_drafts)

    def _add_tokens(self, token_ids: Sequence[int], start: int, blocks: Sequence[int]) -> None:
        span = range(start, start + len(token_ids))
        size = self._block_size
        self.token_ids += token_ids
        self.positions += span
        self.slots += [blocks[position // size] * size + position % size for position in span]

    def _add_prefill(self, chunk: Chunk[GenerationSequence]) -> None:
        sequence = chunk.sequence
        first_row = len(self.slots)
        self._add_tokens(sequence.tokens[chunk.start : chunk.end], chunk.start, sequence.blocks)
        if scored := scored_positions(chunk):
            self.scored_rows += range(first_row, first_row + len(scored))
            self.scored_targets += sequence.tokens[scored.start + 1 : scored.stop + 1]
            self.likeliest = max(self.likeliest, sequence.params.prompt_logprobs or 0)
        for image in sequence.images:
            if image.start < chunk.end and chunk.start < image.end:
                shift = first_row - chunk.start
                rows = [position + shift if chunk.start <= position < chunk.end else -1 for position in image.places]
                self.images.append(StepImage(pixels=image.pixels, key=image.key, rows=ints(rows), inputs=image.inputs))
                for row in rows:
                    if row >= 0:
                        self.token_ids[row] = -1 - row

    def _add_draft(self, chunk: Chunk[GenerationSequence], split: bool) -> None:
        """Add the drafted tokens. Each is sampled after, just as it would be in a step of its own."""
        count = len(chunk.draft)
        first_row = len(self.slots)
        self._add_tokens(chunk.draft, chunk.end, chunk.sequence.blocks)
        self.sampled_sequences += [chunk.sequence] * count
        self.sampled_rows += range(first_row, first_row + count)
        if split:
            self.query_lens += [1] * count
            self.context_lens += range(chunk.end + 1, chunk.end + 1 + count)
            self.block_tables += self.block_tables[-self.width :] * count
        else:
            self.query_lens[-1] += count
            self.context_lens[-1] += count
