"""Reads the sampling defaults in a checkpoint's generation_config.json, as transformers means them."""

import logging
from collections.abc import Mapping
from typing import Any

_logger = logging.getLogger("hotshoe")

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_LOWEST_BIAS = -100
# Settings that would change transformers' text and that we lack, each with the value at which it does nothing.
_NOT_APPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "typical_p": 1,
}


def sampling_defaults(name: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the model's authors recommend, as arguments for `SamplingParams`, and warn of what is left out."""
    defaults = {key: stated[key] for key in _SAME_NAMES if stated.get(key) is not None}
    if stated.get("do_sample") is False:  # then transformers is greedy, whatever the temperature
        defaults["temperature"] = 0.0
    if stated.get("max_new_tokens") is not None:
        defaults["max_tokens"] = stated["max_new_tokens"]
    if stated.get("stop_strings"):
        defaults["stop"] = stated["stop_strings"]
    if stated.get("suppress_tokens"):
        defaults["logit_bias"] = dict.fromkeys(stated["suppress_tokens"], _LOWEST_BIAS)
    if left_out := [key for key, idle in _NOT_APPLIED.items() if stated.get(key) not in (None, [], idle)]:
        _logger.warning("%s asks in its generation_config.json for %s, which is not applied", name, ", ".join(left_out))
    return defaults
