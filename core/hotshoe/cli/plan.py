"""`hotshoe plan`: says whether a model fits, without loading it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotshoe._discovery import Plugins
from hotshoe._types.errors import ConfigurationError, InsufficientMemoryError
from hotshoe.cli import options
from hotshoe.cli.flags import parse_size, with_flags
from hotshoe.engine.memory.plan import DoesNotFitError, MemoryPlan
from hotshoe.plugin import DeviceMemory

if TYPE_CHECKING:
    from hotshoe.engine.memory.estimate import MemoryEstimator

_SIZES = ("weights", "activations", "graphs", "draft", "cache", "states", "swap", "total", "budget")
_ESTIMATE = "This is an estimate: no safetensors headers could be read, so the weights are sized from config.json."
_DeviceMemory = Annotated[
    int | None,
    typer.Option(
        parser=parse_size,
        metavar="SIZE",
        help="Plan for devices with this much free memory, such as 16GiB. They need not be here.",
    ),
]


@with_flags(engine={**options.ENGINE_FLAGS, **options.GENERATION_FLAGS})
def plan(
    model: options.Model,
    device_memory: _DeviceMemory = None,
    as_json: options.AsJson = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Say whether a model fits, with what context and how many requests at once. It downloads no weights."""
    if device_memory is not None and device_memory < 1:
        raise ConfigurationError(f"--device-memory must be more than 0, not {device_memory}")
    args = options.engine_args(model, engine)
    plugins = Plugins()
    ranks = args.tensor_parallel_size
    replicas = args.data_parallel_size
    # Ray spreads replicas over hosts, each of which is taken to be like this one.
    host_ranks = ranks if args.distributed_executor_backend == "ray" else ranks * replicas
    device = platform = None
    if device_memory is None or args.device:
        device, platform = plugins.open(args.device, args.additional_config or {}, ranks=ranks, host_ranks=host_ranks)
    elif args.additional_config:
        raise ConfigurationError("--additional-config holds a platform's own options, so it needs --device")
    # Only now, because these import torch, and the platform may have had to set its environment first.
    from hotshoe.engine.memory.estimate import AnyAccelerator, MemoryEstimator
    from hotshoe.engine.startup.model_files import ModelFiles

    platform = platform or AnyAccelerator()
    checkpoint = ModelFiles(args, plugins)
    checkpoint.check_draft_vocabulary()
    estimator = MemoryEstimator(checkpoint, device or "any", platform)
    estimator.require_even_split(ranks)
    memory = DeviceMemory(total=device_memory, available=device_memory) if device_memory else platform.memory()
    found, problem = _try(estimator, ranks, memory)
    requested_max_model_len = estimator.requested_max_model_len(ranks)

    falls_short = problem or not found or found.max_model_len < requested_max_model_len
    # More ranks bring no more memory if they all live on the host's.
    ranks_add_memory = device_memory or not platform._shares_host_memory
    enough_ranks = _enough_ranks(estimator, ranks, memory) if falls_short and ranks_add_memory else None
    report = {
        "model": model,
        "device": device,
        "device_memory": memory.total,
        "tensor_parallel_size": ranks,
        "data_parallel_size": replicas,
        "estimate": estimator.is_estimate or estimator.draft_is_estimate,
        "fits": problem is None,
        "problem": problem,
        "wanted_context": requested_max_model_len,
        **_capacity(None if problem else found),
        "bytes": found and {name: getattr(found, name) for name in _SIZES},
        "tensor_parallel_size_for_wanted_context": enough_ranks,
    }
    print(json.dumps(report, indent=2) if as_json else "\n".join(_describe(report, found)))
    if problem:
        raise typer.Exit(1)


def _try(estimator: MemoryEstimator, ranks: int, memory: DeviceMemory) -> tuple[MemoryPlan | None, str | None]:
    try:
        return estimator.plan(ranks, memory), None
    except DoesNotFitError as error:
        return error.least, str(error)
    except InsufficientMemoryError as error:
        return None, str(error)


def _enough_ranks(estimator: MemoryEstimator, ranks: int, memory: DeviceMemory) -> int | None:
    for more in estimator.even_splits(ranks + 1):
        found, problem = _try(estimator, more, memory)
        if found and not problem and found.max_model_len == estimator.requested_max_model_len(more):
            return more
    return None


def _capacity(found: MemoryPlan | None) -> dict[str, int | None]:
    if found is None:
        return dict.fromkeys(("context", "step_tokens", "cache_tokens", "requests", "requests_at_full_context"))
    size = found.size
    sequences = min(size.sequences, found.state_slots or size.sequences)
    return {
        "context": size.context,
        "step_tokens": found.step_tokens,
        "cache_tokens": found.blocks * found.block_size,
        "requests": min(sequences, found.blocks or sequences),
        "requests_at_full_context": min(_full_contexts(found), sequences),
    }


def _full_contexts(found: MemoryPlan) -> int:
    """Return how many sequences of the full context the KV cache holds, or one step if there is no cache."""
    if found.blocks:
        return found.blocks // found.context_blocks
    return found.size.tokens // found.size.context


def _describe(report: dict[str, Any], found: MemoryPlan | None) -> Iterator[str]:
    ranks = report["tensor_parallel_size"]
    wanted = report["wanted_context"]
    if report["problem"] or found is None:
        yield report["problem"]
    else:
        where = f" on each of {ranks} ranks" if ranks > 1 else ""
        yield f"{report['model']} fits{where} with a context of {report['context']} tokens:"
        yield found.table
        yield f"The budget is {found.budget_sum}."
        yield (
            f"Requests at once: {report['requests_at_full_context']} at the full context, "
            f"up to {report['requests']} shorter ones."
        )
        if (replicas := report["data_parallel_size"]) > 1:
            yield f"That is for each of {replicas} replicas, which together run up to {replicas * report['requests']}."
        if found.shrunk:
            yield f"To fit, the engine would shrink {' and '.join(found.shrunk)}."
    if enough := report["tensor_parallel_size_for_wanted_context"]:
        yield f"With --tensor-parallel-size {enough} it fits with a context of {wanted} tokens."
    if report["device"] is None:
        yield "This assumes 16 bits, fused attention and no graphs. Add --device for a platform's own figures."
    if report["estimate"]:
        yield _ESTIMATE
