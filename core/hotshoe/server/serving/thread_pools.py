"""The threads that tokenise, compile and check a model's calls."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Literal, ParamSpec, TypeVar, get_args

from hotshoe.server.serving.calls import Caller
from hotshoe.server.serving.memory_budget import return_freed_memory

_THREADS_PER_POOL = 4
_WORTH_RETURNING_BYTES = 64 << 20

Pool = Literal["quick", "bulk", "grammar"]
Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


class ThreadPools:
    """One model's pools of threads.

    Long texts, images and grammars can take seconds and cannot be interrupted, so they queue with their own kind.
    """

    def __init__(self) -> None:
        self._threads = {pool: ThreadPoolExecutor(_THREADS_PER_POOL, f"hotshoe-{pool}") for pool in get_args(Pool)}

    async def run(
        self,
        pool: Pool,
        caller: Caller,
        work: Callable[Arguments, ResultT],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> ResultT:
        return await run_to_its_end(self._threads[pool], caller, partial(work, *args, **kwargs))


async def run_to_its_end(threads: ThreadPoolExecutor, caller: Caller, work: Callable[[], ResultT]) -> ResultT:
    """Work that is cancelled before its turn is never begun. Once begun it takes memory, so it is awaited."""

    def work_and_tidy() -> ResultT:
        try:
            return work()
        finally:
            if caller.memory and caller.memory.size > _WORTH_RETURNING_BYTES:
                return_freed_memory()

    future = threads.submit(work_and_tidy)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        caller.gone = True
        if not future.cancel():
            with suppress(Exception):
                await asyncio.wrap_future(future)
        raise
