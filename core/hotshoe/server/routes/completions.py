"""POST /v1/completions."""

from collections.abc import Mapping, Sequence

from starlette.responses import Response

from hotshoe._types.outputs import Logprob
from hotshoe.server.routes import fields
from hotshoe.server.routes.choices import ChoicesReply, finite
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.schemas import CompletionBody, Object
from hotshoe.server.serving.calls import GenerationCall
from hotshoe.server.serving.generation import ChoiceUpdate, Generation

_DEFAULT_MAX_TOKENS = 16


async def completions(context: Context[CompletionBody]) -> Response:
    """Continue or score one or more prompts."""
    generation = await context.model.generate(_call_of(context.body), context.caller)
    echoes: list[str] = []
    if context.body.echo:
        echoes = await off_the_loop_if_large(context.caller, _prompt_texts, context.body, generation)
    return await _Completion(context, generation, echoes).send()


def _call_of(body: CompletionBody) -> GenerationCall:
    sampling = fields.sampling_of(body)
    sampling["logprobs"] = body.logprobs
    field_names = {}
    if body.prompt_logprobs is None:
        field_names["prompt_logprobs"] = "logprobs"
        if body.echo:
            sampling["prompt_logprobs"] = body.logprobs
    return GenerationCall(
        source=fields.prompts_of(body.prompt),
        sampling=sampling,
        # An explicit null asks for as much as fits.
        default_max_tokens=None if "max_tokens" in body.model_fields_set else _DEFAULT_MAX_TOKENS,
        constraints=fields.constraints_of(body),
        stream=fields.streams(body),
        tokenization=fields.tokenization_of(body),
        field_names=field_names,
    )


def _prompt_texts(body: CompletionBody, generation: Generation) -> list[str]:
    texts = []
    for request in generation.requests:
        if request.prompt is None or body.truncate_prompt_tokens:
            texts.append(request.tokenizer.decode(request.prompt_token_ids))
        else:
            texts.append(request.prompt)
    return texts


class _Completion(ChoicesReply):
    def __init__(self, context: Context[CompletionBody], generation: Generation, echoes: Sequence[str]) -> None:
        super().__init__(context, generation, context.heading("cmpl", "text_completion"))
        self._with_logprobs = context.body.logprobs is not None
        self._echoes = echoes
        self._text_offsets: dict[int, int] = {}

    def choice(self, update: ChoiceUpdate) -> Object:
        output = update.output
        text = output.text
        token_ids = output.token_ids
        rows: Sequence[Mapping[int, Logprob] | None] = output.logprobs or ()
        if update.first and self._echoes:
            text = self._echoes[update.prompt_index] + text
            token_ids = self._generation.requests[update.prompt_index].prompt_token_ids + token_ids
            rows = [*(update.prompt_logprobs or ()), *rows]
        return {
            "index": update.index,
            "text": text,
            "logprobs": self._logprobs(update.index, token_ids, rows) if self._with_logprobs else None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self._body.return_token_ids else None,
            "prompt_token_ids": self.prompt_token_ids(update),
            "prompt_logprobs": self.prompt_logprobs(update),
        }

    def _logprobs(self, index: int, token_ids: Sequence[int], rows: Sequence[Mapping[int, Logprob] | None]) -> Object:
        tokens = [self.spell(token_id) for token_id in token_ids]
        offsets = []
        offset = self._text_offsets.get(index, 0)
        for token in tokens:
            offsets.append(offset)
            offset += len(token)
        self._text_offsets[index] = offset
        return {
            "tokens": tokens,
            "token_logprobs": [row and finite(row[token_id]) for token_id, row in zip(token_ids, rows, strict=True)],
            "top_logprobs": [row and self._top(row) for row in rows],
            "text_offset": offsets,
        }

    def _top(self, row: Mapping[int, Logprob]) -> dict[str, float]:
        # Parts of different characters are spelt alike, and then the likeliest stands for them all.
        top: dict[str, float] = {}
        for token_id, entry in sorted(row.items(), key=lambda item: -item[1].logprob):
            top.setdefault(self.spell(token_id), finite(entry))
        return top
