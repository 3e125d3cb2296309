"""Wherever the model runs: in this process, in local ones or on Ray. The engine cannot tell which."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from hotshoe.engine.memory.plan import MemoryPlan
from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.engine.scheduling.window_blocks import NO_WINDOWS, WindowGroups
from hotshoe.plugin import GenerationStep, SchedulingLimits, Step, StepHandle

if TYPE_CHECKING:
    from hotshoe.checkpoint.lora import LoraTargets
    from hotshoe.layers import ImageProcessor


@dataclass(frozen=True, kw_only=True)
class DraftStep(GenerationStep):
    """A step for the draft model."""


@dataclass(frozen=True, kw_only=True)
class DraftReport:
    """All that the engine knows of the draft model."""

    vocab_size: int
    max_positions: int
    limits: SchedulingLimits
    shares_cache: bool
    """Whether it reads the target's keys and values, and so has no text to catch up on."""
    relative_size: float
    """Its weights' bytes over the target's."""


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    """All that the engine knows of the model. It is plain data, and the same on every rank."""

    vocab_size: int
    max_positions: int
    output_size: int
    """The width of the model's logits or embeddings."""
    host_blocks: int
    limits: SchedulingLimits
    number_types: str
    """Ranks that differed in these would misread each other's collectives."""
    images: ImageProcessor | None = None
    host_state_slots: int = 0
    windows: WindowGroups = NO_WINDOWS
    draft: DraftReport | None = None
    fallback_notice: str | None = None
    """The line for the log if portable parts stand in for the plugin's, which lack a feature."""


class Executor(Protocol):
    """Runs a model for the engine. Start-up calls `report`, `plan`, `load` and `start`, in that order."""

    def report(self) -> WorkerReport: ...

    def plan(self, requested_max_model_len: int) -> MemoryPlan:
        """Plan for sequences of up to that many tokens, allocating nothing."""
        ...

    def load(self, plan: MemoryPlan) -> MemoryPlan:
        """Load the weights. Return the plan again, corrected if the largest step takes more than was estimated."""
        ...

    def start(self, plan: MemoryPlan) -> None:
        """Allocate the cache and warm up."""
        ...

    def lora_targets(self) -> LoraTargets:
        """Say what an adapter may hold. Ask after `start`, and only with `enable_lora`."""
        ...

    def submit(self, step: Step, swaps: Sequence[Swap]) -> StepHandle[Any]:
        """Results are read in order. Reading one abandons those before it."""
        ...

    def recover(self) -> None:
        """Get ready for more steps after one has thrown, or raise `EngineDeadError`. The cache may be emptied."""
        ...

    def failure(self) -> str | None:
        """Say why no step can run any more, if that is known. Any thread may ask, and it never waits."""
        ...

    def close(self) -> None:
        """End the processes that it started. Any thread may call it, even while another waits for a step."""
        ...
