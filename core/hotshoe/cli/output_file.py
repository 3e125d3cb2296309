"""The file of `--output`: JSON Lines that a rerun of the same command goes on with."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hotshoe._types.errors import HotshoeError

Record = Mapping[str, Any]


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) + "\n"


class _Span(NamedTuple):
    """Where the lines of one input lie in the file."""

    start: int
    end: int
    lines: int


class ResumableOutput:
    """A file of results, which takes each as it finishes and is put in the inputs' order when it is closed.

    Every record names its input in `key_field`. `line_counts` has each input's key, in order, and how many records it
    gets. `done` is the keys that earlier runs finished; a record with an `error` does not count, and is dropped. A file
    that holds anything else is refused and left as it is.
    """

    def __init__(self, path: Path, key_field: str, line_counts: Mapping[str, int]) -> None:
        if path.exists() and not path.is_file():
            raise HotshoeError(f"--output must be a file that can be read again, and {path} is not")
        self._path = path
        self._key_field = key_field
        self._line_counts = line_counts
        self._spans: dict[str, _Span] = {}
        try:
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise HotshoeError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._lock()
            self._read_earlier_runs()
        except BaseException:
            self._file.close()
            raise
        self.done = frozenset(self._spans)

    def __enter__(self) -> "ResumableOutput":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._file:
            self._put_in_order()

    def append(self, key: str, records: Sequence[Record]) -> None:
        """Write all the records of one input, or none of them."""
        text = "".join(json_line({**record, self._key_field: key}) for record in records)
        unwritten = text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape
        start = self._file.seek(0, os.SEEK_END)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except BaseException:
            self._file.truncate(start)
            raise
        self._spans[key] = _Span(start, self._file.tell(), len(records))

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HotshoeError(f"another run is writing {self._path}") from None

    def _read_earlier_runs(self) -> None:
        end = 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                key = self._finished_key(line, number)
                start = end
                end += len(line)
                if key is None or not line.endswith(b"\n"):
                    continue
                span = self._spans.get(key)
                if span and span.end == start and span.lines < self._line_counts[key]:
                    self._spans[key] = _Span(span.start, end, span.lines + 1)
                else:
                    self._spans[key] = _Span(start, end, 1)
        self._spans = {key: span for key, span in self._spans.items() if span.lines == self._line_counts[key]}
        # A run that was killed may have left half a line, or only some of an input's lines.
        self._file.truncate(max((span.end for span in self._spans.values()), default=0))

    def _finished_key(self, line: bytes, number: int) -> str | None:
        """Return the key of a line's input, or None if the line is blank, cut short or of an input that failed."""
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            if not line.strip() or (line.startswith(b"{") and not line.endswith(b"\n")):
                return None
            record = None
        key = record.get(self._key_field) if isinstance(record, dict) else None
        if isinstance(key, str) and record.get("error"):
            return None
        if not isinstance(key, str) or key not in self._line_counts:
            raise HotshoeError(
                f"{self._path}, line {number}: this is no result of these inputs, model and options, so the run cannot "
                "resume; remove the file, or give another --output"
            )
        return key

    def _put_in_order(self) -> None:
        spans = [self._spans[key] for key in self._line_counts if key in self._spans]
        size = self._file.seek(0, os.SEEK_END)
        if [0, *(span.end for span in spans)] == [*(span.start for span in spans), size]:
            return
        target = self._path.resolve()
        descriptor, ordered = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        try:
            with os.fdopen(descriptor, "wb") as copy:
                for span in spans:
                    copy.write(os.pread(self._file.fileno(), span.end - span.start, span.start))
                copy.flush()
                os.fsync(descriptor)
            shutil.copymode(target, ordered)
            Path(ordered).replace(target)
        finally:
            Path(ordered).unlink(missing_ok=True)
