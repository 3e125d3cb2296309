"""Sampling parameters as an engine uses them: checked against its model, and shared by all the prompts of a call."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.params import SamplingParams
from hotshoe.engine.generation.grammar_filter import GrammarFilter
from hotshoe.engine.prompts import in_vocabulary
from hotshoe.text.reasoning import Phase

# Looking a logit up costs more than passing over this many in order.
_LOOKUP_COST = 32


class Biases:
    """What is added to some tokens' logits."""

    def __init__(self, by_token: Mapping[int, float], vocab_size: int) -> None:
        self.token_ids = np.fromiter(by_token.keys(), np.int32)
        self.values = np.fromiter(by_token.values(), np.float32)
        self.dense: NDArray[np.float32] | None = None
        """The same with a value for every token, where that is quicker to add."""
        if len(by_token) * _LOOKUP_COST > vocab_size:
            self.dense = np.zeros(vocab_size, np.float32)
            self.dense[self.token_ids] = self.values


class CheckedParams:
    """A copy of a call's `SamplingParams`, and all that follows from them alone.

    Lists of token ids may be as long as the vocabulary, so nothing here is made again for a prompt or for a sample.
    """

    def __init__(self, given: object, vocab_size: int, most_logprobs: int, eos_token_ids: frozenset[int]) -> None:
        self.params = params = _checked_copy(given, vocab_size, most_logprobs)
        """It has no -1 and no repeated token id left in it, and is never changed again."""
        self.eos_token_ids = eos_token_ids
        stops = frozenset(params.stop_token_ids or ())
        self.endings = stops if params.ignore_eos else stops | eos_token_ids
        """The tokens that end a sequence."""
        self.biases = self.early_biases = Biases(params.logit_bias or {}, vocab_size)
        """`early_biases` apply until a sequence has `min_tokens`."""
        if params.min_tokens:
            banned = stops | eos_token_ids
            # Of the whole vocabulary, one token more than are banned is enough to look at.
            if banned.issuperset(params.allowed_token_ids or range(min(vocab_size, len(banned) + 1))):
                raise InvalidRequestError("every allowed token would end the text before min_tokens", "min_tokens")
            self.early_biases = Biases({**(params.logit_bias or {}), **dict.fromkeys(banned, -np.inf)}, vocab_size)
        self.allowed_mask: NDArray[np.bool_] | None = None
        if params.allowed_token_ids:
            self.allowed_mask = np.zeros(vocab_size, np.bool_)
            self.allowed_mask[params.allowed_token_ids] = True
        self.grammar_filters: dict[Phase, GrammarFilter] = {}
        """Those that prompts have needed so far, by where in a reply the prompt ends."""


def _checked_copy(given: object, vocab_size: int, most_logprobs: int) -> SamplingParams:
    if not isinstance(given, SamplingParams):
        reason = f"sampling_params must be a SamplingParams, not {type(given).__name__}"
        raise InvalidRequestError(reason, "sampling_params")
    # A copy, checked again: the user may have assigned to its fields, and may do so while it runs.
    params = replace(given)
    in_vocabulary(params.logit_bias or (), vocab_size, "logit_bias")
    for name in ("allowed_token_ids", "stop_token_ids"):
        if token_ids := getattr(params, name):
            setattr(params, name, in_vocabulary(dict.fromkeys(token_ids), vocab_size, name))
    for name in ("logprobs", "prompt_logprobs"):
        asked = getattr(params, name)
        if asked is None:
            continue
        count = vocab_size if asked == -1 else min(asked, vocab_size)
        if count > most_logprobs:
            raise InvalidRequestError(f"{name}={asked} is more than the engine's max_logprobs of {most_logprobs}", name)
        setattr(params, name, count)
    return params
