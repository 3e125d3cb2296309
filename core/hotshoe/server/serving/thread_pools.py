"""The threads that tokenise, compile and check a model's calls."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, ParamSpec, TypeVar, get_args

_THREADS_PER_POOL = 4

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
        self, pool: Pool, work: Callable[Arguments, ResultT], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> ResultT:
        """Work that is cancelled before its turn is never begun."""
        return await asyncio.wrap_future(self._threads[pool].submit(work, *args, **kwargs))
