"""A generation request and its sequences: when each one stops, and what the user gets to see."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

from hotshoe._types.errors import EngineError
from hotshoe._types.outputs import CompletionOutput, Logprob, RequestOutput
from hotshoe.engine.generation.checked_params import CheckedParams
from hotshoe.engine.generation.grammar_filter import GrammarFilter
from hotshoe.engine.generation.ngram_drafter import NgramDrafter
from hotshoe.engine.generation.slow_masks import LateMask
from hotshoe.engine.lora.slots import Adapter
from hotshoe.engine.scheduling.sequence import PlacedImage, TokenSequence
from hotshoe.engine.scheduling.share import COMMON_SHARE
from hotshoe.plugin import TokenLogprobs
from hotshoe.text.detokenizer import Detokenizer
from hotshoe.text.stops import StopStrings
from hotshoe.text.tokenizer import Tokenizer

_NO_TOKENS: frozenset[int] = frozenset()


class GenerationRequest:
    """One prompt, and the `n` sequences that are generated from it, which are in `samples`."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_token_ids: list[int],
        checked: CheckedParams,
        *,
        seed: int,
        max_length: int,
        tokenizer: Tokenizer,
        grammar_filter: GrammarFilter | None = None,
        images: Sequence[PlacedImage] = (),
        kept_token_ids: frozenset[int] = _NO_TOKENS,
        cache_salt: bytes = b"",
    ) -> None:
        self.request_id = request_id
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.checked = checked
        self.params = params = checked.params
        self.share = COMMON_SHARE
        self.tokenizer = tokenizer
        self.kept_token_ids = kept_token_ids
        """The special tokens that stay in the text even under `skip_special_tokens`."""
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]  # nothing predicts the first token
        self.failure: EngineError | None = None
        self.unfinished = params.n
        self.samples = [GenerationSequence(self, index, seed, max_length, grammar_filter) for index in range(params.n)]
        for sequence in self.samples:
            sequence.images = images
            sequence.cache_salt = cache_salt
        self._prompt_reported = False

    @property
    def finished(self) -> bool:
        return self.unfinished == 0

    @property
    def generated_tokens(self) -> int:
        return sum([len(sequence.tokens) - sequence.prompt_length for sequence in self.samples])

    @property
    def error(self) -> str | None:
        return str(self.failure) if self.failure else None

    def use_adapter(self, adapter: Adapter | None) -> None:
        for sequence in self.samples:
            sequence.adapter = adapter

    def logprob_row(self, logprobs: TokenLogprobs, sample: int, likeliest: int) -> dict[int, Logprob]:
        """Describe one position: the actual token first, then the `likeliest`."""
        token_ids = logprobs.token_ids[sample, : 1 + likeliest].tolist()
        values = logprobs.logprobs[sample, : 1 + likeliest].tolist()
        ranks = [logprobs.ranks.item(sample), *range(1, len(token_ids))]
        texts = map(self.tokenizer.token_text, token_ids) if self.params.detokenize else itertools.repeat(None)
        return dict(zip(token_ids, map(Logprob, values, ranks, texts), strict=True))

    def take_delta(self) -> RequestOutput:
        """Return what has happened since the last call. Prompt logprobs come once, when they are complete."""
        scored = self.prompt_logprobs is not None and len(self.prompt_logprobs) == len(self.prompt_token_ids)
        report_prompt = scored and not self._prompt_reported
        self._prompt_reported |= scored
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=self.prompt_logprobs if report_prompt else None,
            outputs=[sequence.take_delta() for sequence in self.samples if sequence.has_delta],
            finished=self.finished,
            num_cached_tokens=self.samples[0].cached_tokens or 0,
            error=self.error,
        )


class GenerationSequence(TokenSequence):
    """One completion of a request: its tokens, its text and its stop conditions.

    With many running, a step is as fast as these objects fit the processor's cache, so `append` reads little else.
    """

    __slots__ = (
        "_cumulative_logprob",
        "_detokenizer",
        "_endings",
        "_new_logprobs",
        "_new_text",
        "_reported",
        "_stop_reason",
        "_stops",
        "drafter",
        "filter",
        "finish_reason",
        "has_delta",
        "has_penalties",
        "has_rules",
        "index",
        "late_mask",
        "params",
        "random_key",
        "request",
        "scores_prompt",
    )

    def __init__(
        self, request: GenerationRequest, index: int, seed: int, max_length: int, grammar_filter: GrammarFilter | None
    ) -> None:
        params = request.params
        self.scores_prompt = index == 0 and params.prompt_logprobs is not None
        self.has_penalties = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self.filter = grammar_filter and grammar_filter.fork()
        self.late_mask: LateMask | None = None
        """While it has one, it cannot be in a step."""
        # Cached blocks have no logits to score, and grammars and listed penalties must know the latest token.
        runs_ahead = not (self.has_penalties or self.filter)
        super().__init__(
            request.prompt_token_ids, max_length, reuses_cache=not self.scores_prompt, runs_ahead=runs_ahead
        )
        self.has_rules = not runs_ahead or bool(params.logit_bias or params.min_tokens or params.allowed_token_ids)
        """Whether anything changes its logits."""
        self.drafter: NgramDrafter | None = None
        self.request = request
        self.params = params
        self.index = index
        digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
        self.random_key = int.from_bytes(digest, "little")
        self.finish_reason: str | None = None
        self.has_delta = False
        self._stop_reason: int | str | None = None
        self._endings = request.checked.endings
        self._stops = None
        if params.stop:
            self._stops = StopStrings(params.stop, include_match=params.include_stop_str_in_output)
        self._detokenizer = None
        if params.detokenize:
            self._detokenizer = Detokenizer(
                request.tokenizer,
                request.prompt_token_ids,
                skip_special=params.skip_special_tokens,
                space_special=params.spaces_between_special_tokens,
                kept=request.kept_token_ids,
            )
        self._cumulative_logprob = None if params.logprobs is None else 0.0
        self._reported = self.prompt_length
        self._new_text: list[str] = []
        self._new_logprobs: list[dict[int, Logprob]] = []

    def append(self, token_id: int, logprobs: TokenLogprobs | None, sample: int) -> None:
        """Take a sampled token, and finish if a rule says so. Raises `GrammarError` if its grammar fails."""
        tokens = self.tokens
        stops = self._stops
        room = self.max_length - len(tokens)
        if not room:  # only the prompt's logprobs were wanted
            self.finish("length")
            return
        tokens.append(token_id)
        self.has_delta = True
        if logprobs and self._cumulative_logprob is not None:
            row = self.request.logprob_row(logprobs, sample, self.params.logprobs or 0)
            self._new_logprobs.append(row)
            self._cumulative_logprob += row[token_id].logprob

        ends = token_id in self._endings
        if self._detokenizer and (not ends or self.params.include_stop_str_in_output):
            text = self._detokenizer.push(token_id)
            if stops:
                text = self._cut_at_stop(stops, text)
            self._new_text.append(text)
        if ends or (stops and stops.matched):
            is_eos = token_id in self.request.checked.eos_token_ids and not self.params.ignore_eos
            self.finish("stop", None if is_eos else token_id)
        elif self.filter and self.filter.is_slow_to_take(token_id):
            self.late_mask = LateMask(self.filter, token_id)
        elif self.filter and not self.filter.advance(token_id):
            self.finish("stop")
        elif room == 1:
            self.finish("length")

    def take_late_mask(self, outcome: bool | BaseException) -> None:
        """Do the rest of `append`."""
        self.late_mask = None
        if isinstance(outcome, BaseException):
            raise outcome
        if not outcome:
            self.finish("stop")
        elif len(self.tokens) == self.max_length:
            self.finish("length")

    def finish(self, reason: str, stop_reason: int | None = None) -> None:
        stops = self._stops
        if self._detokenizer and not (stops and stops.matched):
            rest = self._detokenizer.flush()
            if stops:
                rest = self._cut_at_stop(stops, rest) + stops.flush()
            self._new_text.append(rest)
        matched = stops.matched if stops else None
        self.finish_reason = "stop" if matched and reason == "length" else reason
        self._stop_reason = matched or stop_reason
        self.has_delta = True
        if self.late_mask:
            self.late_mask.is_wanted = False
        # It and its request refer to each other, so they last until the garbage collector's next full round.
        self.filter = self.late_mask = self.drafter = self._detokenizer = None
        self.images = ()
        self.adapter = None
        self.request.unfinished -= 1

    def take_delta(self) -> CompletionOutput:
        delta = CompletionOutput(
            index=self.index,
            text="".join(self._new_text),
            token_ids=self.tokens[self._reported :],
            cumulative_logprob=self._cumulative_logprob,
            logprobs=None if self._cumulative_logprob is None else self._new_logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        self._reported = len(self.tokens)
        self._new_text = []
        self._new_logprobs = []
        self.has_delta = False
        return delta

    def _cut_at_stop(self, stops: StopStrings, text: str) -> str:
        may_stop = len(self.tokens) - self.prompt_length > self.params.min_tokens
        return stops.push(text, may_stop=may_stop)


def merge_deltas(updates: Sequence[RequestOutput]) -> RequestOutput:
    """Merge consecutive results of `take_delta` into one, changing none of them."""
    merged: dict[int, CompletionOutput] = {}
    for delta in itertools.chain.from_iterable(update.outputs for update in updates):
        before = merged.get(delta.index) or CompletionOutput(index=delta.index, text="", token_ids=[])
        logprobs = None
        if delta.logprobs is not None:
            logprobs = (before.logprobs or []) + delta.logprobs
        merged[delta.index] = CompletionOutput(
            index=delta.index,
            text=before.text + delta.text,
            token_ids=before.token_ids + delta.token_ids,
            cumulative_logprob=delta.cumulative_logprob,
            logprobs=logprobs,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
        )
    prompt_logprobs = next((update.prompt_logprobs for update in updates if update.prompt_logprobs), None)
    outputs = [merged[index] for index in sorted(merged)]
    return replace(updates[-1], outputs=outputs, prompt_logprobs=prompt_logprobs)
