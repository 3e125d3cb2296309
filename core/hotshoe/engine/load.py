"""A snapshot of how busy an engine is, which any thread may take."""

from dataclasses import dataclass, replace

from hotshoe.engine.generation.task import GenerationHandler
from hotshoe.engine.loop import BaseEngine, Engine, TaskHandler
from hotshoe.engine.parallel.replicated_engine import ReplicatedEngine
from hotshoe.engine.pooling.task import PoolingHandler
from hotshoe.engine.scheduling.scheduler import SchedulerConfig


@dataclass(frozen=True)
class EngineLoad:
    """Sequences now running and waiting, the share of the KV cache in use, and totals since the start."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    scheduling: SchedulerConfig | None = None
    """None unless the engine generates."""
    up: bool = True
    restarts: int = 0
    finished_requests: int = 0
    """These three are of a replica."""


def loads_of(engine: BaseEngine) -> list[EngineLoad]:
    """Return a snapshot of each replica."""
    if isinstance(engine, Engine):
        return [load_of(engine.handler)]
    assert isinstance(engine, ReplicatedEngine)
    loads = []
    for route in engine.routes:
        latest = route.replica.engine
        load = load_of(latest.handler)
        up = not latest.failure()
        loads.append(replace(load, up=up, restarts=route.replica.restarts, finished_requests=route.finished_requests))
    return loads


def load_of(handler: TaskHandler) -> EngineLoad:
    if isinstance(handler, PoolingHandler):
        return EngineLoad(*handler.counts)
    assert isinstance(handler, GenerationHandler)
    scheduler = handler.scheduler
    running, waiting = scheduler.counts
    return EngineLoad(
        running=running,
        waiting=waiting,
        cache_usage=1 - scheduler.pool.available / scheduler.config.blocks,
        preemptions=scheduler.preemptions,
        drafted_tokens=handler.drafted,
        accepted_tokens=handler.accepted,
        scheduling=scheduler.config,
    )
