"""What completions and chat have in common: their parameters, their usage, and the course of a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.outputs import CompletionOutput, Logprob, RequestOutput
from hotshoe._types.params import SamplingParams, StructuredOutputsParams
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.server import limits
from hotshoe.server.http.responses import EventStream, json_reply
from hotshoe.server.routes.context import Call, off_the_loop_if_large
from hotshoe.server.routes.schemas import GenerationBody, Object, Sampled, StreamOptions
from hotshoe.server.serving.job import Job

_SAMPLING_FIELDS = tuple(Sampled.__annotations__)
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def sampling_params(
    call: Call[Any], constraints: Mapping[str, Object], defaults: Mapping[str, Any], **fixed: Any
) -> SamplingParams:
    """The request's fields win over the operator's, those over the model's, and those over the route's `defaults`."""
    body, model = call.body, call.model
    if body.stream_options and not body.stream:
        raise InvalidRequestError("stream_options needs stream=true", "stream_options")
    given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
    if given.get("stop") == "":
        del given["stop"]
    usual = {**defaults, **model.calls.runtime.generation().recommended, **model.settings.override_generation_config}
    if usual.get("max_tokens") is not None:
        usual["max_tokens"] = max(usual["max_tokens"], given.get("min_tokens", 0))
    return SamplingParams(**{**usual, **given, **fixed}, structured_outputs=_structured_outputs(constraints))


def constraints_of(body: GenerationBody) -> dict[str, Object]:
    """Return the arguments for `StructuredOutputsParams`, under each field that asks for some."""
    asked = {
        f"guided_{kind}": {kind: value}
        for kind in ("json", "regex", "choice", "grammar")
        if (value := getattr(body, f"guided_{kind}")) is not None
    }
    if body.structured_outputs is not None:
        asked["structured_outputs"] = body.structured_outputs
    if body.response_format and body.response_format.type == "json_object":
        asked["response_format"] = {"json_object": True}
    elif body.response_format and body.response_format.type == "json_schema":
        if body.response_format.json_schema is None:
            raise InvalidRequestError("a response_format of type json_schema needs json_schema", "response_format")
        asked["response_format"] = {"json": body.response_format.json_schema.definition}
    return asked


def constraint_fields(constraints: Mapping[str, Object]) -> dict[str, str]:
    """Have the engine's complaints about a grammar name the field that it came from."""
    return {"structured_outputs": next(iter(constraints), "structured_outputs")}


def _structured_outputs(constraints: Mapping[str, Object]) -> StructuredOutputsParams | None:
    if not constraints:
        return None
    (field, arguments), *others = constraints.items()
    if others:
        raise InvalidRequestError(f"{field} and {others[0][0]} both constrain the output; give one", others[0][0])
    if (size := len(to_json(arguments))) > limits.GRAMMAR_CHARACTERS:
        raise InvalidRequestError(f"{field} takes {size} bytes, and the limit is {limits.GRAMMAR_CHARACTERS}", field)
    return StructuredOutputsParams(**arguments)


def tokenization(body: Any) -> Object:
    return {"add_special_tokens": body.add_special_tokens, "truncate_prompt_tokens": body.truncate_prompt_tokens}


def make_requests(
    call: Call[Any], prompts: Sequence[Any], params: SamplingParams, make: Callable[..., list[GenerationRequest]]
) -> list[GenerationRequest]:
    """`make` is `RequestFactory.generate` or `RequestFactory.chat`."""
    body, cutting = call.body, tokenization(call.body)
    length_was_asked = body.max_tokens is not None or getattr(body, "max_completion_tokens", None) is not None

    def requests(prompt: object) -> list[GenerationRequest]:
        try:
            return make([prompt], params, cutting)
        except InvalidRequestError as error:
            if error.param != "max_tokens" or length_was_asked:
                raise
            # A length that the client did not ask for is no reason to refuse.
            return make([prompt], replace(params, max_tokens=None), cutting)

    return _within_limits(call.one_by_one(prompts, requests))


def _within_limits(made: Iterable[GenerationRequest]) -> list[GenerationRequest]:
    """Stop making a call's requests as soon as they are too many or too long together."""
    requests, tokens, logprobs = [], 0, 0
    for request in made:
        requests.append(request)
        params, length = request.params, len(request.prompt_token_ids)
        tokens += length * params.n
        logprobs += 0 if params.prompt_logprobs is None else length * params.n * (1 + params.prompt_logprobs)
        for what, count, most, param in (
            ("sequences (prompts times n)", len(requests) * params.n, limits.SEQUENCES, "n"),
            ("prompt tokens (times n)", tokens, limits.CALL_TOKENS, "prompt"),
            ("prompt logprobs (times n)", logprobs, limits.CALL_LOGPROBS, "prompt_logprobs"),
        ):
            if count > most:
                raise InvalidRequestError(f"the call has more than {most} {what}; split it", param)
    return requests


class Reply(ABC):
    """A whole reply is made of the same pieces as a streamed one, each sample's news arriving all at once."""

    def __init__(self, call: Call[Any], requests: Sequence[GenerationRequest]) -> None:
        self._call = call
        self._body: GenerationBody = call.body
        self._requests = requests
        self._samples = requests[0].params.n
        self._generated = 0
        self._cached: dict[int, int] = {}

    @abstractmethod
    def heading(self) -> Object: ...

    @abstractmethod
    def choices(self, index: int, news: RequestOutput, sample: CompletionOutput) -> list[Object]:
        """Describe a sample's news. A stream may take any number of chunks for that; a whole reply takes one choice."""

    def about_the_prompt(self, news: RequestOutput) -> Object:
        """Return fields that go beside the choices, once."""
        return {}

    async def send(self) -> Response:
        job = self._call.start(self._requests, streams=bool(self._body.stream))
        if job.streams:
            return EventStream(self._stream(job))
        await job.wait()
        results = [request.take_delta() for request in self._requests]
        return await off_the_loop_if_large(partial(self._whole, results), sum(map(_logprobs_in, results)))

    def spell(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._requests[0].tokenizer.token_text(token_id)

    def prompt_logprobs(self, news: RequestOutput) -> list[Object | None] | None:
        if self._body.prompt_logprobs is None or news.prompt_logprobs is None:
            return None
        return [
            {str(i): {**vars(each), "logprob": finite(each)} for i, each in row.items()} if row else None
            for row in news.prompt_logprobs
        ]

    def _choices_of(self, prompt: int, news: RequestOutput) -> Iterable[Object]:
        self._cached[prompt] = news.num_cached_tokens
        for sample in news.outputs:
            self._generated += len(sample.token_ids)
            yield from self.choices(prompt * self._samples + sample.index, news, sample)

    def _whole(self, results: Sequence[RequestOutput]) -> Response:
        choices = [choice for prompt, news in enumerate(results) for choice in self._choices_of(prompt, news)]
        about = self.about_the_prompt(results[0])
        return json_reply({**self.heading(), "choices": choices, "usage": self._usage(), **about})

    async def _stream(self, job: Job) -> AsyncGenerator[list[object], None]:
        heading, options = self.heading(), self._body.stream_options or StreamOptions()

        def chunks(unread: Mapping[int, RequestOutput]) -> list[object]:
            made: list[object] = []
            for prompt, news in unread.items():
                once = {} if self._cached else self.about_the_prompt(news)
                for choice in self._choices_of(prompt, news):
                    chunk = {**heading, "choices": [choice], **once}
                    if options.include_usage:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    made.append(chunk)
                    once = {}
            return made

        async for unread in job.news():
            yield await off_the_loop_if_large(partial(chunks, unread), sum(map(_logprobs_in, unread.values())))
        if options.include_usage:
            yield [{**heading, "choices": [], "usage": self._usage()}]

    def _usage(self) -> Object:
        prompt_tokens = sum(len(request.prompt_token_ids) for request in self._requests)
        usage: Object = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": prompt_tokens + self._generated,
        }
        if self._call.model.settings.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(self._cached.values())}
        return usage


def _logprobs_in(news: RequestOutput) -> int:
    tables = [table for sample in news.outputs for table in (news.prompt_logprobs, sample.logprobs) if table]
    return sum(len(table) * len(table[-1] or ()) for table in tables)


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _LEAST_LOGPROB)
