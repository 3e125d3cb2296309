"""Ranks as child processes on this host."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from hotshoe._types.errors import InsufficientMemoryError
from hotshoe._util.units import format_bytes
from hotshoe.engine.parallel.child import Child
from hotshoe.engine.parallel.messages import LOOPBACK, Placement
from hotshoe.engine.parallel.worker_main import serve_parent

_PATIENCE = 10
_BYTES_PER_WORKER = 230 << 20


class LocalProcesses:
    """The ranks of one engine, as its child processes.

    They talk to the engine over socket pairs and meet through a file, so only the collectives open a port.
    """

    def __init__(self, devices: Sequence[str], environment: Mapping[str, str], first_share: int | None = None) -> None:
        self.placements = tuple(
            Placement(device, LOOPBACK, host_share=None if first_share is None else first_share + rank)
            for rank, device in enumerate(devices)
        )
        self._folder = tempfile.mkdtemp(prefix="hotshoe-")
        self.store_file: str | None = str(Path(self._folder, "store"))
        self._children: list[Child] = []
        try:
            for rank in range(len(devices)):
                self._children.append(Child(serve_parent, environment))
                self._children[rank].connection.send(rank)
        except BaseException:
            self.end()
            raise
        self.connections: Sequence[Connection] = [child.connection for child in self._children]

    def fate(self, rank: int) -> str:
        child = self._children[rank]
        return f"process {child.process.pid}, on {self.placements[rank].device}, {child.fate()}"

    def end(self) -> None:
        for child in self._children:
            child.process.kill()  # a worker has nothing to save
        for child in self._children:
            child.wait(_PATIENCE)
        shutil.rmtree(self._folder, ignore_errors=True)


class LocalReplicas:
    """Replicas on this host, which take its `devices` in order, `ranks` at a time."""

    def __init__(self, devices: Sequence[str], environment: Mapping[str, str], ranks: int) -> None:
        needed = len(devices) * _BYTES_PER_WORKER
        free = psutil.virtual_memory().available
        if needed > free:
            raise InsufficientMemoryError(
                f"{len(devices)} workers need {format_bytes(needed)} for Python and torch alone, and this host has "
                f"{format_bytes(free)} free; lower data_parallel_size"
            )
        self._devices = devices
        self._environment = environment
        self._ranks = ranks

    def start(self, replica: int) -> LocalProcesses:
        first = replica * self._ranks
        return LocalProcesses(self._devices[first : first + self._ranks], self._environment, first)

    def end(self) -> None:
        """They share nothing."""
