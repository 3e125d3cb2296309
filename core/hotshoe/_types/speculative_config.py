"""The keys of `speculative_config`, with vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hotshoe._types import vllm_compat
from hotshoe._types.errors import ConfigurationError
from hotshoe._util.validation import Fields, refusing

_MOST_TOKENS = 63
_LONGEST_LOOKUP = 64
_DEFAULT_LOOKUP = (2, 5)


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

    def __post_init__(self) -> None:
        fields = Fields(self, _error)
        fields.choice("method", ("ngram",))
        fields.integer("num_speculative_tokens", 1, _MOST_TOKENS)
        fields.integer("prompt_lookup_min", 1, _LONGEST_LOOKUP)
        fields.integer("prompt_lookup_max", self.prompt_lookup_min, _LONGEST_LOOKUP)

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> "SpeculativeConfig | None":
        if not options:
            return None
        given = {str(key): value for key, value in options.items() if value is not None}
        # Where only one end of the range is given, the other makes way for it.
        if type(shortest := given.get("prompt_lookup_min")) is int:
            given.setdefault("prompt_lookup_max", max(shortest, _DEFAULT_LOOKUP[1]))
        elif type(longest := given.get("prompt_lookup_max")) is int:
            given.setdefault("prompt_lookup_min", max(1, min(longest, _DEFAULT_LOOKUP[0])))
        return cls(**given)
