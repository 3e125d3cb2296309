"""CPU engines take turns at the cores, a step at a time."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

ResultT = TypeVar("ResultT")

_cores = threading.Lock()
# OpenMP's setting belongs to the calling thread. torch's also becomes the default of every thread started meanwhile.
_set_torch_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", torch.set_num_threads)


def with_core_lock(torch_threads: int, work: Callable[[], ResultT]) -> ResultT:
    # Not a context manager: Ctrl-C could stop one between its frames, with the lock held for good.
    with _cores:
        users_threads = torch.get_num_threads()
        try:
            _set_torch_threads(torch_threads)
            return work()
        finally:
            _set_torch_threads(users_threads)


def _forget_other_threads() -> None:
    global _cores
    _cores = threading.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)
