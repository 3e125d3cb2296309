"""Calls functions in a child process, which is replaced if it crashes or takes too long."""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from hotshoe._types.errors import one_line

# No library may reach the network or report its use, and vLLM's own processes meet on loopback.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_LOG_BYTES = 2000


class CallError(Exception):
    """A call gave no result. `status` is "failed", "crashed" or "timed out"."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Child:
    """A process that starts with the first call, and again with the first one after it has ended."""

    def __init__(self, **environment: str) -> None:
        self._environment = {**os.environ, **_OFFLINE, **environment}
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None

    def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        """Return the result of `module:function`, or raise `CallError`."""
        process, connection, log = self._running = self._running or _start(self._environment)
        try:
            connection.send((function, arguments))
            if not connection.poll(max(seconds, 0)):
                self.close()
                raise CallError("timed out", f"no result within {seconds:.0f} s")
            result, error = connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            last_words = _tail(log)
            self.close()
            raise CallError("crashed", f"{_ending(process.returncode)}\n{last_words}".strip()) from None
        if error is not None:
            self.close()
            raise CallError("failed", error)
        return result

    def close(self) -> None:
        """End the process, and any that it started."""
        running, self._running = self._running, None
        if running:
            process, connection, log = running
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver can outlast the signal
                process.wait(5)
            connection.close()
            log.close()


def _start(environment: dict[str, str]) -> tuple[subprocess.Popen[bytes], Connection, IO[bytes]]:
    ours, theirs = Pipe()
    log = tempfile.TemporaryFile()  # noqa: SIM115 (`Child.close` closes it)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours, log


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
    return log.read().decode(errors="replace")


def _ending(code: int | None) -> str:
    if code is not None and code < 0:
        return f"ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with {code}"


def _serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((pkgutil.resolve_name(function)(*arguments), None))
            except Exception as error:
                connection.send((None, one_line(error)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
