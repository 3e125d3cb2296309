"""`hotshoe generate`: continues a prompt, or each prompt of a file."""

from dataclasses import asdict, fields, replace
from functools import partial
from typing import Annotated, Any

import typer

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types import vllm_compat
from hotshoe._types.errors import HotshoeError, InvalidRequestError
from hotshoe._types.params import SamplingParams
from hotshoe.cli import options
from hotshoe.cli.batch import Batch, checked
from hotshoe.cli.flags import with_flags
from hotshoe.cli.generation import check_flags, sampling_params, stream_text
from hotshoe.cli.input_file import Item, read_items
from hotshoe.engine.generation.request import GenerationRequest

_DEFAULT_MAX_TOKENS = 256
_LINE_PARAMS = {*(field.name for field in fields(SamplingParams)), *vllm_compat.SAMPLING_PARAMS} - {"output_kind"}


@with_flags(
    sampling=options.SAMPLING_FLAGS | options.REPORT_FLAGS, engine=options.ENGINE_FLAGS | options.GENERATION_FLAGS
)
def generate(
    model: options.Model,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The text to continue.")] = None,
    input_file: options.InputFile = None,
    output: options.OutputFile = None,
    as_json: options.AsJson = False,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue a prompt, streaming the text, or every prompt of a file."""
    if (prompt is None) == (input_file is None):
        raise HotshoeError("give either a PROMPT or --input FILE")
    asked = check_flags(sampling)
    items = [Item("", prompt)] if input_file is None else read_items(input_file, _LINE_PARAMS, takes_messages=True)
    # A slip should not cost the wait for the model.
    samples = [params.n for params in checked(items, lambda item: replace(asked, **item.params))]
    wants_logprobs = asked.logprobs is not None or asked.prompt_logprobs is not None
    streams = input_file is None and not (output or as_json or wants_logprobs or asked.n > 1)

    with Batch(items, output, [model, sampling], samples) as batch:
        if not batch.remaining:
            return
        factory = options.load(model, engine, runner="generate")
        requests = checked(batch.remaining, partial(_request, factory, sampling))
        if streams:
            stream_text(factory, requests[0], [])
        else:
            batch.run(factory, requests, lambda index, done: _records(index, items[index], done))


def _request(factory: RequestFactory, sampling: dict[str, Any], item: Item) -> GenerationRequest:
    given = {**sampling, **item.params}

    def make(max_tokens: int | None) -> GenerationRequest:
        params = sampling_params(factory, given, max_tokens)
        if item.messages is None:
            return factory.generate([item.prompt], params, None)[0]
        return factory.chat([item.messages], params)[0]

    try:
        return make(max(_DEFAULT_MAX_TOKENS, given.get("min_tokens", 0)))
    except InvalidRequestError as error:
        if error.param != "max_tokens":
            raise
        return make(None)  # the command's own length is no reason to refuse


def _records(index: int, item: Item, request: GenerationRequest) -> list[dict[str, Any]]:
    result = asdict(request.take_delta())
    shared = {"index": index, **item.labels, "prompt": result["prompt"]}
    records = []
    for sample in result["outputs"]:
        record = {**shared, "sample": sample.pop("index"), **sample}
        record.update(prompt_logprobs=result["prompt_logprobs"], error=result["error"])
        records.append({key: value for key, value in record.items() if value is not None})
    return records
