"""How a step meets the device: split, padded, compiled, captured or replayed."""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from hotshoe.plugin._features import _Part
from hotshoe.plugin._steps import Step

if TYPE_CHECKING:
    import torch

    from hotshoe.plugin._attention import AttentionBackend
    from hotshoe.plugin._cache import CacheEngine
    from hotshoe.plugin._transfer import Transfer
    from hotshoe.portable import Pooler, Sampler

StepT = TypeVar("StepT", bound=Step)
ResultT = TypeVar("ResultT")
ResultT_co = TypeVar("ResultT_co", covariant=True)
WorkT = TypeVar("WorkT")

FEW_SAMPLES = 64


class AttentionInputs(NamedTuple):
    """What one attention layer needs of a batch. Layers differ only in tensors, so they can share a compiled graph."""

    metadata: Any
    cache: Any


class Batch(NamedTuple):
    """A step on the device: the one argument of a model's forward pass, which returns [tokens, hidden size].

    Its fields are frozen, because runners copy them by name into their graphs and would drop a new one in silence.
    Other per-step data comes in a `hotshoe.layers.SideBuffer`.
    """

    token_ids: torch.Tensor
    positions: torch.Tensor
    attention: Any
    """What `AttentionBackend.prepare` returned."""
    cache: Sequence[Any] | None = None
    """`CacheEngine.layers` for generation, None for pooling."""
    token_types: torch.Tensor | None = None

    def layer(self, index: int) -> AttentionInputs:
        """Return the inputs of the model's `index`-th attention layer."""
        return AttentionInputs(self.attention, None if self.cache is None else self.cache[index])


@dataclass(frozen=True, kw_only=True)
class StepSize:
    """The most that a step can hold."""

    tokens: int
    sequences: int
    context: int
    """The length of the longest sequence."""

    @property
    def samples(self) -> int:
        """How many rows may have logits at once: one for each sequence, or a few dozen for scoring and drafts."""
        return max(self.sequences, min(self.tokens, FEW_SAMPLES))


@dataclass(frozen=True, kw_only=True)
class SchedulingLimits:
    """A runner's say in what the scheduler puts together."""

    mixed_steps: bool = True
    """Whether prompts and decodes may share a step. If not, they take turns."""
    chunked_prefill: bool = True
    """Whether a prompt may be split over steps. If not, one that exceeds the budget runs alone."""
    prompts_per_step: int | None = None
    prompt_buckets: tuple[int, ...] = ()
    """Ascending lengths that prompts are padded to; a prompt is charged its bucket against the budget."""
    decode_blocks: int | None = None
    """The most cache blocks that a step's decodes may read between them. The oldest runs even if it needs more."""
    overlaps_steps: bool = False
    """Whether to submit the next step before reading this one's result. See `CarriedTokens`."""
    drafts_as_decodes: bool = False
    """Whether each drafted token should come as a sequence of its own, so that it fits a graph made for decodes.

    It shares its blocks with the one before it, and reads what that one writes in the same step.
    """
    cheap_tokens: int = 4
    """About how many tokens' arithmetic takes as long as reading the weights. The more, the bolder the drafts."""
    penalties_on_device: bool = False
    """Whether every step goes to `setup.sampler` exactly once, so that it can count penalised tokens on the device.

    If not, the host lists each sequence's penalties anew for every step, and must have seen its latest token.
    """
    packs_prompts: bool = False
    """Whether a step's prompts are padded together to one of `prompt_buckets`. Each is then charged its length."""
    prompt_blocks: int | None = None
    """The most cache blocks that a step's prompts may read between them. The oldest runs even if it needs more."""

    @property
    def splits_drafts(self) -> bool:
        """Whether drafts come as decodes. In one piece they look like prompts, so any rule for prompts implies it."""
        return self.drafts_as_decodes or not self.mixed_steps or bool(self.prompts_per_step or self.prompt_buckets)

    def prompt_cost(self, tokens: int) -> int:
        """Return how much of the step's budget a prompt of this length takes."""
        index = bisect.bisect_left(self.prompt_buckets, tokens)
        return self.prompt_buckets[index] if index < len(self.prompt_buckets) else tokens


@dataclass(frozen=True, kw_only=True)
class RunnerSetup:
    """What the core gives a runner."""

    model: Callable[[Batch], torch.Tensor]
    """A `torch.nn.Module`. It has no weights until just before `warm_up`."""
    attention: AttentionBackend[Any]
    transfer: Transfer
    activation_bytes_per_token: int
    """The core's estimate for an eager forward pass, which the plan already counts."""
    enforce_eager: bool
    """The user wants nothing compiled, captured or replayed."""
    progress: Callable[[str, Collection[Any]], Iterable[Any]]
    """Wraps a slow loop, such as warm-up, in a progress bar: `for shape in progress("Warming up", shapes)`."""


@dataclass(frozen=True, kw_only=True)
class GenerationSetup(RunnerSetup):
    cache: CacheEngine
    sampler: Sampler


@dataclass(frozen=True, kw_only=True)
class PoolingSetup(RunnerSetup):
    pooler: Pooler


class StepHandle(Protocol[ResultT_co]):
    def result(self) -> ResultT_co:
        """Wait for the device and copy the step's result to the host."""


class ModelRunner(_Part, ABC, Generic[StepT, ResultT]):
    """Runs steps in the order given. Calls come from one thread at a time, with autograd off."""

    def limits(self) -> SchedulingLimits:
        """Say which steps this runner can take."""
        return SchedulingLimits()

    def reserved_bytes(self, size: StepSize) -> int:
        """Say how much memory graphs and fixed buffers will take. Asked before anything is allocated."""
        return 0

    def warm_up(self, size: StepSize) -> None:
        """Compile, capture or record. The weights are loaded, and the cache is allocated and free to scribble on."""
        return

    def run(self, work: Callable[[], WorkT]) -> WorkT:
        """Run device work that the core starts by itself, such as an image encoder, in order with the steps.

        When the portable runner stands in for this one, every step comes through here, and `warm_up` is not called.
        """
        return work()

    def abandon(self) -> None:
        """Give up what other engines would wait for, such as a lock. The engine has ended, perhaps in mid-step.

        Unlike the other methods, any thread may call it, at any time and more than once.
        """
        return

    @abstractmethod
    def submit(self, step: StepT) -> StepHandle[ResultT]:
        """Start a step. It should not wait for the device.

        Side buffers are read by row, so run the step whole and in order, with any padding at the end.
        """
