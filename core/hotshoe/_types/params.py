"""Per-request options, with vLLM's names. Whatever depends on the model is checked when a request is admitted."""

import copy
import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hotshoe._types.errors import InvalidRequestError
from hotshoe._util.validation import Fields, is_integer, is_real, refusing

_MOST_SAMPLES = 16384
_MOST_BIAS = 100

# vLLM's options that Hotshoe lacks, each with the values besides None at which it would do nothing.
UNSUPPORTED_SAMPLING: dict[str, tuple[Any, ...]] = {
    "bad_words": (),
    "best_of": (1,),
    "extra_args": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": (),
    "logprob_token_ids": (),
    "response_format": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    """Everything so far."""
    DELTA = 1
    """What is new since the previous output."""
    FINAL_ONLY = 2
    """Everything, once, at the end."""


_UNSUPPORTED_STRUCTURE: dict[str, tuple[Any, ...]] = {
    "backend": ("auto", "guidance"),
    "disable_additional_properties": (False,),
    "disable_fallback": (False, True),
    "structural_tag": (),
}
_STRUCTURES = ("json", "regex", "choice", "grammar", "json_object")


def _structure_error(message: str, name: str) -> InvalidRequestError:
    return InvalidRequestError(f"structured_outputs: {message}", f"structured_outputs.{name}")


@refusing(_UNSUPPORTED_STRUCTURE, _structure_error)
@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that a text must have. Give exactly one of the first five; docs/structured-output.md describes them."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        fields = Fields(self, _structure_error)
        fields.instance("json", str | dict, "a JSON schema, as a dict or a string", optional=True)
        for name in ("regex", "grammar", "whitespace_pattern"):
            fields.instance(name, str, "a string", optional=True)
        fields.flag("json_object", "disable_any_whitespace", optional=True)
        if (choice := self.choice) is not None:
            if not (isinstance(choice, list | tuple) and choice and all(isinstance(each, str) for each in choice)):
                raise fields.refuse("choice", "a list of at least one string", choice)
            self.choice = list(choice)
        if len(kinds := self._kinds()) != 1:
            reason = f"structured_outputs takes exactly one of {', '.join(_STRUCTURES)}"
            raise InvalidRequestError(f"{reason}, not {' and '.join(kinds) or 'none'}", "structured_outputs")

    def _kinds(self) -> list[str]:
        return [name for name in _STRUCTURES if getattr(self, name) not in (None, False)]


@refusing(UNSUPPORTED_SAMPLING, InvalidRequestError)
@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. docs/python-api.md describes each field."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """The older name of `structured_outputs`, to which its value moves."""

    def __post_init__(self) -> None:
        fields = Fields(self, InvalidRequestError)
        fields.integer("n", 1, _MOST_SAMPLES)
        fields.real("presence_penalty", -2, 2)
        fields.real("frequency_penalty", -2, 2)
        fields.real("repetition_penalty", 1e-6, 1e6)
        fields.real("temperature", 0, 2)
        fields.real("top_p", 0, 1, above_low=True)
        fields.integer("top_k", -1)
        fields.real("min_p", 0, 1)
        fields.integer("seed", -(2**63), 2**63 - 1, optional=True)
        fields.integer("max_tokens", 0, optional=True)
        fields.integer("min_tokens", 0, self.max_tokens)
        fields.integer("logprobs", -1, optional=True)
        fields.integer("prompt_logprobs", -1, optional=True)
        fields.flag("ignore_eos", "detokenize", "skip_special_tokens", "spaces_between_special_tokens")
        fields.flag("include_stop_str_in_output")
        fields.instance("output_kind", RequestOutputKind, "a RequestOutputKind")
        if self.seed == -1:
            self.seed = None

        self.stop = _stop_strings(fields, self.stop)
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need text, so they cannot go with detokenize=False", "stop")
        self.stop_token_ids = _token_ids(fields, "stop_token_ids", self.stop_token_ids) or []
        self.allowed_token_ids = _token_ids(fields, "allowed_token_ids", self.allowed_token_ids)
        if self.allowed_token_ids == []:
            raise fields.refuse("allowed_token_ids", "None or at least one token id", [])
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(fields, self.logit_bias)
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                raise InvalidRequestError("give structured_outputs or guided_decoding, not both", "guided_decoding")
            self.structured_outputs = _structure(fields, "guided_decoding", self.guided_decoding)
            self.guided_decoding = None
        elif self.structured_outputs is not None:
            self.structured_outputs = _structure(fields, "structured_outputs", self.structured_outputs)

    def clone(self) -> "SamplingParams":
        """Return an independent copy."""
        return copy.deepcopy(self)


@refusing({"normalize": (), "task": ("embed", "classify", "score")}, InvalidRequestError)
@dataclass(kw_only=True)
class PoolingParams:
    """How to embed, classify or score. docs/python-api.md describes each field."""

    use_activation: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None

    def __post_init__(self) -> None:
        fields = Fields(self, InvalidRequestError)
        fields.flag("use_activation", optional=True)
        fields.integer("dimensions", 1, optional=True)
        fields.instance("prompt_name", str, "a string", optional=True)


def _stop_strings(fields: Fields, stop: object) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple | set) or not all(isinstance(each, str) and each for each in strings):
        raise fields.refuse("stop", "a non-empty string or a list of them", stop)
    return list(strings)


def _token_ids(fields: Fields, name: str, ids: object) -> list[int] | None:
    if ids is None:
        return None
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes | Mapping) else None
    if listed is None or not all(is_integer(each) and each >= 0 for each in listed):
        raise fields.refuse(name, "a list of token ids", ids)
    return [int(each) for each in listed]


def _structure(fields: Fields, name: str, given: object) -> StructuredOutputsParams:
    """Return a checked copy. A dict will do, since JSON has nothing else."""
    if isinstance(given, StructuredOutputsParams):
        return replace(given)
    if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
        return StructuredOutputsParams(**given)
    raise fields.refuse(name, "a StructuredOutputsParams", given)


def _logit_bias(fields: Fields, biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise fields.refuse("logit_bias", "a mapping from token id to bias", biases)
    checked = {}
    for key, bias in biases.items():
        # JSON has only string keys.
        token_id = int(key) if isinstance(key, str) and re.fullmatch(r"[0-9]{1,18}", key) else key
        if not is_integer(token_id) or token_id < 0:
            raise fields.refuse("logit_bias", "keyed by token ids", key)
        if not is_real(bias):
            raise fields.refuse("logit_bias", "a mapping to numbers", bias)
        checked[int(token_id)] = float(max(-_MOST_BIAS, min(_MOST_BIAS, bias)))
    return checked
