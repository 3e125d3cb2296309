"""A worker process's main loop.

Nothing here imports torch, because its platform may have to set variables first.
"""

import contextlib
import logging
import os
import pickle
import queue
import signal
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from hotshoe._types.errors import (
    ConfigurationError,
    DeviceError,
    HotshoeError,
    InsufficientMemoryError,
    ModelLoadError,
    one_line,
)
from hotshoe.engine.parallel.child import end_with_parent
from hotshoe.engine.parallel.messages import Logged, Reply
from hotshoe.engine.parallel.rank import Rank

_logger = logging.getLogger("hotshoe")
# A host that loses power closes no connection, so each end gives the other up after 15 s without a packet.
_KEEPALIVE = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 15_000}


def serve_parent(descriptor: int) -> None:
    end_with_parent(signal.SIGKILL)
    # A service manager may signal every process at once, and the engine needs its workers while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    serve(connection, connection.recv())


def serve(connection: Connection, index: int) -> NoReturn:
    """Obey the engine, and end the process when it hangs up, even in the middle of a step."""
    commands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    sending = threading.RLock()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                commands.put(connection.recv_bytes())
        os._exit(0)

    def send(message: Reply | Logged) -> None:
        with sending, contextlib.suppress(OSError):
            connection.send(message)

    threading.Thread(target=listen, daemon=True).start()
    _logger.handlers = [_Forwarder(send)]
    _logger.propagate = False
    rank = Rank(index)
    while True:
        number, method, arguments = pickle.loads(commands.get())
        try:
            reply = Reply(number, getattr(rank, method)(*arguments))
        except Exception as error:
            _logger.debug("%s failed on rank %d", method, index, exc_info=error)
            reply = Reply(number, None, _for_the_engine(error, index))
        if number is not None:
            send(reply)


def keep_alive(connection: Connection) -> Connection:
    """Set up a connection between hosts."""
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.setblocking(True)
        duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                duplicate.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def _for_the_engine(error: Exception, rank: int) -> HotshoeError:
    """Convert an error to one of our own classes, since only those are sure to unpickle in the engine."""
    for kind in (ConfigurationError, InsufficientMemoryError, ModelLoadError):
        if isinstance(error, kind):
            return kind(str(error))
    return DeviceError(f"on rank {rank}, {one_line(error)}")


class _Forwarder(logging.Handler):
    """Sends a worker's log records to the engine."""

    def __init__(self, send: Callable[[Logged], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.name, record.levelno, self.format(record)))
