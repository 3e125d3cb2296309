"""Puts each thread of the pool beside the weights that it reads, on hosts with several NUMA nodes.

Thread t of T starts a product at the share t / T of its matrix. So a node that has the second quarter of the threads
gets the second quarter of each matrix. All of this is advice: where Linux refuses it, things stay where they are.
"""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

from hotshoe_cpu import _host

_MBIND = {"x86_64": 237, "aarch64": 235}
_PREFERRED, _INTERLEAVED = 1, 3
_HUGE_PAGE = 2 << 20
# Each piece is a mapping of its own, and Linux allows a process 65,530.
_MOST_PIECES = 16384
_THREAD_NAME = "hotshoe-"  # and its number: see csrc/thread_pool.cpp


class Nodes:
    """The NUMA nodes that a pool's threads are spread over, in proportion to their cores."""

    def __init__(self, threads: int) -> None:
        self._cpus: dict[int, set[int]] = {}
        self._node_of_thread: list[int] = []
        self._pieces = 0
        cores = _host.cores_and_nodes() if hasattr(os, "sched_getaffinity") else []
        for cpus, node in cores:
            self._cpus.setdefault(node, set()).update(cpus)
        # Threads that fit in one node are best left to Linux, which keeps them and their memory together.
        if len(self._cpus) > 1 and threads > len(cores) // len(self._cpus):
            self._node_of_thread = [cores[thread * len(cores) // threads][1] for thread in range(threads)]

    def interleave(self, address: int, size: int) -> None:
        """Spread memory that every thread reads, page by page."""
        if self._node_of_thread:
            bind_memory(address, size, _INTERLEAVED, set(self._node_of_thread))

    def divide(self, address: int, size: int) -> None:
        """Give each node its threads' share of a matrix that is yet to be written, in whole huge pages."""
        nodes = self._node_of_thread
        for node in sorted(set(nodes)):
            first = nodes.index(node)
            start = address + size * first // len(nodes)
            end = address + size * (first + nodes.count(node)) // len(nodes)
            start += -start % _HUGE_PAGE
            end -= end % _HUGE_PAGE
            if start < end and self._pieces < _MOST_PIECES:
                self._pieces += 1
                bind_memory(start, end - start, _PREFERRED, {node})

    def bind_threads(self) -> None:
        """Keep the pool's workers to their nodes. The calling thread is the user's, and stays free."""
        for task in Path("/proc/self/task").iterdir() if self._node_of_thread else ():
            with suppress(OSError):  # it has ended, or a sandbox forbids this
                number = (task / "comm").read_text().strip().removeprefix(_THREAD_NAME)
                if number.isdigit() and int(number) < len(self._node_of_thread):
                    os.sched_setaffinity(int(task.name), self._cpus[self._node_of_thread[int(number)]])


def bind_memory(address: int, size: int, policy: int, nodes: set[int]) -> None:
    if call := _MBIND.get(platform.machine()):
        words = max(nodes) // 64 + 1
        mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
        arguments = (call, address, size, policy)
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments), mask, ctypes.c_long(64 * words + 1), ctypes.c_long(0))
