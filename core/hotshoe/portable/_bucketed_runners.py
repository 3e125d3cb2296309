"""Runners for devices on which each new shape costs a compilation: steps are padded, and every shape is warmed up."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
from hotshoe.plugin import (
    Batch,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    ModelRunner,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    SchedulingLimits,
    StepHandle,
    StepSize,
)
from hotshoe.portable._bucketed_attention import BucketedCache
from hotshoe.portable._sampler import PendingSamples
from hotshoe.portable._shapes import (
    StepBuckets,
    blank_generation_step,
    blank_pooling_step,
    is_decode,
    pad_decodes,
    pad_inputs,
    pad_prompts,
)

Forward = Callable[[Batch], Tensor]


class PaddedStep(NamedTuple):
    """A generation step as it came, the same padded to its bucket, and the number of samples that it is padded to."""

    own: GenerationStep
    padded: GenerationStep
    samples: int


class BucketedGenerationRunner(ModelRunner[GenerationStep, GenerationResult]):
    """Pads each step to `buckets`, and runs every shape at start-up. Override `compile`.

    Decodes take turns with prompts, several of which are packed end to end. Steps overlap. It needs a cache with a
    spare block, and an attention backend whose shapes follow the same buckets, as `BucketedAttention`'s do.
    """

    def __init__(self, setup: GenerationSetup, buckets: StepBuckets) -> None:
        self.setup = setup
        self._buckets = buckets
        self._model = setup.model
        self._size: StepSize | None = None
        self._last_sampled: Tensor | None = None

    def compile(self, model: Forward) -> Forward:
        """Return the model compiled or captured. It is called once, before warm-up, even with `enforce_eager`."""
        return model

    def limits(self) -> SchedulingLimits:
        buckets = self._buckets
        block_size = self.setup.cache.spec.block_size
        return SchedulingLimits(
            mixed_steps=False,
            prompts_per_step=buckets.prompts_per_step,
            prompt_buckets=buckets.tokens.sizes,
            packs_prompts=True,
            prompt_blocks=ceil_div(buckets.prompt_keys, block_size),
            decode_blocks=ceil_div(buckets.decode_keys, block_size),
            overlaps_steps=True,
            penalties_on_device=True,
        )

    def warm_up(self, size: StepSize) -> None:
        self._size = size
        self._last_sampled = self.setup.transfer.upload(np.zeros(size.sequences, np.int32))
        self._model = self.compile(self.setup.model)
        self._run_every_shape(size)

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        return self._submit(self._pad(step))

    def _run_every_shape(self, size: StepSize) -> None:
        sampled = set()
        for blank in self.setup.progress("Warming up", [*self._blank_prompts(size), *self._blank_decodes(size)]):
            shape = (len(blank.padded.token_ids), blank.samples)
            if shape in sampled:
                self._submit(blank).result()
            else:
                sampled.add(shape)
                self._warm_up_sampler(blank)
        if isinstance(self.setup.cache, BucketedCache):
            self.setup.cache._warm_up()

    def _warm_up_sampler(self, blank: PaddedStep) -> None:
        hidden = self._forward(*self._inputs(blank.padded))
        for step in self.setup.sampler._variants(blank.own, len(blank.padded.token_ids)):
            samples = self.setup.sampler(hidden, step, blank.samples)
            self._remember(samples.token_ids)
            samples.result()

    def _submit(self, step: PaddedStep) -> PendingSamples:
        samples = self.setup.sampler(self._forward(*self._inputs(step.padded)), step.own, step.samples)
        self._remember(samples.token_ids)
        return samples

    def _inputs(self, step: GenerationStep) -> tuple[Batch, Tensor]:
        """Return the batch without its cache, and for each row the last step's sample that it takes, or -1."""
        upload = self.setup.transfer.upload
        carried = np.full_like(step.token_ids, -1)
        if step.carried:
            carried[step.carried.rows] = step.carried.samples
        batch = Batch(upload(step.token_ids), upload(step.positions), self.setup.attention.prepare(step))
        return batch, upload(carried)

    def _forward(self, batch: Batch, carried: Tensor) -> Tensor:
        token_ids = batch.token_ids
        if self._last_sampled is not None:
            token_ids = torch.where(carried < 0, token_ids, self._last_sampled.index_select(0, carried.clamp(min=0)))
        return self._model(batch._replace(token_ids=token_ids, cache=self.setup.cache.layers))

    def _remember(self, token_ids: Tensor) -> None:
        if self._last_sampled is not None:
            self._last_sampled[: token_ids.shape[0]] = token_ids

    def _pad(self, step: GenerationStep) -> PaddedStep:
        if is_decode(step):
            sequences = self._fit_sequences(len(step.query_lens))
            return PaddedStep(step, pad_decodes(step, sequences, self.setup.cache), sequences)
        return self._pad_prompts(step, self._buckets.tokens.fit(len(step.token_ids)))

    def _pad_prompts(self, step: GenerationStep, tokens: int) -> PaddedStep:
        if self._size and len(step.token_ids) <= self._size.tokens:
            tokens = min(tokens, self._size.tokens)
        samples = self._fit_sequences(self._buckets.prompts_per_step)
        return PaddedStep(step, pad_prompts(step, tokens, self.setup.cache), samples)

    def _fit_sequences(self, count: int) -> int:
        bucket = self._buckets.sequences.fit(count)
        return min(bucket, self._size.sequences) if self._size else bucket

    def _blank_prompts(self, size: StepSize) -> Iterator[PaddedStep]:
        """Yield a step for each number of tokens and of blocks, largest first."""
        buckets = self._buckets
        block_size = self.setup.cache.spec.block_size
        if min(size.tokens, size.context) < 2:
            return
        lengths = buckets.tokens.up_to(min(size.tokens, min(buckets.prompts_per_step, size.sequences) * size.context))
        most = buckets._most_prompt_blocks(size, block_size)
        for tokens, smaller in zip(lengths, [*lengths[1:], 1], strict=True):
            for blocks in buckets._block_counts(ceil_div(smaller + 1, block_size), most, block_size):
                yield self._pad_prompts(_blank([2], [blocks * block_size], block_size), tokens)

    def _blank_decodes(self, size: StepSize) -> Iterator[PaddedStep]:
        """Yield a step for each number of sequences and of blocks, largest first."""
        block_size = self.setup.cache.spec.block_size
        for sequences in map(self._fit_sequences, self._buckets.sequences.up_to(size.sequences)):
            most = self._buckets._most_decode_blocks(size, sequences, block_size)
            for blocks in self._buckets._block_counts(sequences, most, block_size):
                contexts = [(blocks - sequences + 1) * block_size] + [1] * (sequences - 1)
                yield self._pad(_blank([1] * sequences, contexts, block_size))


def _blank(query_lens: list[int], context_lens: list[int], block_size: int) -> GenerationStep:
    """One long context stands for several, so it gets positions that any model has."""
    step = blank_generation_step(query_lens, context_lens, block_size)
    return replace(step, positions=np.zeros_like(step.positions))


class BucketedPoolingRunner(ModelRunner[PoolingStep, PoolingResult]):
    """Packs inputs end to end, pads them to `buckets.tokens`, and runs every size at start-up. Override `compile`."""

    def __init__(self, setup: PoolingSetup, buckets: StepBuckets) -> None:
        self.setup = setup
        self._buckets = buckets
        self._model = setup.model
        self._size: StepSize | None = None

    def compile(self, model: Forward) -> Forward:
        """As `BucketedGenerationRunner.compile`."""
        return model

    def limits(self) -> SchedulingLimits:
        return SchedulingLimits(overlaps_steps=True)

    def warm_up(self, size: StepSize) -> None:
        self._size = size
        self._model = self.compile(self.setup.model)
        self._run_every_shape(size)

    def submit(self, step: PoolingStep) -> StepHandle[PoolingResult]:
        return self._submit(step, self._buckets.tokens.fit(len(step.token_ids)))

    def _run_every_shape(self, size: StepSize) -> None:
        lengths = self._buckets.tokens.up_to(min(size.tokens, size.sequences * size.context))
        for tokens in self.setup.progress("Warming up", lengths):
            self._submit(blank_pooling_step([1]), tokens).result()

    def _submit(self, step: PoolingStep, tokens: int) -> StepHandle[PoolingResult]:
        sequences = len(step.query_lens)
        if self._size:
            tokens = min(tokens, self._size.tokens)
            sequences = min(tokens, self._size.sequences)
        padded = pad_inputs(step, tokens)
        upload = self.setup.transfer.upload
        metadata = self.setup.attention.prepare(padded)
        batch = Batch(upload(padded.token_ids), upload(padded.positions), metadata, None, upload(padded.token_types))
        pooler = self.setup.pooler
        return pooler.finish(self._pool(batch, pooler.inputs(step, tokens, sequences)), step)

    def _pool(self, batch: Batch, inputs: tuple[tuple[Tensor, ...], ...]) -> Tensor:
        return self.setup.pooler.compute(self._model(batch), inputs)
