"""`hotshoe plan`."""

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

_SIZES = ("weights", "activations", "graphs", "cache", "swap", "total", "budget")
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
    args, plugins = options.engine_args(model, engine), Plugins()
    ranks, device, platform = args.tensor_parallel_size, None, None
    if device_memory is None or args.device:
        device, platform = plugins.open(args.device, args.additional_config or {}, ranks=ranks, host_ranks=ranks)
    elif args.additional_config:
        raise ConfigurationError("--additional-config holds a platform's own options, so it needs --device")
    # Only now, because these import torch, and the platform may have had to set its environment first.
    from hotshoe.engine.memory.estimate import AnyAccelerator, MemoryEstimator
    from hotshoe.engine.startup.model_files import ModelFiles

    platform = platform or AnyAccelerator()
    forecast = MemoryEstimator(ModelFiles(args, plugins), device or "any", platform)
    forecast.require_even_split(ranks)
    memory = DeviceMemory(total=device_memory, available=device_memory) if device_memory else platform.memory()
    found, problem = _try(forecast, ranks, memory)
    requested_max_model_len = forecast.requested_max_model_len(ranks)

    # More ranks bring no more memory if they all live on the host's.
    more_would_help = (problem or not found or found.max_model_len < requested_max_model_len) and (
        device_memory or platform.device.type != "cpu"
    )
    report = {
        "model": model,
        "device": device,
        "device_memory": memory.total,
        "tensor_parallel_size": ranks,
        "estimate": forecast.is_estimate,
        "fits": problem is None,
        "problem": problem,
        "wanted_context": requested_max_model_len,
        **_capacity(None if problem else found),
        "bytes": found and {name: getattr(found, name) for name in _SIZES},
        "tensor_parallel_size_for_wanted_context": _enough_ranks(forecast, ranks, memory) if more_would_help else None,
    }
    print(json.dumps(report, indent=2) if as_json else "\n".join(_describe(report, found)))
    if problem:
        raise typer.Exit(1)


def _try(forecast: MemoryEstimator, ranks: int, memory: DeviceMemory) -> tuple[MemoryPlan | None, str | None]:
    try:
        return forecast.plan(ranks, memory), None
    except InsufficientMemoryError as error:
        return error.least if isinstance(error, DoesNotFitError) else None, str(error)


def _enough_ranks(forecast: MemoryEstimator, ranks: int, memory: DeviceMemory) -> int | None:
    for more in forecast.even_splits(ranks + 1):
        found, problem = _try(forecast, more, memory)
        if found and not problem and found.max_model_len == forecast.requested_max_model_len(more):
            return more
    return None


def _capacity(found: MemoryPlan | None) -> dict[str, int | None]:
    if found is None:
        return dict.fromkeys(("context", "step_tokens", "cache_tokens", "requests", "requests_at_full_context"))
    size = found.size
    whole = found.blocks // -(-size.context // found.block_size) if found.blocks else size.tokens // size.context
    return {
        "context": size.context,
        "step_tokens": found.step_tokens,
        "cache_tokens": found.blocks * found.block_size,
        "requests": min(size.sequences, found.blocks or size.sequences),
        "requests_at_full_context": min(whole, size.sequences),
    }


def _describe(report: dict[str, Any], found: MemoryPlan | None) -> Iterator[str]:
    ranks, wanted = report["tensor_parallel_size"], report["wanted_context"]
    if report["problem"] or found is None:
        yield report["problem"]
    else:
        where = f" on each of {ranks} ranks" * (ranks > 1)
        yield f"{report['model']} fits{where} with a context of {report['context']} tokens:"
        yield found.table
        yield f"The budget is {found.budget_sum}."
        yield (
            f"Requests at once: {report['requests_at_full_context']} at the full context, "
            f"up to {report['requests']} shorter ones."
        )
        if found.shrunk:
            yield f"To fit, the engine would shrink {' and '.join(found.shrunk)}."
    if enough := report["tensor_parallel_size_for_wanted_context"]:
        yield f"With --tensor-parallel-size {enough} it fits with a context of {wanted} tokens."
    if report["device"] is None:
        yield "This assumes 16 bits, fused attention and no graphs. Add --device for a platform's own figures."
    if report["estimate"]:
        yield _ESTIMATE
