"""Decides where a model runs: in this process, in local workers or on Ray. It imports no torch before the probe."""

from __future__ import annotations

import gc
import itertools
import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hotshoe._discovery import DEVICE_VARIABLE, Choice, Plugins
from hotshoe._types.errors import ConfigurationError, DeviceError, one_line
from hotshoe._util.forking import end_openmp_threads_before_forks

if TYPE_CHECKING:
    from hotshoe._types.engine_args import EngineArgs
    from hotshoe.checkpoint.source import ModelSource
    from hotshoe.engine.executor import Executor
    from hotshoe.engine.parallel.replica_group import ReplicaGroup
    from hotshoe.engine.parallel.worker_group import Processes, ReplicaHosts
    from hotshoe.engine.startup.build import Runtime
    from hotshoe.plugin import Platform


@dataclass(frozen=True)
class _Binding:
    index: int | None
    variables: frozenset[str]
    """What opening the device added to the environment. A worker that inherited them would get the same device."""


# By platform, the device that this process is bound to. It is a fact about the process, so no engine can own it.
_bindings: dict[type[Platform], _Binding] = {}
_earlier_launches = itertools.count()


def launch(args: EngineArgs) -> Runtime:
    if next(_earlier_launches):
        gc.collect()  # compiled modules refer to themselves, so a dropped engine may still hold the device's memory
    plugins = Plugins()
    backend = args.distributed_executor_backend
    ranks = args.tensor_parallel_size
    replicas = args.data_parallel_size
    count = ranks * replicas
    if backend == "uni" and count > 1:
        several = f"{ranks} ranks" if ranks > 1 else f"{replicas} replicas"
        raise ConfigurationError(f"distributed_executor_backend='uni' is one process, so it cannot have {several}")
    if backend == "ray":
        from hotshoe.engine.parallel.ray_cluster import RayReplicas, require_ray, start_on_ray

        require_ray()
        name, platform_class = _choose_for_cluster(args, plugins)
        resource = platform_class.ray_resource
        if replicas > 1:
            return _start_replicas(args, name, plugins, partial(RayReplicas, name, resource, ranks, replicas))
        return _start_workers(args, name, plugins, partial(start_on_ray, name, resource, ranks))

    # A platform is not constructed here unless it runs here, for that may claim a device that a worker needs.
    choice = plugins.choose(args.device)
    platform_class, name = _platform_class(choice), choice.spec.name
    binding = _bindings.get(platform_class)
    bound_elsewhere = binding is not None and choice.index not in (None, binding.index)
    if backend == "uni" or not (backend or count > 1 or bound_elsewhere):
        return _start_here(args, plugins, choice)

    from hotshoe.engine.parallel.local import LocalProcesses, LocalReplicas

    first = choice.index or 0
    devices = [f"{name}:{first + rank}" for rank in range(count)] if count > 1 or choice.index is not None else [name]
    environment = {key: value for key, value in os.environ.items() if not (binding and key in binding.variables)}
    if replicas > 1:
        return _start_replicas(args, name, plugins, partial(LocalReplicas, devices, environment, ranks))
    return _start_workers(args, name, plugins, partial(LocalProcesses, devices, environment))


def _start_here(args: EngineArgs, plugins: Plugins, choice: Choice) -> Runtime:
    before = set(os.environ)
    index = "" if choice.index is None else f":{choice.index}"
    device, platform = plugins.open(choice.spec.name + index, args.additional_config or {})
    if platform.needs_own_process:
        _bindings.setdefault(type(platform), _Binding(choice.index, frozenset(os.environ.keys() - before)))
    if not (args.device or os.environ.get(DEVICE_VARIABLE)):
        plugins.warn_of_unclaimed_accelerator()
    from hotshoe.engine.startup.build import start

    end_openmp_threads_before_forks()
    return start(args, device, platform, plugins)


def _start_workers(args: EngineArgs, device: str, plugins: Plugins, processes: Callable[[], Processes]) -> Runtime:
    from hotshoe.engine.parallel.executor import RankExecutor, assemble

    return _start_remote(args, device, plugins, partial(RankExecutor, partial(assemble, processes, args)))


def _start_replicas(args: EngineArgs, device: str, plugins: Plugins, hosts: Callable[[], ReplicaHosts]) -> Runtime:
    from hotshoe.engine.parallel.replica_group import ReplicaGroup

    return _start_remote(args, device, plugins, lambda pinned: ReplicaGroup(hosts(), pinned))


def _start_remote(
    args: EngineArgs, device: str, plugins: Plugins, new_executor: Callable[[EngineArgs], Executor | ReplicaGroup]
) -> Runtime:
    from hotshoe.engine.memory.estimate import require_even_split
    from hotshoe.engine.startup.build import explaining_failure, start_on
    from hotshoe.engine.startup.model_files import ModelFiles

    with explaining_failure(args, device):
        checkpoint = ModelFiles(args, plugins)
        require_even_split(checkpoint)
        tokenizer = checkpoint.tokenizer()
        checkpoint.check_draft_vocabulary(tokenizer)
        pinned = _pinned(args, checkpoint.source)
        if checkpoint.draft:
            model, commit = (None, None) if checkpoint.draft_is_copy else checkpoint.draft.source.pinned
            draft = {"method": "draft_model", "model": model, "revision": commit}
            pinned = replace(pinned, speculative_config={**(args.speculative_config or {}), **draft})
        executor = new_executor(pinned)
        try:
            return start_on(executor, device, checkpoint, tokenizer)
        except BaseException:
            executor.close()
            raise


def _pinned(args: EngineArgs, source: ModelSource) -> EngineArgs:
    """Every worker must read the same files, whatever its working folder and whenever it starts."""
    plain = {name: dict(value) for name, value in vars(args).items() if isinstance(value, Mapping)}
    args = replace(args, **plain)  # type: ignore[arg-type]  # not every mapping can be pickled
    if args.hf_config_path and Path(args.hf_config_path).expanduser().exists():
        args = replace(args, hf_config_path=str(Path(args.hf_config_path).expanduser().absolute()))
    model, commit = source.pinned
    downloads = args.download_dir and str(Path(args.download_dir).expanduser().absolute())
    return replace(args, model=model, revision=commit or args.revision, download_dir=downloads)


def _choose_for_cluster(args: EngineArgs, plugins: Plugins) -> tuple[str, type[Platform]]:
    """The device that was named need not be on this host, which may be a head node without any."""
    wanted = ((args.device or "").strip() or os.environ.get(DEVICE_VARIABLE, "")).strip().lower()
    if ":" in wanted:
        raise ConfigurationError(f"Ray chooses the devices, so name {wanted.partition(':')[0]!r} without an index")
    named = [device.spec for device in plugins.devices(wanted) if device.spec]
    choice = Choice(named[0], None) if len(named) == 1 else plugins.choose(args.device)
    return choice.spec.name, _platform_class(choice)


def _platform_class(choice: Choice) -> type[Platform]:
    try:
        platform_class: type[Platform] = pkgutil.resolve_name(choice.spec.platform)
    except (Exception, SystemExit) as error:
        raise DeviceError(f"the device {choice.spec.name!r} failed to start: {one_line(error)}") from error
    return platform_class
