"""`hotshoe generate` and `hotshoe chat`."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, fields, replace
from typing import Annotated, Any

import typer

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import EngineError, HotshoeError, InvalidRequestError
from hotshoe._types.params import UNSUPPORTED_SAMPLING, SamplingParams
from hotshoe.cli import options
from hotshoe.cli.batch import checked, run_in_order, write_json
from hotshoe.cli.input_file import Item, read_items
from hotshoe.engine.generation.request import GenerationRequest

_logger = logging.getLogger("hotshoe")

_DEFAULT_MAX_TOKENS = 256
_UNLIMITED = SamplingParams(max_tokens=None)
_ENGINE_FLAGS = options.ENGINE_FLAGS | options.GENERATION_FLAGS
_REPORT_FLAGS = {
    "n": options.Flag(int, "Samples per prompt. More than one implies --json."),
    "logprobs": options.Flag(int, "Report each token's logprob and this many alternatives. Implies --json."),
    "prompt_logprobs": options.Flag(int, "The same for the prompt's tokens. Implies --json."),
}
_LINE_PARAMS = [field.name for field in fields(SamplingParams) if field.name != "output_kind"] + list(
    UNSUPPORTED_SAMPLING
)


@options.with_flags(sampling=options.SAMPLING_FLAGS | _REPORT_FLAGS, engine=_ENGINE_FLAGS)
def generate(
    model: options.Model,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The text to continue.")] = None,
    input_file: options.InputFile = None,
    as_json: options.AsJson = False,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue a prompt, streaming the text, or every prompt of a file."""
    if (prompt is None) == (input_file is None):
        raise HotshoeError("give either a PROMPT or --input FILE")
    asked = replace(_UNLIMITED, **sampling)
    items = [Item("", prompt)] if input_file is None else read_items(input_file, _LINE_PARAMS, takes_messages=True)
    checked(items, lambda item: replace(asked, **item.params))  # a slip should not cost the wait for the model

    calls = options.load(model, engine, runner="generate")

    def request(item: Item) -> GenerationRequest:
        given = {**sampling, **item.params}

        def make(max_tokens: int | None) -> GenerationRequest:
            params = _params(calls, given, max_tokens)
            made = (
                calls.generate([item.prompt], params, None)
                if item.messages is None
                else calls.chat([item.messages], params)
            )
            return made[0]

        try:
            return make(max(_DEFAULT_MAX_TOKENS, given.get("min_tokens", 0)))
        except InvalidRequestError as error:
            if error.param != "max_tokens":
                raise
            return make(None)  # the command's own length is no reason to refuse

    requests = checked(items, request)
    if input_file is None and not (as_json or asked.n > 1 or {asked.logprobs, asked.prompt_logprobs} != {None}):
        _stream(calls, requests[0], [])
    else:
        run_in_order(calls, items, requests, lambda index, done: _write_records(index, items[index], done))


@options.with_flags(sampling=options.SAMPLING_FLAGS, engine=_ENGINE_FLAGS)
def chat(
    model: options.Model,
    message: Annotated[str | None, typer.Argument(metavar="[MESSAGE]", help="Reply to this and exit.")] = None,
    system: Annotated[str | None, typer.Option("--system", "--system-prompt", help="The system prompt.")] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a model, a line at a time. Ctrl-C cuts a reply short and Ctrl-D leaves."""
    replace(_UNLIMITED, **sampling)
    calls = options.load(model, engine, runner="generate")
    params, interactive = _params(calls, sampling, None), message is None and sys.stdin.isatty()
    history = [] if system is None else [{"role": "system", "content": system}]

    def request(said: str) -> GenerationRequest:
        conversation = Item("", messages=[*history, {"role": "user", "content": said}])
        return checked([conversation], lambda item: calls.chat([item.messages], params)[0])[0]

    request("")  # a model with no chat template should say so before anyone types
    for said in _lines(interactive) if message is None else [message]:
        reply: list[str] = []
        try:
            with suppress(*[KeyboardInterrupt] * interactive):
                _stream(calls, request(said), reply)
        except HotshoeError as error:
            if not interactive:
                raise
            _logger.error("%s", error)
        else:
            history += [{"role": "user", "content": said}, {"role": "assistant", "content": "".join(reply)}]


def _params(calls: RequestFactory, given: Mapping[str, Any], max_tokens: int | None) -> SamplingParams:
    """Flags win over the model's recommendations, and those over the command's own length."""
    return SamplingParams(**{"max_tokens": max_tokens, **calls.runtime.generation().recommended, **given})


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive and sys.stdout.isatty() else "").lstrip("\ufeff").strip():
                yield line


def _stream(calls: RequestFactory, request: GenerationRequest, pieces: list[str]) -> None:
    try:
        with closing(calls.runtime.engine.run([request])) as steps:
            for _ in steps:
                for news in request.take_delta().outputs:
                    pieces.append(news.text)
                    print(news.text, end="", flush=True)
    finally:
        if pieces and not (request.error and not any(pieces)):
            print(flush=True)
    if request.error:
        raise EngineError(request.error)


def _write_records(index: int, item: Item, request: GenerationRequest) -> None:
    result = asdict(request.take_delta())
    shared = {"index": index, **item.labels, "prompt": result["prompt"]}
    for sample in result["outputs"]:
        record = {**shared, "sample": sample.pop("index"), **sample}
        record.update(prompt_logprobs=result["prompt_logprobs"], error=result["error"])
        write_json({key: value for key, value in record.items() if value is not None})
