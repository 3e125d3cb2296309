"""CPU engines take turns at the cores, a step at a time."""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

ResultT = TypeVar("ResultT")

_RECHECK_SECONDS = 0.25
# OpenMP's setting belongs to the calling thread. torch's also becomes the default of every thread started meanwhile.
_set_torch_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", torch.set_num_threads)


class _CoreLock:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holder: object = None


_cores = _CoreLock()


def with_core_lock(torch_threads: int, work: Callable[[], ResultT], holder: object = None) -> ResultT:
    # Not a context manager: Ctrl-C could stop one between its frames, with the lock held for good.
    cores = _cores
    users_threads = torch.get_num_threads()
    try:
        while not _wait_for_turn(cores):
            cores = _cores
        cores.holder = holder
        try:
            _set_torch_threads(torch_threads)
            return work()
        finally:
            cores.holder = None
            _set_torch_threads(users_threads)
    finally:
        with suppress(RuntimeError):  # interrupted while it waited
            cores.lock.release()


def holds_core_lock(holder: object) -> bool:
    return _cores.holder is holder


def replace_core_lock() -> None:
    """Leave the lock to whoever holds it. Those who wait for it go on to a new one."""
    global _cores
    _cores = _CoreLock()


def _wait_for_turn(cores: _CoreLock) -> bool:
    """The core knows this function by its name, and does not count the time in it against `step_timeout`."""
    while cores is _cores:
        if cores.lock.acquire(timeout=_RECHECK_SECONDS):
            return True
    return False


os.register_at_fork(after_in_child=replace_core_lock)
