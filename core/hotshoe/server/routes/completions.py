"""POST /v1/completions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from starlette.responses import Response

from hotshoe._types.outputs import CompletionOutput, Logprob, RequestOutput
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.server.routes import generation
from hotshoe.server.routes.context import Call
from hotshoe.server.routes.schemas import CompletionBody, Object

_DEFAULT_MAX_TOKENS = 16


async def completions(call: Call[CompletionBody]) -> Response:
    """Continue or score one or more prompts."""
    body, calls = call.body, call.model.calls
    constraints = generation.constraints_of(body)
    if constraints:
        call.lane = "grammar"
    fields = generation.constraint_fields(constraints)
    if body.prompt_logprobs is None:
        fields["prompt_logprobs"] = "logprobs"

    def make() -> _Completion:
        # An explicit null asks for as much as fits.
        defaults = {"max_tokens": None if "max_tokens" in body.model_fields_set else _DEFAULT_MAX_TOKENS}
        params = generation.sampling_params(call, constraints, defaults, logprobs=body.logprobs)
        if body.echo and body.prompt_logprobs is None:
            params = replace(params, prompt_logprobs=body.logprobs)
        prompts = call.prompts(body.prompt, "prompt")
        return _Completion(call, generation.make_requests(call, prompts, params, calls.generate))

    return await (await call.prepare(make, fields=fields)).send()


class _Completion(generation.Reply):
    def __init__(self, call: Call[CompletionBody], requests: Sequence[GenerationRequest]) -> None:
        super().__init__(call, requests)
        self._with_logprobs = call.body.logprobs is not None
        self._echoes = [self._prompt_text(request) if call.body.echo else "" for request in requests]
        self._prompt_rows: dict[int, list[dict[int, Logprob] | None]] = {}
        self._offsets: dict[int, int] = {}

    def heading(self) -> Object:
        return self._call.heading("cmpl", "text_completion")

    def choices(self, index: int, news: RequestOutput, sample: CompletionOutput) -> list[Object]:
        prompt, first = index // self._samples, index not in self._offsets
        self._offsets.setdefault(index, 0)
        if news.prompt_logprobs:
            self._prompt_rows[prompt] = news.prompt_logprobs
        choice: Object = {
            "index": index,
            "text": self._echoes[prompt] * first + sample.text,
            "logprobs": None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if self._with_logprobs:
            token_ids, rows = sample.token_ids, [*(sample.logprobs or ())]
            if first and self._body.echo:
                choice["logprobs"] = self._logprobs(
                    index, news.prompt_token_ids + token_ids, [*self._prompt_rows[prompt], *rows]
                )
            else:
                choice["logprobs"] = self._logprobs(index, token_ids, rows)
        if self._body.return_token_ids:
            choice |= {"token_ids": sample.token_ids, "prompt_token_ids": news.prompt_token_ids if first else None}
        if prompt_logprobs := self.prompt_logprobs(news):
            choice["prompt_logprobs"] = prompt_logprobs
        return [choice]

    def _prompt_text(self, request: GenerationRequest) -> str:
        if request.prompt is None or self._body.truncate_prompt_tokens:
            return request.tokenizer.decode(request.prompt_token_ids)
        return request.prompt

    def _logprobs(self, index: int, token_ids: Sequence[int], rows: Sequence[Mapping[int, Logprob] | None]) -> Object:
        tokens, offsets = [self.spell(token_id) for token_id in token_ids], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [row and generation.finite(row[i]) for i, row in zip(token_ids, rows, strict=True)],
            "top_logprobs": [row and self._top(row) for row in rows],
            "text_offset": offsets,
        }

    def _top(self, row: Mapping[int, Logprob]) -> dict[str, float]:
        # Parts of different characters are spelt alike, and then the likeliest stands for them all.
        top: dict[str, float] = {}
        for token_id, entry in sorted(row.items(), key=lambda item: -item[1].logprob):
            top.setdefault(self.spell(token_id), generation.finite(entry))
        return top
