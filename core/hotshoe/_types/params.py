"""The options of one request, with vLLM's names. Whatever depends on the model is checked on admission."""

import copy
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hotshoe._types import vllm_compat
from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.options import Integer, Real, Strings, Switch, Text, TokenBiases, TokenIds, check_options, option
from hotshoe._util.validation import Fields, refusing


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    """Everything so far."""
    DELTA = 1
    """What is new since the previous output."""
    FINAL_ONLY = 2
    """Everything, once, at the end."""


_STRUCTURES = ("json", "regex", "choice", "grammar", "json_object")


def _structure_error(message: str, name: str) -> InvalidRequestError:
    return InvalidRequestError(f"structured_outputs: {message}", f"structured_outputs.{name}")


@refusing(vllm_compat.STRUCTURED_OUTPUTS_PARAMS, _structure_error)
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


@refusing(vllm_compat.SAMPLING_PARAMS, InvalidRequestError)
@dataclass(kw_only=True)
class SamplingParams:
    """The options of a generation request. docs/python-api.md describes each field."""

    n: int = option(1, Integer(1, 16384), "Samples per prompt. More than one implies --json.", flag="report")
    presence_penalty: float = option(0.0, Real(-2, 2), "Subtracted from tokens already generated.", server_default=True)
    frequency_penalty: float = option(
        0.0, Real(-2, 2), "Subtracted for each time a token was generated.", server_default=True
    )
    repetition_penalty: float = option(
        1.0, Real(1e-6, 1e6), "Above 1 discourages tokens of the prompt and the output.", server_default=True
    )
    temperature: float = option(1.0, Real(0, 2), "0 is greedy.", server_default=True)
    top_p: float = option(
        1.0,
        Real(0, 1, above_low=True),
        "Keep the likeliest tokens that add up to this probability.",
        server_default=True,
    )
    top_k: int = option(0, Integer(-1), "Keep this many of the likeliest tokens.", server_default=True)
    min_p: float = option(
        0.0, Real(0, 1), "Keep tokens at least this likely, relative to the likeliest.", server_default=True
    )
    seed: int | None = option(None, Integer(-(2**63), 2**63 - 1), "Makes sampling repeatable.")
    stop: str | Sequence[str] | None = option(
        None, Strings(non_empty=True), "Stop at this text. May be given several times."
    )
    stop_token_ids: Sequence[int] | None = option(None, TokenIds(), "Stop at these tokens.", flag=None)
    ignore_eos: bool = option(False, Switch(), "Go on past the model's end of text.")
    max_tokens: int | None = option(16, Integer(0), "The most tokens to generate.", server_default=True)
    min_tokens: int = option(0, Integer(0), "Do not stop before this many.")
    # Chat and completion requests each have a `logprobs` of their own.
    logprobs: int | None = option(
        None,
        Integer(-1),
        "Report each token's logprob and this many alternatives. Implies --json.",
        flag="report",
        in_requests=False,
    )
    prompt_logprobs: int | None = option(
        None, Integer(-1), "The same for the prompt's tokens. Implies --json.", flag="report"
    )
    detokenize: bool = option(True, Switch(), "Give text as well as token ids.", flag=None, in_requests=False)
    skip_special_tokens: bool = option(True, Switch(), "Leave special tokens out of the text.", flag=None)
    spaces_between_special_tokens: bool = option(True, Switch(), "Put spaces between special tokens.", flag=None)
    include_stop_str_in_output: bool = option(False, Switch(), "Keep the stop string in the text.", flag=None)
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: Mapping[int, float] | None = option(None, TokenBiases(100), "Added to these tokens' logits.", flag=None)
    allowed_token_ids: Sequence[int] | None = option(None, TokenIds(), "Sample only from these tokens.", flag=None)
    bad_words: Sequence[str] | None = option(
        None, Strings(non_empty=True), "Never generate the tokens of these words.", flag=None
    )
    thinking_token_budget: int | None = option(None, Integer(0), "End the reasoning after this many tokens.", flag=None)
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """The older name of `structured_outputs`, to which its value moves."""

    def __post_init__(self) -> None:
        fields = Fields(self, InvalidRequestError)
        check_options(SamplingParams, fields)
        fields.integer("min_tokens", 0, self.max_tokens)
        fields.instance("output_kind", RequestOutputKind, "a RequestOutputKind")
        if self.seed == -1:
            self.seed = None

        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need text, so they cannot go with detokenize=False", "stop")
        if self.allowed_token_ids == []:
            raise fields.refuse("allowed_token_ids", "None or at least one token id", [])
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


@refusing(vllm_compat.POOLING_PARAMS, InvalidRequestError)
@dataclass(kw_only=True)
class PoolingParams:
    """The options of a request to embed, classify or score. docs/python-api.md describes each field."""

    use_activation: bool | None = option(None, Switch(), "Normalise to unit length. Default: as the model declares.")
    dimensions: int | None = option(None, Integer(1), "Shorten the embeddings of a Matryoshka model.")
    prompt_name: str | None = option(
        None, Text(), "Put one of the model's own prompts, such as query, before each text."
    )

    def __post_init__(self) -> None:
        check_options(PoolingParams, Fields(self, InvalidRequestError))


def _structure(fields: Fields, name: str, given: object) -> StructuredOutputsParams:
    """Return a checked copy. A dict will do, since JSON has nothing else."""
    if isinstance(given, StructuredOutputsParams):
        return replace(given)
    if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
        return StructuredOutputsParams(**given)
    raise fields.refuse(name, "a StructuredOutputsParams", given)
