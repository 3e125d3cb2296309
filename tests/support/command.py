import io
import logging
import sys
from typing import NamedTuple

import pytest

from hotshoe.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def hotshoe(monkeypatch, capsys):
    """Runs the command in this process."""
    logger = logging.getLogger("hotshoe")

    def run(*arguments, stdin=b""):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:  # noqa: PT012
            patch.setattr(sys, "argv", ["hotshoe", *map(str, arguments)])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            patch.setattr(logger, "handlers", [])
            patch.setattr(logger, "propagate", True)
            main()
        logger.setLevel(logging.NOTSET)
        return Outcome(exit_info.value.code, *capsys.readouterr())

    return run
