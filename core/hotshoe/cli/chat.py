"""`hotshoe chat`: a conversation in the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from hotshoe._types.errors import HotshoeError
from hotshoe.cli import options
from hotshoe.cli.batch import checked
from hotshoe.cli.flags import with_flags
from hotshoe.cli.generation import check_flags, sampling_params, stream_text
from hotshoe.cli.input_file import Item
from hotshoe.engine.generation.request import GenerationRequest

_logger = logging.getLogger("hotshoe")


@with_flags(sampling=options.SAMPLING_FLAGS, engine=options.ENGINE_FLAGS | options.GENERATION_FLAGS)
def chat(
    model: options.Model,
    message: Annotated[str | None, typer.Argument(metavar="[MESSAGE]", help="Reply to this and exit.")] = None,
    system: Annotated[str | None, typer.Option("--system", "--system-prompt", help="The system prompt.")] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a model, a line at a time. Ctrl-C cuts a reply short and Ctrl-D leaves."""
    check_flags(sampling)
    factory = options.load(model, engine, runner="generate")
    params = sampling_params(factory, sampling, None)
    interactive = message is None and sys.stdin.isatty()
    history = [] if system is None else [{"role": "system", "content": system}]

    def request(said: str) -> GenerationRequest:
        conversation = Item("", messages=[*history, {"role": "user", "content": said}])
        return checked([conversation], lambda item: factory.chat([item.messages], params)[0])[0]

    request("")  # a model with no chat template should say so before anyone types
    turns = _lines(interactive) if message is None else [message]
    for said in turns:
        reply: list[str] = []
        try:
            stream_text(factory, request(said), reply)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except HotshoeError as error:
            if not interactive:
                raise
            _logger.error("%s", error)
            continue
        history += [{"role": "user", "content": said}, {"role": "assistant", "content": "".join(reply)}]


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
    prompt = "> " if interactive and sys.stdout.isatty() else ""
    with suppress(EOFError):
        while True:
            if line := input(prompt).lstrip("\ufeff").strip():
                yield line
