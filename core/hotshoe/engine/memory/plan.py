"""The memory plan: what will fit on a device, worked out before anything is allocated.

It is pure arithmetic on one reading of the device's memory, so what another process takes in the meantime cannot be
charged to this engine.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import InsufficientMemoryError
from hotshoe._util.arithmetic import ceil_div
from hotshoe._util.units import format_bytes
from hotshoe.engine.scheduling.state_slots import LEAST_SLOTS
from hotshoe.engine.scheduling.window_blocks import NO_WINDOWS, WindowGroups
from hotshoe.plugin import Capabilities, DeviceMemory, StepSize

DEFAULT_UTILIZATION = 0.92
LEAST_MAX_MODEL_LEN = 128
"""The shortest that `max_model_len` is shrunk to."""

_LEAST_STEP_TOKENS = 32
# A recurrent state for each sequence to work in and one that it has saved, and a few for drafts and shared prefixes.
_STATES_PER_SEQUENCE = 2
_EXTRA_STATES = 8


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a model will need on a device, in bytes."""

    weights: int
    activations: Callable[[StepSize], int]
    graphs: Callable[[StepSize], int]
    block_bytes: int = 0
    """Zero for a model that needs no cache. With cache groups, the plan's block is one of each group's."""
    windows: WindowGroups = NO_WINDOWS
    block_size: int = 1
    spare_blocks: int = 0
    state_bytes: int = 0
    """One sequence's recurrent state, over all layers."""
    swap: int = 0
    """The swap space, if it comes out of the same memory."""
    draft: Callable[[StepSize], int] = lambda size: 0
    """A draft model's weights, activations and graphs. Its cache is in `block_bytes`."""
    chunks_prompts: bool = False
    """If not, a whole context must fit in one step."""


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """The largest step, the number of KV cache blocks, and the bytes that each part takes."""

    size: StepSize
    step_tokens: int
    """The scheduler's budget. An input that cannot be chunked may exceed it, up to `size.tokens`."""
    blocks: int
    block_size: int
    block_bytes: int
    spare_blocks: int
    weights: int
    activations: int
    graphs: int
    swap: int
    budget: int
    budget_sum: str
    """Where the budget comes from, in words."""
    shrunk: tuple[str, ...] = ()
    state_slots: int = 0
    state_bytes: int = 0
    draft: int = 0
    context_blocks: int = 0
    """How many blocks a sequence of the full context needs."""

    @property
    def max_model_len(self) -> int:
        return self.size.context

    @property
    def cache(self) -> int:
        return (self.blocks + self.spare_blocks) * self.block_bytes

    @property
    def states(self) -> int:
        """The recurrent states, with slot 0."""
        return (1 + self.state_slots) * self.state_bytes

    @property
    def parts(self) -> dict[str, int]:
        """What takes memory, under the names that messages use."""
        parts = {
            "weights": self.weights,
            "activations": self.activations,
            "graphs": self.graphs,
            "draft model": self.draft,
            f"cache for {self.blocks * self.block_size} tokens": self.cache,
            f"{self.state_slots} recurrent states": self.states,
            "swap space": self.swap,
        }
        return {name: size for name, size in parts.items() if size}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def summary(self) -> str:
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in self.parts.items())
        return f"{parts}; budget {self.budget_sum}"

    @property
    def concession(self) -> str | None:
        """What was shrunk to make the model fit, to be told to the user."""
        if not self.shrunk:
            return None
        return f"shrank {' and '.join(self.shrunk)} to fit in memory ({self.summary})"

    @property
    def table(self) -> str:
        rows = {**self.parts, "needed": self.total}
        return "\n".join(f"  {name:<26}{format_bytes(size):>12}" for name, size in rows.items())


class DoesNotFitError(InsufficientMemoryError):
    """The model does not fit on the device.

    `least` is the smallest plan that the options allow, which is still over its budget.
    """

    least: MemoryPlan


def plan_memory(
    footprint: Footprint,
    memory: DeviceMemory,
    capabilities: Capabilities,
    args: EngineArgs,
    requested_max_model_len: int,
) -> MemoryPlan:
    """Plan a device's memory. Only what the user left unset may shrink: first the step, then `max_model_len`."""
    return _Planner(footprint, memory, capabilities, args).plan(requested_max_model_len)


def agree(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """Return the one plan that every rank can follow, given the best that each could do alone."""
    tightest = min(plans, key=lambda plan: (plan.max_model_len, plan.step_tokens, plan.blocks))
    blocks = min(plan.blocks for plan in plans)
    return replace(tightest, blocks=blocks, state_slots=min(plan.state_slots for plan in plans))


class _Planner:
    """Fits one model's step size, `max_model_len` and KV cache into a memory budget."""

    def __init__(self, footprint: Footprint, memory: DeviceMemory, capabilities: Capabilities, args: EngineArgs):
        self._footprint = footprint
        self._memory = memory
        self._args = args
        self._sequences = args.max_num_seqs or capabilities.step_sequences
        self._step_tokens = args.max_num_batched_tokens or max(capabilities.step_tokens, self._sequences)
        self._utilization = args.gpu_memory_utilization or DEFAULT_UTILIZATION
        # The share is of the whole device, so that engines can split one; headroom is left in what is free, too.
        free_share = max(self._utilization, DEFAULT_UTILIZATION)
        self._budget = int(min(memory.total * self._utilization, memory.available * free_share))
        self._fixed_blocks = self._blocks_asked_for()
        self._state_slots = LEAST_SLOTS if footprint.state_bytes and footprint.block_bytes else 0

    def plan(self, requested_max_model_len: int) -> MemoryPlan:
        max_model_len = self._within_fixed_cache(requested_max_model_len)
        tokens = self._step_tokens
        if self._state_slots:
            self._state_slots += self._more_state_slots(tokens, max_model_len)
        if not self._args.max_num_batched_tokens:
            while tokens > _LEAST_STEP_TOKENS and not self._fits(tokens, max_model_len):
                tokens = max(_LEAST_STEP_TOKENS, tokens // 2)
        if not self._fits(tokens, max_model_len):
            least = self._shortest_allowed(max_model_len)
            if not self._fits(tokens, least):
                raise self._does_not_fit(tokens, least)
            max_model_len = self._longest_that_fits(tokens, max_model_len)

        changes = []
        if tokens < self._step_tokens:
            changes.append(f"the step budget from {self._step_tokens} to {tokens} tokens")
        if max_model_len < requested_max_model_len:
            changes.append(f"the context from {requested_max_model_len} to {max_model_len} tokens")
        blocks = self._blocks(tokens, max_model_len)
        return replace(self._least(tokens, max_model_len), blocks=blocks, shrunk=tuple(changes))

    def _shortest_allowed(self, max_model_len: int) -> int:
        return max_model_len if self._args.max_model_len else min(max_model_len, LEAST_MAX_MODEL_LEN)

    def _more_state_slots(self, tokens: int, max_model_len: int) -> int:
        """Give recurrent states up to half of the room that the KV cache could otherwise grow into."""
        room = max(0, self._spare(tokens, self._shortest_allowed(max_model_len)))
        if self._memory.default_cache_limit and not self._args.gpu_memory_utilization:
            room = min(room, self._memory.default_cache_limit)
        wanted = _STATES_PER_SEQUENCE * self._sequences + _EXTRA_STATES
        return min(wanted - self._state_slots, room // 2 // self._footprint.state_bytes)

    def _within_fixed_cache(self, requested_max_model_len: int) -> int:
        """Shrink `max_model_len` to the KV cache, if the user fixed the size of that."""
        if self._fixed_blocks is None:
            return requested_max_model_len
        max_model_len = self._longest_in_fixed_cache(requested_max_model_len)
        if max_model_len < 1 or (self._args.max_model_len and max_model_len < requested_max_model_len):
            raise InsufficientMemoryError(self._cache_too_small(requested_max_model_len))
        return max_model_len

    def _longest_in_fixed_cache(self, most: int) -> int:
        lengths = range(1, most + 1)
        return bisect.bisect_right(lengths, self._fixed_blocks or 0, key=partial(self._blocks_for, self._step_tokens))

    def _blocks_asked_for(self) -> int | None:
        args = self._args
        footprint = self._footprint
        if not footprint.block_bytes:
            return None
        if args.num_gpu_blocks_override or not args.kv_cache_memory_bytes:
            return args.num_gpu_blocks_override
        return max(0, args.kv_cache_memory_bytes // footprint.block_bytes - footprint.spare_blocks)

    def _size(self, tokens: int, max_model_len: int) -> StepSize:
        most_tokens = tokens if self._footprint.chunks_prompts else max(tokens, max_model_len)
        return StepSize(tokens=most_tokens, sequences=min(self._sequences, tokens), context=max_model_len)

    def _blocks_for(self, tokens: int, max_model_len: int) -> int:
        footprint = self._footprint
        if not footprint.block_bytes:
            return 0
        windows = footprint.windows
        in_windows = windows.most_blocks(max_model_len, self._size(tokens, max_model_len).tokens, footprint.block_size)
        return ceil_div(ceil_div(max_model_len, footprint.block_size) + in_windows, 1 + windows.groups)

    def _least(self, tokens: int, max_model_len: int) -> MemoryPlan:
        """Plan with the smallest cache that will do, whether that fits or not."""
        footprint = self._footprint
        size = self._size(tokens, max_model_len)
        return MemoryPlan(
            size=size,
            step_tokens=tokens,
            blocks=self._fixed_blocks or self._blocks_for(tokens, max_model_len),
            context_blocks=self._blocks_for(tokens, max_model_len),
            block_size=footprint.block_size,
            block_bytes=footprint.block_bytes,
            spare_blocks=footprint.spare_blocks,
            state_slots=self._state_slots,
            state_bytes=footprint.state_bytes,
            weights=footprint.weights,
            activations=footprint.activations(size),
            graphs=footprint.graphs(size),
            draft=footprint.draft(size),
            swap=footprint.swap,
            budget=self._budget,
            budget_sum=self._budget_sum(),
        )

    def _spare(self, tokens: int, max_model_len: int) -> int:
        return self._budget - self._least(tokens, max_model_len).total

    def _fits(self, tokens: int, max_model_len: int) -> bool:
        return self._spare(tokens, max_model_len) >= 0

    def _longest_that_fits(self, tokens: int, too_long: int) -> int:
        fits = 0
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            if self._fits(tokens, middle):
                fits = middle
            else:
                too_long = middle
        return fits

    def _blocks(self, tokens: int, max_model_len: int) -> int:
        block_bytes = self._footprint.block_bytes
        least = self._blocks_for(tokens, max_model_len)
        if self._fixed_blocks or not block_bytes:
            return self._fixed_blocks or 0
        blocks = least + self._spare(tokens, max_model_len) // block_bytes
        if self._memory.default_cache_limit and not self._args.gpu_memory_utilization:
            blocks = min(blocks, self._memory.default_cache_limit // block_bytes)
        most_slots = (2**31 - 1) // (1 + self._footprint.windows.groups)  # slots travel as int32
        return max(least, min(blocks, most_slots // self._footprint.block_size - self._footprint.spare_blocks))

    def _budget_sum(self) -> str:
        memory = self._memory
        return (
            f"{format_bytes(self._budget)} at a utilisation of {self._utilization:g}, with "
            f"{format_bytes(memory.available)} free of {format_bytes(memory.total)} {memory.source}"
        )

    def _cache_too_small(self, max_model_len: int) -> str:
        footprint = self._footprint
        blocks = self._fixed_blocks or 0
        option = "num_gpu_blocks_override" if self._args.num_gpu_blocks_override else "kv_cache_memory_bytes"
        needed = self._blocks_for(self._step_tokens, max_model_len)
        shorter = f", or set max_model_len to {self._longest_in_fixed_cache(max_model_len)} or less" if blocks else ""
        return (
            f"{option}={getattr(self._args, option)} gives {blocks} blocks of {footprint.block_size} tokens and "
            f"{format_bytes(footprint.block_bytes)} each, but a context of {max_model_len} tokens needs "
            f"{needed} blocks ({(needed + footprint.spare_blocks) * footprint.block_bytes} bytes). "
            f"Raise {option}{shorter}."
        )

    def _does_not_fit(self, tokens: int, max_model_len: int) -> DoesNotFitError:
        args = self._args
        least = self._least(tokens, max_model_len)
        needed = least.total
        options = []
        if args.max_model_len and (longest := self._longest_that_fits(tokens, max_model_len)):
            options.append(f"set max_model_len to {longest} or less")
        if self._footprint.weights < self._budget:
            settable = ("kv_cache_memory_bytes", "num_gpu_blocks_override", "max_num_batched_tokens", "swap_space")
            options += [f"lower {name}" for name in settable if getattr(args, name)]
        if needed <= self._memory.available:
            share = min(1, needed / self._memory.available + 0.005)
            options.append(f"raise gpu_memory_utilization to {share:.2f}")
        elif needed <= self._memory.total:
            options.append("free the memory that other programs hold")
        if least.draft:
            options.append("leave out the draft model of speculative_config")
        if args.dtype == "float32":
            options.append("use a 16-bit dtype")
        options.append("use a smaller or quantised model, a device with more memory, or a higher tensor_parallel_size")
        where = f" on each of {args.tensor_parallel_size} ranks" if args.tensor_parallel_size > 1 else ""
        error = DoesNotFitError(
            f"{args.model} does not fit{where} with a context of {max_model_len} tokens and steps of {tokens}:\n"
            f"{least.table}\nThe budget is {least.budget_sum}. You can: {'; '.join(options)}."
        )
        error.least = least
        return error
