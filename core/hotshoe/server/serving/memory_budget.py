"""One bound on the memory that calls take, over all models and clients."""

import asyncio
import bisect
import ctypes
import itertools
from contextlib import suppress
from pathlib import Path

import psutil

from hotshoe.server import limits

_CONTAINER_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_budget() -> int:
    """Return an eighth of the machine's memory, or of the container's."""
    memory: int = psutil.virtual_memory().total
    for path in _CONTAINER_LIMIT_FILES:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            memory = min(memory, int(Path(path).read_text()))
    return memory // 8


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so calls that take turns would still add up."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


class MemoryBudget:
    """Makes calls wait until there is room for what they are about to take. It lives on the event loop.

    A quarter is kept for small calls, so that they never queue behind large ones. The smallest never wait at all.
    """

    def __init__(self, size: int) -> None:
        self._largest_small_call = size // 64
        self._smallest = _Lane(float("inf"))
        self._small = _Lane(size // 4)
        self._large = _Lane(size - size // 4)
        self._arrivals = itertools.count()

    @property
    def waiting_calls(self) -> int:
        return len(self._small.queue) + len(self._large.queue)

    def open(self) -> "Reservation":
        return Reservation(self, next(self._arrivals))

    def lane_for(self, size: int) -> "_Lane":
        if size <= limits.UNBUDGETED_BYTES:
            return self._smallest
        return self._small if size <= self._largest_small_call else self._large


class Reservation:
    """What one call holds of the budget."""

    def __init__(self, budget: MemoryBudget, arrival: int) -> None:
        self.arrival = arrival
        self.size = 0
        self.wanted = 0
        self.granted = asyncio.Event()
        self._budget = budget
        self._lane = budget.lane_for(0)

    async def resize(self, size: int) -> None:
        """Return once the call may take this many bytes in all. Until then it keeps what it has."""
        self._move_to(self._budget.lane_for(size))
        self.wanted = size
        self.granted.clear()
        self._lane.ask(self)
        await self.granted.wait()

    def release(self) -> None:
        self._lane.leave(self)

    def _move_to(self, lane: "_Lane") -> None:
        if lane is not self._lane:
            self._lane.leave(self)
            self._lane = lane
        lane.join(self)


class _Lane:
    """A part of the budget, and the calls that queue for it in order of arrival."""

    def __init__(self, size: float) -> None:
        self.queue: list[Reservation] = []
        self._free = size
        self._members: set[Reservation] = set()

    def join(self, reservation: Reservation) -> None:
        if reservation not in self._members:
            self._members.add(reservation)
            self._free -= reservation.size

    def leave(self, reservation: Reservation) -> None:
        if reservation in self._members:
            self._members.remove(reservation)
            self._free += reservation.size
            if reservation in self.queue:
                self.queue.remove(reservation)
            self._serve_queue()

    def ask(self, reservation: Reservation) -> None:
        if reservation.wanted <= reservation.size:
            self._grant(reservation)
        else:
            bisect.insort(self.queue, reservation, key=lambda each: each.arrival)
        self._serve_queue()

    def _serve_queue(self) -> None:
        while self.queue:
            first = self.queue[0]
            # If everyone waits, nothing will ever be freed. That is also how a call larger than the lane runs, alone.
            if first.wanted - first.size > self._free and len(self.queue) < len(self._members):
                return
            self._grant(self.queue.pop(0))

    def _grant(self, reservation: Reservation) -> None:
        self._free -= reservation.wanted - reservation.size
        reservation.size = reservation.wanted
        reservation.granted.set()
