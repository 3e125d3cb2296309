"""The threads that tokenise, compile and check a model's calls."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar, get_args

_THREADS_PER_LANE = 4

Lane = Literal["quick", "bulk", "grammar"]
ResultT = TypeVar("ResultT")


class ThreadPools:
    """Long texts, images and grammars can take seconds and cannot be interrupted, so they queue with their own kind."""

    def __init__(self) -> None:
        self._threads = {lane: ThreadPoolExecutor(_THREADS_PER_LANE, f"hotshoe-{lane}") for lane in get_args(Lane)}

    async def run(self, lane: Lane, work: Callable[[], ResultT]) -> ResultT:
        """Work that is cancelled before its turn is never begun."""
        return await asyncio.wrap_future(self._threads[lane].submit(work))
