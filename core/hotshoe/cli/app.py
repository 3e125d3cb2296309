"""Puts the commands together, and turns every failure into one message on stderr and an exit status."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

import hotshoe
from hotshoe._types.errors import HotshoeError, one_line
from hotshoe.cli.bench import bench
from hotshoe.cli.chat import chat
from hotshoe.cli.conformance import conformance
from hotshoe.cli.devices import devices
from hotshoe.cli.embed import embed
from hotshoe.cli.generate import generate
from hotshoe.cli.new_plugin import new_plugin
from hotshoe.cli.plan import plan
from hotshoe.cli.report import report
from hotshoe.cli.run_batch import run_batch
from hotshoe.cli.serve import ServeCommand, serve
from hotshoe.cli.verify import verify

_logger = logging.getLogger("hotshoe")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command(cls=ServeCommand)(serve)
for _command in (generate, chat, embed, run_batch, devices, plan, verify, bench, conformance, report, new_plugin):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(hotshoe.__version__)
        raise typer.Exit


@app.callback()
def _hotshoe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run language models on any device."""


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return f"{record.levelname.lower()}: {record.message}"


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    _logger.addHandler(handler)
    _logger.propagate = False
    _logger.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        app(prog_name="hotshoe")
    except KeyboardInterrupt:
        sys.exit(130)
    except (HotshoeError, OSError) as error:
        _logger.debug("where it happened:", exc_info=error)
        _logger.error("%s", error)
        _abandon_stdout_and_exit()
    except Exception as error:
        _logger.debug("where it happened:", exc_info=error)
        _logger.error("unexpected %s (--verbose shows where)", one_line(error))
        _abandon_stdout_and_exit()


def _abandon_stdout_and_exit() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # a full disk, say: Python would try again at exit and print a traceback
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(1)
