"""Lets a forked child use torch after its parent has."""

import ctypes
import functools
import os

FORKED_FROM = "the process that this one was forked from; make a new engine here, or start processes with 'spawn'"
_OMP_PAUSE_SOFT = 1


@functools.cache
def end_openmp_threads_before_forks() -> None:
    """A child has none of its parent's OpenMP threads, and would wait for them for ever. They start again on demand."""
    import torch

    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    if pause:
        os.register_at_fork(before=functools.partial(pause, _OMP_PAUSE_SOFT))
    else:
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
