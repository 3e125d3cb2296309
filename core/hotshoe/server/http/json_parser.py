"""Parses JSON, here or in a process of its own. It imports nothing of Hotshoe's, so that process starts quickly."""

import os
import pickle
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic_core import from_json

UNKNOWN_FIELDS_KEPT = 64


def parse(raw: bytes | bytearray) -> Any:
    return from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")


def parse_apart(raw: bytes | bytearray, fields: Collection[str]) -> Any:
    """Parse without holding the GIL. An object keeps its `fields`, and the names of a few others.

    A parser holds the GIL from start to end, for a second with millions of keys. Unpickling from a pipe lets go of it
    at each read.
    """
    command = [sys.executable, __file__, *fields]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    pipe = subprocess.PIPE
    # A session of its own keeps the terminal's Ctrl-C from it.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True) as child:
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(raw)
        try:
            document = pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise ChildProcessError(f"the process that parses large bodies ended with status {child.wait()}") from None
    if isinstance(document, ValueError):
        raise document
    return document


def _main(fields: Collection[str]) -> None:
    try:
        kept = document = parse(sys.stdin.buffer.read())
    except ValueError as error:
        kept = document = error
    if isinstance(document, dict):
        kept = dict.fromkeys(islice((name for name in document if name not in fields), UNKNOWN_FIELDS_KEPT))
        kept |= {name: document[name] for name in fields if name in document}
    with suppress(BrokenPipeError):  # the server has gone
        pickle.dump(kept, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # without freeing each value


if __name__ == "__main__":
    _main(dict.fromkeys(sys.argv[1:]))
