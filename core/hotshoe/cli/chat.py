"""`hotshoe chat`: a conversation in the terminal."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

from hotshoe._types.errors import ConfigurationError, ContextLengthError, HotshoeError, InvalidRequestError, one_line
from hotshoe.cli import options
from hotshoe.cli.flags import with_flags
from hotshoe.cli.generation import check_flags, sampling_params, stream_text
from hotshoe.cli.remote import RefusedError, RemoteModel
from hotshoe.engine.generation.request import GenerationRequest

_logger = logging.getLogger("hotshoe")
_HELP = """\
/clear  forget the conversation so far
/help   show this
Ctrl-C cuts a reply short, and Ctrl-D leaves."""

Message = dict[str, str]


@with_flags(sampling=options.SAMPLING_FLAGS, engine=options.ENGINE_FLAGS | options.GENERATION_FLAGS)
def chat(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The model to load or, with --url, to ask for.")
    ] = None,
    message: Annotated[str | None, typer.Argument(metavar="[MESSAGE]", help="Reply to this and exit.")] = None,
    system: Annotated[str | None, typer.Option("--system", "--system-prompt", help="The system prompt.")] = None,
    url: Annotated[str | None, typer.Option(help="Talk to this OpenAI-compatible server instead.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="HOTSHOE_API_KEY", help="With --url: a bearer token.")] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a model, a line at a time. /help lists the commands."""
    check_flags(sampling)
    speaker: _InProcess | _OverHttp
    if url is not None:
        options.refuse_beside_url(engine)
        speaker = _OverHttp(RemoteModel(url, model, api_key), sampling)
    elif model is not None:
        speaker = _InProcess(model, engine, sampling)
    else:
        raise ConfigurationError("give a MODEL to load, or a --url")
    conversation = _Conversation(speaker, system)
    if message is not None:
        conversation.say(message)
        return

    interactive = sys.stdin.isatty()
    for line in _lines(interactive):
        try:
            if line == "/clear":
                conversation.turns = []
            elif line == "/help":
                print(_HELP)
            else:
                conversation.say(line)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except HotshoeError as error:
            if not interactive:
                raise
            _logger.error("%s", error)


class _InProcess:
    """Replies from a model that is loaded here."""

    def __init__(self, model: str, engine: Mapping[str, Any], sampling: Mapping[str, Any]) -> None:
        self._factory = options.load(model, engine, runner="generate")
        self._sampling = sampling
        self._params = sampling_params(self._factory, sampling, None)
        # A model with no chat template should say so before anyone types.
        self._request([{"role": "user", "content": ""}])

    def reply(self, messages: Sequence[Message], pieces: list[str]) -> None:
        request = self._request(messages)
        stream_text(self._factory, request, pieces)
        _warn_if_cut(request.samples[0].finish_reason, self._sampling)

    def _request(self, messages: Sequence[Message]) -> GenerationRequest:
        try:
            return self._factory.chat([messages], self._params)[0]
        except InvalidRequestError as error:
            raise error._about(error.param) from None


class _OverHttp:
    """Replies from a server."""

    def __init__(self, remote: RemoteModel, sampling: Mapping[str, Any]) -> None:
        self._remote = remote
        self._sampling = sampling

    def reply(self, messages: Sequence[Message], pieces: list[str]) -> None:
        finish_reason = None
        try:
            for chunk in self._remote.stream("chat/completions", {**self._sampling, "messages": messages}):
                for choice in chunk["choices"]:
                    pieces.append(choice["delta"].get("content") or "")
                    print(pieces[-1], end="", flush=True)
                    finish_reason = choice.get("finish_reason")
        except RefusedError as error:
            if "maximum context length" in str(error):
                raise ContextLengthError(str(error)) from None
            raise
        except self._remote.faults as error:
            raise HotshoeError(f"a request to {self._remote.base} failed: {one_line(error)}") from error
        finally:
            if pieces:
                print(flush=True)
        _warn_if_cut(finish_reason, self._sampling)


class _Conversation:
    """The turns so far, each a question and its answer."""

    def __init__(self, speaker: _InProcess | _OverHttp, system: str | None) -> None:
        self.turns: list[tuple[str, str]] = []
        self._speaker = speaker
        self._system = system

    def say(self, question: str) -> None:
        """Print the answer. If there is none, nothing is forgotten."""
        kept = self.turns
        pieces: list[str] = []
        try:
            while not self._reply(kept, question, pieces):
                # Half at a time, so that replies have room and later turns reuse the cached prefix.
                kept = kept[(len(kept) + 1) // 2 :]
        finally:
            if pieces:
                if dropped := len(self.turns) - len(kept):
                    _logger.warning("the context was full, so the oldest %d of the turns were dropped", dropped)
                self.turns = [*kept, (question, "".join(pieces))]

    def _reply(self, turns: Sequence[tuple[str, str]], question: str, pieces: list[str]) -> bool:
        """Return False if there are too many turns."""
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        for asked, answered in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        try:
            self._speaker.reply([*messages, {"role": "user", "content": question}], pieces)
        except ContextLengthError:
            if not turns:
                raise
            return False
        return True


def _warn_if_cut(finish_reason: str | None, sampling: Mapping[str, Any]) -> None:
    if finish_reason == "length" and "max_tokens" not in sampling:
        _logger.warning("the reply was cut short at the end of the context, or at the model's own limit")


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
    prompt = "> " if interactive and sys.stdout.isatty() else ""
    with suppress(EOFError):
        while True:
            if line := input(prompt).lstrip("\ufeff").strip():
                yield line
