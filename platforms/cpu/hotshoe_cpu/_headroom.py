"""Makes the cache's next blocks resident while the engine is idle.

The first write to a page faults, which in a virtual machine can be a fifth of a small model's prefill.
"""

import ctypes
import math
import mmap
import sys
import threading
import time
from collections.abc import Sequence

from torch import Tensor

_MOST_TOKENS = 8192
_MOST_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20
_IDLE_SECONDS = 0.02
_MADV_POPULATE_WRITE = 23


class Headroom:
    """Keeps some blocks resident past the highest one used, since new ones are handed out in order.

    It holds only addresses, so that it never keeps a cache alive. Populating a page does not change it.
    """

    _idle_from = 0.0  # for all engines, since they share the cores

    def __init__(self, layers: Sequence[Tensor], block_size: int) -> None:
        self._layers = [(layer.data_ptr(), layer.stride(0) * layer.itemsize) for layer in layers]
        self._blocks = len(layers[0]) if layers and sys.platform == "linux" else 0
        block_bytes = sum(stride for _, stride in self._layers)
        self._ahead = min(_MOST_TOKENS // block_size, _MOST_BYTES // max(block_bytes, 1))
        self._used = self._resident = 0
        self._thread: threading.Thread | None = None

    def pause(self) -> None:
        """Leave the cores to a step."""
        Headroom._idle_from = math.inf

    def resume(self, used_blocks: int) -> None:
        Headroom._idle_from = time.monotonic() + _IDLE_SECONDS
        self._used = max(self._used, used_blocks)
        if self._is_short() and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._fill, name="hotshoe-headroom", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # the process may have no more threads, and steps do not need this one
                self.stop()

    def stop(self) -> None:
        self._blocks = 0
        # A finalizer calls this, on any thread and perhaps under a lock that ours needs to end.
        if self._thread and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout=1)

    def _is_short(self) -> bool:
        return self._resident < min(self._used + self._ahead, self._blocks)

    def _fill(self) -> None:
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        while self._is_short():
            # A piece of every layer in turn, since a block is of use only when all its layers are resident.
            first = max(self._resident, self._used)
            end = min(first + _PIECE_BYTES // self._layers[0][1] + 1, self._used + self._ahead, self._blocks)
            for address, stride in self._layers:
                while self._blocks and time.monotonic() < self._idle_from:
                    time.sleep(_IDLE_SECONDS)
                start = (address + first * stride) // mmap.PAGESIZE * mmap.PAGESIZE
                if self._blocks and madvise(start, max(0, address + end * stride - start), _MADV_POPULATE_WRITE):
                    self.stop()  # before Linux 5.14
            self._resident = end
