"""The keys of `speculative_config`, with vLLM's names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hotshoe._types import vllm_compat
from hotshoe._types.errors import ConfigurationError
from hotshoe._util.validation import Fields, refusing

_MOST_TOKENS = 63
_LONGEST_LOOKUP = 64
_DEFAULT_LOOKUP = (2, 5)
_NGRAM_AS_MODEL = ("ngram", "[ngram]")
_KEYS_OF_METHOD = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "revision", "quantization"),
}


def _error(message: str, key: str) -> ConfigurationError:
    return ConfigurationError(f"speculative_config: {message}")


@refusing(vllm_compat.SPECULATIVE_CONFIG, _error)
@dataclass(kw_only=True)
class SpeculativeConfig:
    """The options of speculative decoding. docs/speculation.md describes each key."""

    method: str = "ngram"
    num_speculative_tokens: int = 5
    prompt_lookup_min: int = _DEFAULT_LOOKUP[0]
    prompt_lookup_max: int = _DEFAULT_LOOKUP[1]
    model: str | None = None
    """None is the target's own checkpoint."""
    revision: str | None = None
    quantization: str | None = None
    draft_tensor_parallel_size: int | None = None

    def __post_init__(self) -> None:
        fields = Fields(self, _error)
        fields.choice("method", _KEYS_OF_METHOD)
        fields.integer("num_speculative_tokens", 1, _MOST_TOKENS)
        fields.integer("prompt_lookup_min", 1, _LONGEST_LOOKUP)
        fields.integer("prompt_lookup_max", self.prompt_lookup_min, _LONGEST_LOOKUP)
        fields.integer("draft_tensor_parallel_size", 1, 1 if self.method == "ngram" else None, optional=True)
        if isinstance(self.model, os.PathLike):
            self.model = os.fspath(self.model)
        for name in _KEYS_OF_METHOD["draft_model"]:
            value = fields.value(name)
            if value is not None and not (isinstance(value, str) and value.strip()):
                raise fields.refuse(name, "a name", value)

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> "SpeculativeConfig | None":
        if not options:
            return None
        given = {str(key): value for key, value in options.items() if value is not None}
        if given.get("model") in _NGRAM_AS_MODEL:
            del given["model"]
            given.setdefault("method", "ngram")
        if given.keys() & _KEYS_OF_METHOD["draft_model"]:
            given.setdefault("method", "draft_model")
        named = set(given)
        # Where only one end of the range is given, the other makes way for it.
        if type(shortest := given.get("prompt_lookup_min")) is int:
            given.setdefault("prompt_lookup_max", max(shortest, _DEFAULT_LOOKUP[1]))
        elif type(longest := given.get("prompt_lookup_max")) is int:
            given.setdefault("prompt_lookup_min", max(1, min(longest, _DEFAULT_LOOKUP[0])))
        config = cls(**given)
        for method, keys in _KEYS_OF_METHOD.items():
            if method != config.method and (foreign := sorted(named.intersection(keys))):
                raise _error(f"{foreign[0]} is for the method {method!r}, not {config.method!r}", foreign[0])
        return config
