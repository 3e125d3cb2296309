"""Shares a device's memory among the models on it, before any of them is loaded. Alone, the first would take it all."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import HotshoeError, InsufficientMemoryError, one_line
from hotshoe._util.arithmetic import ceil_div
from hotshoe._util.units import format_bytes
from hotshoe.engine.memory.plan import DEFAULT_UTILIZATION, LEAST_MAX_MODEL_LEN, MemoryPlan
from hotshoe.plugin import DeviceMemory, Platform

if TYPE_CHECKING:
    from hotshoe.engine.memory.estimate import MemoryEstimator

_logger = logging.getLogger("hotshoe")
_UNBOUNDED = DeviceMemory(total=1 << 60, available=1 << 60)

Outcome = EngineArgs | HotshoeError


def share_memory(models: Sequence[EngineArgs]) -> list[Outcome]:
    """Return each model's options with its share filled in, or why it cannot be loaded."""
    outcomes: dict[int, Outcome] = dict(enumerate(models))
    if len(models) > 1:
        plugins = Plugins()
        for platform_class, _, group in _neighbours(models, plugins):
            in_workers = any(_runs_in_workers(args) for args in group.values())
            if in_workers or platform_class.needs_own_process:
                outcomes |= _by_proportion(group, plugins)
            else:
                outcomes |= _by_plan(group, plugins)
    return list(outcomes.values())


def _runs_in_workers(args: EngineArgs) -> bool:
    return args.tensor_parallel_size * args.data_parallel_size > 1 or args.distributed_executor_backend == "mp"


class _Group(NamedTuple):
    """Models that share devices of one platform, by their place in the list."""

    platform_class: type[Platform]
    device_indices: set[int]
    members: dict[int, EngineArgs]


def _has_fixed_cache(args: EngineArgs) -> bool:
    return bool(args.num_gpu_blocks_override or args.kv_cache_memory_bytes)


def _neighbours(models: Sequence[EngineArgs], plugins: Plugins) -> list[_Group]:
    """Group the models that have a device in common. Ray gives each of its workers a device to itself."""
    groups: list[_Group] = []
    for place, args in enumerate(models):
        if args.distributed_executor_backend == "ray":
            continue
        try:
            choice = plugins.choose(args.device)
            platform_class = pkgutil.resolve_name(choice.spec.platform)
        except (Exception, SystemExit):  # loading it will say why
            continue
        first = choice.index or 0
        indices = set(range(first, first + args.tensor_parallel_size * args.data_parallel_size))
        members = {place: args}
        overlapping = [
            group for group in groups if group.platform_class is platform_class and group.device_indices & indices
        ]
        for other in overlapping:
            groups.remove(other)
            indices = indices | other.device_indices
            members = other.members | members
        groups.append(_Group(platform_class, indices, members))
    return [group for group in groups if len(group.members) > 1]


def _estimator(args: EngineArgs, device: str, platform: Platform, plugins: Plugins) -> MemoryEstimator:
    from hotshoe.engine.memory.estimate import MemoryEstimator
    from hotshoe.engine.startup.model_files import ModelFiles

    return MemoryEstimator(ModelFiles(args, plugins), device, platform)


def _as_hotshoe_error(error: Exception) -> HotshoeError:
    return error if isinstance(error, HotshoeError) else HotshoeError(one_line(error))


def _by_plan(group: Mapping[int, EngineArgs], plugins: Plugins) -> dict[int, Outcome]:
    """Share out a device that this process can measure, by dividing its memory among the KV caches."""
    outcomes: dict[int, Outcome] = {}
    plans: dict[int, MemoryPlan] = {}
    budget = 0
    for place, args in group.items():
        try:
            device, platform = plugins.open(args.device, args.additional_config or {})
            memory = platform.memory()
            plans[place] = _estimator(args, device, platform, plugins).plan(1, memory)
            budget = max(budget, plans[place].budget, int(DEFAULT_UTILIZATION * memory.available))
        except Exception as error:
            outcomes[place] = _as_hotshoe_error(error)
    while plans:
        try:
            blocks = divide(budget, [(group[place], plan) for place, plan in plans.items()])
        except InsufficientMemoryError as error:  # the last in the list gives way
            outcomes[plans.popitem()[0]] = error
            continue
        for (place, plan), count in zip(plans.items(), blocks, strict=True):
            if count < plan.blocks:
                outcomes[place] = replace(group[place], num_gpu_blocks_override=count)
                share = format_bytes(count * plan.block_bytes)
                _logger.info("%s shares its device, and gets %s for its cache", group[place].model, share)
        break
    return outcomes


def divide(budget: int, models: Sequence[tuple[EngineArgs, MemoryPlan]]) -> list[int]:
    """Return how many KV cache blocks each model gets, given what it would take alone.

    First each cache gets the least that will do, then each grows to hold `max_model_len` tokens, then to its size
    alone. At each stage what is left is split evenly among those that want more.
    """

    def blocks_for(plan: MemoryPlan, tokens: int) -> int:
        return min(plan.blocks, ceil_div(tokens, plan.block_size))

    def least(args: EngineArgs, plan: MemoryPlan) -> int:
        if _has_fixed_cache(args):
            return plan.blocks
        return blocks_for(plan, args.max_model_len or min(plan.max_model_len, LEAST_MAX_MODEL_LEN))

    plans = [plan for _, plan in models]
    blocks = [least(args, plan) for args, plan in models]
    needs = [replace(plan, blocks=count).total for plan, count in zip(plans, blocks, strict=True)]
    left = budget - sum(needs)
    if left < 0:
        sums = " + ".join(
            f"{format_bytes(need)} for {args.model}" for need, (args, _) in zip(needs, models, strict=True)
        )
        raise InsufficientMemoryError(
            f"it does not fit beside the models before it: they need at least {sums}, and the budget is "
            f"{format_bytes(budget)}. Give it another device, or lower max_model_len or the size of a cache"
        )
    one_sequence = [blocks_for(plan, plan.max_model_len) for plan in plans]
    alone = [plan.blocks for plan in plans]
    for goals in (one_sequence, alone):
        shortfalls = sorted(
            ((goal - blocks[i]) * plans[i].block_bytes, i) for i, goal in enumerate(goals) if goal > blocks[i]
        )
        for served, (missing_bytes, index) in enumerate(shortfalls):
            even_share = left // (len(shortfalls) - served)
            added = min(missing_bytes, even_share) // plans[index].block_bytes
            blocks[index] += added
            left -= added * plans[index].block_bytes
    return blocks


def _by_proportion(group: Mapping[int, EngineArgs], plugins: Plugins) -> dict[int, Outcome]:
    """Share out a device in proportion to the models' estimated needs.

    This is for devices that this process must not open, and so cannot measure.
    """
    from hotshoe.engine.memory.estimate import AnyAccelerator

    outcomes: dict[int, Outcome] = {}
    plans: dict[int, MemoryPlan] = {}
    for place, args in group.items():
        try:
            estimator = _estimator(replace(args, block_size=None), "any", AnyAccelerator(), plugins)
            plan = estimator.plan(args.tensor_parallel_size, _UNBOUNDED)
        except Exception as error:
            outcomes[place] = _as_hotshoe_error(error)
            continue
        if not _has_fixed_cache(args):
            plan = replace(plan, blocks=min(plan.blocks, plan.max_model_len // plan.block_size))
        plans[place] = plan
    growing = [place for place, plan in plans.items() if plan.block_bytes and not _has_fixed_cache(group[place])]
    # A model that states no share counts as asking for more than the whole device.
    asked = [group[place].gpu_memory_utilization or 2 for place in growing]
    if len(plans) > 1 and sum(asked) > 1:
        needed = sum(plan.total for plan in plans.values())
        for place, own in zip(growing, asked, strict=True):
            share = min(own, round(DEFAULT_UTILIZATION * plans[place].total / needed, 4) or 0.0001)
            outcomes[place] = replace(group[place], gpu_memory_utilization=share)
            _logger.info("%s shares its device, and gets %.1f%% of the memory", group[place].model, 100 * share)
    return outcomes
