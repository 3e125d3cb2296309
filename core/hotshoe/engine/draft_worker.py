"""A model and its draft model on one device. docs/speculation.md describes how they work together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from hotshoe._types.errors import ConfigurationError
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.engine.executor import DraftReport, DraftStep, WorkerReport
from hotshoe.engine.memory.plan import Footprint, MemoryPlan
from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.engine.scheduling.window_blocks import NO_WINDOWS, WindowGroups
from hotshoe.engine.worker import Worker
from hotshoe.layers import Attention
from hotshoe.plugin import CacheEngine, CacheSpec, Platform, Precision, Step, StepHandle, StepSize


class DraftWorker(Worker):
    """The draft model. It takes the target's block numbers, so it needs no scheduler of its own.

    A quantised copy of the target uses the target's very cache. It writes only past what the target has computed, and
    the target overwrites that before reading it.
    """

    def __init__(self, *arguments: Any, target: Worker, is_copy: bool) -> None:
        self._shared_cache = target._cache if is_copy else None
        self._target_precision = target.precision
        super().__init__(*arguments)
        if self._states.slot_bytes:
            raise ConfigurationError("it has recurrent layers, which only the target may have")

    @property
    def block_bytes(self) -> int:
        """What a block takes beyond the target's."""
        return self._cache.block_bytes if self._cache and not self._shared_cache else 0

    def bytes_beside_cache(self, size: StepSize) -> int:
        size = self._within_positions(size)
        footprint = self.footprint()
        spare = footprint.spare_blocks * self.block_bytes
        return footprint.weights + footprint.activations(size) + footprint.graphs(size) + spare

    def report_beside(self, target: Worker) -> DraftReport:
        return DraftReport(
            vocab_size=self.model.vocab_size,
            max_positions=self.model.max_positions,
            limits=self.report().limits,
            shares_cache=self._shared_cache is not None,
            relative_size=self._weight_bytes / target._weight_bytes,
        )

    def start(self, plan: MemoryPlan) -> None:
        super().start(replace(plan, size=self._within_positions(plan.size), state_slots=0))

    def _within_positions(self, size: StepSize) -> StepSize:
        return replace(size, context=min(size.context, self.model.max_positions))

    def _choose_precision(self, config: ModelConfig) -> Precision:
        # Attention may lay the cache out by its precision, so two that share a cache must share that too.
        return self._target_precision if self._shared_cache else super()._choose_precision(config)

    def _form_cache_groups(self, layers: Sequence[Attention]) -> WindowGroups:
        return super()._form_cache_groups(layers) if self._shared_cache else NO_WINDOWS

    def _new_cache(self, platform: Platform, spec: CacheSpec) -> CacheEngine:
        if self._shared_cache is None:
            return super()._new_cache(platform, spec)
        assert spec == self._shared_cache.spec
        return self._shared_cache

    def _allocate_cache(self, blocks: int, host_blocks: int) -> None:
        if self._shared_cache is None:
            super()._allocate_cache(blocks, 0)


class WorkerWithDraft(Worker):
    """The target model, which also plans and loads its draft model, and hands it each `DraftStep`."""

    def __init__(self, *arguments: Any, new_draft: Callable[[Worker], DraftWorker]) -> None:
        super().__init__(*arguments)
        self.draft = new_draft(self)

    def report(self) -> WorkerReport:
        report = super().report()
        notice = report.fallback_notice or self.draft.parts.fallback_notice
        return replace(report, draft=self.draft.report_beside(self), fallback_notice=notice)

    def footprint(self) -> Footprint:
        footprint = super().footprint()
        block_bytes = footprint.block_bytes + self.draft.block_bytes * (1 + self.windows.groups)
        return replace(footprint, block_bytes=block_bytes, draft=self.draft.bytes_beside_cache)

    @torch.no_grad()
    def load(self, plan: MemoryPlan) -> MemoryPlan:
        plan = super().load(plan)
        self.draft._load_weights("Loading the draft model")
        return plan

    def start(self, plan: MemoryPlan) -> None:
        super().start(plan)
        self.draft.start(replace(plan, blocks=plan.blocks * (1 + self.windows.groups)))

    def submit(self, step: Step, swaps: Sequence[Swap]) -> StepHandle[Any]:
        if isinstance(step, DraftStep) and not self._failure:
            return self.draft.submit(step, ())
        return super().submit(step, swaps)

    def close(self) -> None:
        super().close()
        self.draft.close()
