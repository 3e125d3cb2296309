"""Memory for weights and the cache: on huge pages where the system has them, and resident only once written."""

import contextlib
import ctypes
import mmap
import sys

import torch
from torch import Tensor

from hotshoe_cpu._numa import Nodes

_HUGE_PAGE = 2 << 20
_CHUNK = 64 << 20
_CACHE_LINE = 64
# Linux refuses to fork a process whose reserved mappings outgrow the memory, as several engines' unwritten caches can.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def map_bytes(size: int) -> Tensor:
    """Map `size` bytes, which go back to the system when the last view of them is dropped."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or a kernel built without them
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, which can be a sixth of a small model's memory."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


class WeightArena:
    """Lays weights end to end, since many are smaller than a huge page."""

    def __init__(self, nodes: Nodes | None = None) -> None:
        self._nodes = nodes
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = map_bytes(max(size, _CHUNK))
            if self._nodes:  # for the matrices that are too small to divide
                self._nodes.interleave(self._free.data_ptr(), len(self._free))
        taken = self._free[:size]
        if self._nodes:
            self._nodes.divide(taken.data_ptr(), size)
        self._free = self._free[size + -size % _CACHE_LINE :]
        return taken
