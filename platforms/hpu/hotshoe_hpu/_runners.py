"""Every step is padded to a bucket, and every bucket is run at start-up, because a new shape costs a compilation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from hotshoe.plugin import (
    Batch,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    RunnerSetup,
    SchedulingLimits,
    StepHandle,
    StepSize,
)
from hotshoe.portable import (
    Buckets,
    PortableGenerationRunner,
    PortablePoolingRunner,
    blank_generation_step,
    blank_pooling_step,
    pad_decodes,
    pad_inputs,
    pad_prompts,
)
from hotshoe_hpu._attention import BLOCK_BUCKETS, DECODE_BLOCKS
from hotshoe_hpu._bridge import hpu, is_lazy, mark_step

WorkT = TypeVar("WorkT")

_TOKEN_BUCKETS = Buckets(32, 1 << 20, most_step=2048)
_SEQUENCE_BUCKETS = Buckets(1, 1 << 16, most_step=64)
_LIMITS = SchedulingLimits(
    mixed_steps=False,
    prompts_per_step=1,
    prompt_buckets=_TOKEN_BUCKETS.sizes,
    decode_blocks=DECODE_BLOCKS,
    cheap_tokens=32,
)
_MOST_GRAPHS = 1 << 16


def _speed_up(setup: RunnerSetup) -> Callable[[Batch], Tensor]:
    """Compile the model, or in lazy mode, where there is no compiler, capture it in HPU graphs."""
    model = setup.model
    assert isinstance(model, nn.Module)
    if is_lazy():
        forward = model if setup.enforce_eager else hpu.wrap_in_hpu_graph(model)

        def run_lazily(batch: Batch) -> Tensor:
            hidden: Tensor = forward(batch)
            mark_step()  # or the sampler's ops, which vary, would be compiled into one graph with the model's
            return hidden

        return run_lazily
    if setup.enforce_eager:
        return model

    # Block by block: they share one graph for each shape, so warm-up does not grow with depth. It is no error if
    # a block takes several: the bridge bars collectives from graphs, and transformers' code may not trace whole.
    for block in (block for blocks in model.modules() if isinstance(blocks, nn.ModuleList) for block in blocks):
        block.compile(backend="hpu_backend", dynamic=False)

    def run_compiled(batch: Batch) -> Tensor:
        hidden: Tensor = _with_many_graphs(partial(model, batch))
        return hidden

    return run_compiled


def _with_many_graphs(work: Callable[[], WorkT]) -> WorkT:
    with torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS):  # type: ignore[attr-defined]
        return work()


class HpuGenerationRunner(PortableGenerationRunner):
    def __init__(self, setup: GenerationSetup, graph_bytes: int) -> None:
        super().__init__(setup)
        self._graph_bytes = graph_bytes

    def limits(self) -> SchedulingLimits:
        return _LIMITS

    def reserved_bytes(self, size: StepSize) -> int:
        return self._graph_bytes

    def warm_up(self, size: StepSize) -> None:
        self.model = _speed_up(self.setup)
        sampled = set()
        for step, padded in self.setup.progress("Warming up", [*self._prompt_shapes(size), *self._decode_shapes(size)]):
            hidden, samples = self.model(self.prepare(padded)), len(padded.query_lens)
            if (len(hidden), samples) not in sampled:
                sampled.add((len(hidden), samples))
                self.setup.sampler.warm_up(hidden, step, samples)

    def run(self, work: Callable[[], WorkT]) -> WorkT:
        if not is_lazy():
            return _with_many_graphs(work)
        result = work()
        mark_step()  # a graph of its own, apart from the step's
        return result

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        if step.query_lens.max() == 1:
            padded = pad_decodes(step, _SEQUENCE_BUCKETS.fit(len(step.query_lens)), self.setup.cache)
        else:
            padded = pad_prompts(step, _TOKEN_BUCKETS.fit(len(step.token_ids)), self.setup.cache)
        return self.sample(self.model(self.prepare(padded)), step, len(padded.query_lens))

    def _prompt_shapes(self, size: StepSize) -> Iterator[tuple[GenerationStep, GenerationStep]]:
        """Yield a blank step, as it would come and as padded, for each length and amount of cached context."""
        block_size, most_cached = self.setup.cache.spec.block_size, size.context - 2
        cached = [
            min(blocks * block_size, most_cached) for blocks in BLOCK_BUCKETS.up_to(-(-most_cached // block_size))
        ]
        for tokens in _TOKEN_BUCKETS.up_to(min(size.tokens, size.context)) if most_cached >= 0 else ():
            for context in (*cached, 0):
                step = blank_generation_step([2], [context + 2], block_size)
                yield step, pad_prompts(step, tokens, self.setup.cache)

    def _decode_shapes(self, size: StepSize) -> Iterator[tuple[GenerationStep, GenerationStep]]:
        """Likewise for each number of sequences and of blocks between them."""
        block_size = self.setup.cache.spec.block_size
        per_sequence = -(-size.context // block_size)
        for sequences in _SEQUENCE_BUCKETS.up_to(size.sequences):
            most = min(sequences * per_sequence, max(DECODE_BLOCKS, per_sequence) + sequences - 1)
            for blocks in (min(bucket, most) for bucket in BLOCK_BUCKETS.up_to(most) if bucket >= sequences):
                shares = (blocks // sequences + (index < blocks % sequences) for index in range(sequences))
                contexts = [min(share * block_size, size.context) for share in shares]
                step = blank_generation_step([1] * sequences, contexts, block_size)
                yield step, step


class HpuPoolingRunner(PortablePoolingRunner):
    def __init__(self, setup: PoolingSetup, graph_bytes: int) -> None:
        super().__init__(setup)
        self._graph_bytes = graph_bytes

    def limits(self) -> SchedulingLimits:
        return _LIMITS

    def reserved_bytes(self, size: StepSize) -> int:
        return self._graph_bytes

    def warm_up(self, size: StepSize) -> None:
        self.model = _speed_up(self.setup)
        for tokens in self.setup.progress("Warming up", _TOKEN_BUCKETS.up_to(size.context)):
            self.submit(blank_pooling_step([min(tokens, size.context)])).result()

    def submit(self, step: PoolingStep) -> StepHandle[PoolingResult]:
        padded = pad_inputs(step, _TOKEN_BUCKETS.fit(len(step.token_ids)))
        return self.setup.pooler(self.model(self.prepare(padded)), step)
