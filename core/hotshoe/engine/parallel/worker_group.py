"""The engine's connections to its ranks.

Threads do the sending and receiving, so Ctrl-C never leaves half a message.
"""

import logging
import os
import pickle
import queue
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

from hotshoe._types.errors import EngineDeadError, one_line
from hotshoe._util.forking import FORKED_FROM
from hotshoe.engine.parallel.child import hang_up
from hotshoe.engine.parallel.messages import Command, Logged, Placement, Reply


class Processes(Protocol):
    """One running `Rank` for each device."""

    connections: Sequence[Connection]
    placements: tuple[Placement, ...]
    store_file: str | None
    """A path that every rank sees, if there is one."""

    def fate(self, rank: int) -> str:
        """Say which process this is and why its connection ended."""
        ...

    def end(self) -> None:
        """Return once they are gone."""
        ...


class ReplicaHosts(Protocol):
    """Where a model's replicas run."""

    def start(self, replica: int) -> Processes:
        """Start one replica's ranks, at first and after each of its deaths."""
        ...

    def end(self) -> None:
        """Give up whatever the replicas shared, once they have ended."""
        ...


class SilenceError(Exception):
    """Some ranks did not reply in time."""

    def __init__(self, ranks: Sequence[int]) -> None:
        noun = "ranks" if len(ranks) > 1 else "rank"
        super().__init__(f"{noun} {', '.join(map(str, ranks))}")


class WorkerGroup:
    """Sends commands to all the ranks, and collects their replies.

    Every rank gets every command, in the same order. One thread at a time may `send` and `call`.
    """

    def __init__(self, processes: Processes) -> None:
        self.processes = processes
        self.failure: str | None = None
        self._owner = os.getpid()
        self._calls = 0
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[tuple[int, Reply] | None] = queue.SimpleQueue()
        for work in (self._send_commands, self._receive_replies):
            threading.Thread(target=work, name="hotshoe-ranks", daemon=True).start()

    def send(self, method: str, *arguments: Any) -> None:
        self._post(Command(None, method, arguments))

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> list[Any]:
        """Return every rank's answer. The first error is raised at once, for the others may be waiting on its rank."""
        self._calls += 1
        self._post(Command(self._calls, method, arguments))
        deadline = None if seconds is None else time.monotonic() + seconds
        ranks = range(len(self.processes.connections))
        answers: dict[int, Any] = {}
        while len(answers) < len(ranks):
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
            try:
                received = self._inbox.get(timeout=timeout)
            except queue.Empty:
                raise SilenceError([rank for rank in ranks if rank not in answers]) from None
            if received is None:
                raise EngineDeadError(self.failure)
            rank, reply = received
            if reply.number == self._calls:  # else the rest of a call that failed or was interrupted
                if reply.error:
                    raise reply.error
                answers[rank] = reply.value
        return [answers[rank] for rank in ranks]

    def close(self, reason: str = "the engine is closed") -> None:
        if os.getpid() != self._owner:  # a fork's copy is being collected
            return
        self.failure = self.failure or reason
        self._inbox.put(None)
        self._outbox.put(None)
        self.processes.end()
        for connection in self.processes.connections:
            hang_up(connection)

    def _post(self, command: Command) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)
        if os.getpid() != self._owner:
            raise EngineDeadError(f"this engine's workers belong to {FORKED_FROM}")
        self._outbox.put(pickle.dumps(command, pickle.HIGHEST_PROTOCOL))

    def _send_commands(self) -> None:
        while (message := self._outbox.get()) is not None:
            for connection in self.processes.connections:
                try:
                    connection.send_bytes(message)
                except OSError:
                    return  # the receiver finds out why

    def _receive_replies(self) -> None:
        ranks: dict[Any, int] = {connection: rank for rank, connection in enumerate(self.processes.connections)}
        first_to_log: dict[Logged, int] = {}
        while True:
            for ready in wait(ranks):
                rank = ranks[ready]
                try:
                    message = self.processes.connections[rank].recv()
                except (EOFError, OSError):
                    if not self.failure:
                        self.close(f"the worker for rank {rank} has died: {self.processes.fate(rank)}")
                    return
                except Exception as error:  # as when a node has another version of a package
                    self.close(f"a message from rank {rank} could not be read: {one_line(error)}")
                    return
                if isinstance(message, Reply):
                    self._inbox.put((rank, message))
                elif message.level < logging.INFO or first_to_log.setdefault(message, rank) == rank:
                    # Every rank logs the same things, so only the first to do so is heard.
                    logging.getLogger(message.logger).log(message.level, "%s", message.text)
