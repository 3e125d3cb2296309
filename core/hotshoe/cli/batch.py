"""Runs a command's items together and writes their results, losing none that has finished if the run is cut short."""

import hashlib
import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import InvalidRequestError
from hotshoe._util.progress import progress_bar
from hotshoe.cli.input_file import Item
from hotshoe.cli.output_file import ResumableOutput, json_line
from hotshoe.engine.loop import Request

_logger = logging.getLogger("hotshoe")

MadeT = TypeVar("MadeT")
RequestT = TypeVar("RequestT", bound=Request)


def checked(items: Sequence[Item], make: Callable[[Item], MadeT]) -> list[MadeT]:
    """Make every request before any runs, naming a bad one by its line."""
    requests = []
    for item in items:
        try:
            requests.append(make(item))
        except InvalidRequestError as error:
            raise item.error(error.reason) from None
    return requests


class Batch:
    """A command's items, and where their results go: to stdout in order, or to a file that a rerun resumes.

    `settings` is whatever else decides the results, so that a run with others does not add to the same file.
    `line_counts` says how many records each item gets.
    """

    def __init__(self, items: Sequence[Item], output: Path | None, settings: Any, line_counts: Sequence[int]) -> None:
        self._items = items
        self._output = output
        self._file: ResumableOutput | None = None
        self._indices = list(range(len(items)))
        self._written = 0
        self._cleanup = ExitStack()
        if output:
            self._keys = [_input_hash(index, item, settings) for index, item in enumerate(items)]
            file = ResumableOutput(output, "input_hash", dict(zip(self._keys, line_counts, strict=True)))
            self._file = self._cleanup.enter_context(file)
            self._indices = [index for index in self._indices if self._keys[index] not in file.done]
            self._written = len(file.done)
            if file.done:
                _logger.warning("%s already holds %d of the %d results", output, len(file.done), len(items))
        self.remaining = [items[index] for index in self._indices]
        """The items that have no result yet."""

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def run(
        self, factory: RequestFactory, requests: Sequence[RequestT], records: Callable[[int, RequestT], Sequence[Any]]
    ) -> None:
        """Run a request for each remaining item, and write its `records`, failed or not.

        The first failure is raised once all the others are done.
        """
        indices: dict[Any, int] = dict(zip(requests, self._indices, strict=True))
        in_order = 0

        def write(finished: Sequence[Any]) -> None:
            with interrupts.held():
                for request in finished:
                    if (index := indices.pop(request, None)) is not None:
                        self._write(index, records(index, request))
                sys.stdout.flush()

        # On a terminal the results themselves show the progress, and a bar would garble them.
        shows_bar = len(requests) > 1 and bool(self._file or not sys.stdout.isatty())
        with _Interrupts() as interrupts:
            try:
                with (
                    progress_bar("Running", len(requests), enabled=shows_bar) as advance,
                    closing(factory.runtime.engine.run(requests)) as steps,
                ):
                    for changed in steps:
                        finished = [request for request in changed if request.finished]
                        advance(len(finished))
                        first = in_order
                        while in_order < len(requests) and requests[in_order].finished:
                            in_order += 1
                        write(finished if self._file else requests[first:in_order])
            except OSError:
                raise  # there is nowhere to write the rest
            except BaseException:
                write([request for request in requests if request.finished])
                advice = f" to {self._output}; the same command resumes" if self._file else ""
                _logger.warning("stopped with %d of %d results written%s", self._written, len(self._items), advice)
                raise
        failures = [(item, each.error) for item, each in zip(self.remaining, requests, strict=True) if each.error]
        if failures:
            item, reason = failures[0]
            others = f" ({len(failures) - 1} more failed)" if len(failures) > 1 else ""
            raise item.error(f"{reason}{others}")

    def _write(self, index: int, records: Sequence[Any]) -> None:
        if self._file:
            self._file.append(self._keys[index], records)
        else:
            sys.stdout.write("".join(map(json_line, records)))
        self._written += 1


def _input_hash(index: int, item: Item, settings: Any) -> str:
    content = [index, item.prompt, item.messages, item.params, item.labels, settings]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class _Interrupts:
    """Has SIGTERM unwind the command as Ctrl-C does, and keeps both out of a write. A second signal does not wait."""

    def __init__(self) -> None:
        self._holding = False
        self._held: BaseException | None = None
        self._restore = ExitStack()

    def __enter__(self) -> "_Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._restore.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore.close()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._held = None
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if self._held:
            raise self._held

    def _handle(self, number: int, frame: object) -> None:
        interrupt = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if self._held or not self._holding:
            raise interrupt
        self._held = interrupt
