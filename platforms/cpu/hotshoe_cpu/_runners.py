"""The portable runners, with the forward pass replayed and torch's own threads kept out of the way."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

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
from hotshoe.portable import PortableGenerationRunner, PortablePoolingRunner
from hotshoe_cpu._attention import CpuCache, step_layout
from hotshoe_cpu._core_lock import holds_core_lock, replace_core_lock, with_core_lock
from hotshoe_cpu._headroom import Headroom
from hotshoe_cpu._kernels import Kernels
from hotshoe_cpu._numa import Nodes
from hotshoe_cpu._pages import return_freed_memory

if TYPE_CHECKING:
    from hotshoe_cpu._replay import Replay

_logger = logging.getLogger("hotshoe.cpu")

ResultT = TypeVar("ResultT")


class Cores:
    """How an engine uses the processor: through `kernels` and their pool, or, without them, through torch's."""

    def __init__(self, kernels: Kernels | None, threads: int, nodes: Nodes) -> None:
        self._kernels = kernels
        self._nodes = nodes
        # Two pools that spin on the same cores ruin both, so beside the kernels torch gets no workers.
        self._torch_threads = 1 if kernels else threads

    def run(self, work: Callable[[], ResultT]) -> ResultT:
        return with_core_lock(self._torch_threads, work, self)

    def abandon(self) -> None:
        """Let other engines go on without the lock and the threads that this one's step may never give back."""
        if holds_core_lock(self):
            if self._kernels:
                self._kernels.replace_threads()
            replace_core_lock()

    def record(self, setup: RunnerSetup, size: StepSize, cache: Sequence[Tensor] | None) -> Replay | None:
        """Return a replay of the model, unless it must run eagerly or is faster so."""
        self._nodes.bind_threads()  # which loading has started
        if self._kernels is None or setup.enforce_eager:
            return None
        try:
            from hotshoe_cpu._recording import NotReplayableError
            from hotshoe_cpu._replay import Replay
            from hotshoe_cpu._substitutes import WithSubstitutes
        except ImportError as error:
            reason = f"torch {torch.__version__} has moved what recording a step needs ({error})"
            _logger.warning("this model runs eagerly, which is slower, because %s", reason)
            return None
        random = np.random.default_rng(0)

        def make_batch(tokens: int) -> Batch:
            def below(limit: int) -> Tensor:
                return torch.from_numpy(random.integers(limit, size=tokens, dtype=np.int32))

            lengths = np.array([tokens], np.int32)
            layout = step_layout(lengths, lengths, np.zeros((1, 1), np.int32))
            return Batch(below(2), below(size.context), layout, cache, None if cache else below(1))

        model = WithSubstitutes(setup.model, self._kernels)
        try:
            replay = self.run(partial(Replay, model, make_batch, self._kernels, size.tokens))
        except NotReplayableError as error:
            _logger.warning("this model runs eagerly, which is slower, because %s", error)
            return None
        return replay if replay.is_mostly_native else None


class CpuGenerationRunner(PortableGenerationRunner):
    supported_features = PortableGenerationRunner.supported_features

    def __init__(self, setup: GenerationSetup, cores: Cores) -> None:
        super().__init__(setup)
        self._cores = cores
        self._replay: Replay | None = None
        self._headroom = Headroom(layers=(), block_size=1)  # until there is a cache

    def limits(self) -> SchedulingLimits:
        return SchedulingLimits(penalties_on_device=True)

    def warm_up(self, size: StepSize) -> None:
        self._replay = self._cores.record(self.setup, size, self.setup.cache.layers)
        self.model = self._replay or self.setup.model
        return_freed_memory()
        cache = self.setup.cache
        if isinstance(cache, CpuCache):
            self._headroom = Headroom(cache.tensors, cache.spec.block_size)
            weakref.finalize(self, self._headroom.stop)
            self._headroom.resume(0)

    def run(self, work: Callable[[], ResultT]) -> ResultT:
        return self._cores.run(work)

    def abandon(self) -> None:
        self._headroom.stop()
        self._cores.abandon()

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        return self._cores.run(partial(self._submit, step))

    def _submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        rows = step.sampling.rows
        self._headroom.pause()
        try:
            if self._replay is None or step.prompt_scoring or len(rows) == len(step.token_ids):
                return super().submit(step)
            return self.sample(self._replay(self.prepare(step), rows), step)
        finally:
            self._headroom.resume(max(step.slots.tolist()) // step.block_size + 1)


class CpuPoolingRunner(PortablePoolingRunner):
    def __init__(self, setup: PoolingSetup, cores: Cores) -> None:
        super().__init__(setup)
        self._cores = cores

    def warm_up(self, size: StepSize) -> None:
        self.model = self._cores.record(self.setup, size, None) or self.setup.model
        return_freed_memory()

    def run(self, work: Callable[[], ResultT]) -> ResultT:
        return self._cores.run(work)

    def abandon(self) -> None:
        self._cores.abandon()

    def submit(self, step: PoolingStep) -> StepHandle[PoolingResult]:
        return self._cores.run(partial(super().submit, step))
