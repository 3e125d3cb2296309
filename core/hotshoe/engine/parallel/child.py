"""Child processes that cannot outlive the engine, and that never import the user's script."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1
# The path comes first, so that the child finds the same plugins, and nothing in the working folder by accident.
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from {0} import {1}; {1}(int(sys.argv[1]))"


class Child:
    """A process that runs `main(descriptor)` in a fresh interpreter.

    The descriptor is the other end of `connection`.
    """

    def __init__(self, main: Callable[[int], None], environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        program = _PROGRAM.format(main.__module__, main.__name__)
        command = [sys.executable, "-c", program, str(theirs.fileno()), *map(str, sys.path)]
        started: Future[subprocess.Popen[bytes]] = Future()
        self._ended = ended = threading.Event()

        # Linux takes the thread that started a process for its parent, so that thread has to last.
        def keep() -> None:
            try:
                # Stdout is for results. A session of its own keeps the terminal's Ctrl-C from it.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    start_new_session=True,
                )
            except BaseException as error:
                started.set_exception(error)
                return
            finally:
                theirs.close()
            started.set_result(process)
            process.wait()
            ended.set()

        ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        theirs.setblocking(True)
        self.connection = Connection(ours.detach())
        threading.Thread(target=keep, name="hotshoe-child", daemon=True).start()
        self.process = started.result()

    def wait(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def fate(self) -> str:
        """Say how it ended, now that its connection has."""
        if not self.wait(5):
            return "closed its connection"
        status = self.process.returncode
        if status >= 0:
            return f"exited with status {status}"
        hint = ", as when the host runs out of memory" if -status == signal.SIGKILL else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def end_with_parent(how: signal.Signals) -> None:
    """Have the kernel send this process a signal when its parent ends.

    The end of its connection tells a child too, but not one that is stuck, nor while a fork holds the other end.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how), 0, 0, 0)


def hang_up(connection: Connection) -> None:
    """Shut a connection down in both directions.

    Unlike closing, this wakes threads that are blocked on it, and reaches the other end whoever else holds it.
    """
    try:
        with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
    except OSError:
        pass  # the other end was first
