"""Structured output: which tokens may come next under a schema, a pattern or a grammar. llguidance does the parsing."""

import copy
import json
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotshoe._errors import InvalidRequestError, one_line
from hotshoe._params import StructuredOutputsParams
from hotshoe.text.tokenizer import Tokenizer

MOST_GRAMMAR_CHARACTERS = 1 << 20
_LONGEST_REASON = 400
_OWN_EOS = "<|end of grammar|>"
# Models that are kept from saying what they want often pad with whitespace for ever.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,64}"


class GrammarError(Exception):
    """The parser gave up, as it does when one step takes too much work."""


class Matcher:
    """Follows one text through a grammar."""

    def __init__(self, parser: Any, vocab_size: int, own_eos: int) -> None:
        self._parser = parser
        self._own_eos = own_eos
        self._vocab_size = vocab_size

    def copy(self) -> "Matcher":
        return Matcher(self._parser.deep_copy(), self._vocab_size, self._own_eos)

    def advance(self, token_id: int) -> None:
        self._parser.consume_token(token_id)
        self._check()

    def rewind(self, tokens: int) -> None:
        self._parser.rollback(tokens)
        self._check()

    def choices(self) -> tuple[NDArray[np.bool_], bool]:
        """Return a mask of the tokens that may come next, and whether the text may end here instead."""
        bits = np.frombuffer(self._parser.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._own_eos :] = False  # a model's vocabulary may be padded beyond its tokenizer's
        return mask, self._parser.is_accepting()

    def _check(self) -> None:
        if self._parser.is_error():
            raise GrammarError(_brief(self._parser.get_error()))


class GrammarCompiler:
    """Safe to use from several threads. It costs nothing until the first grammar comes."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: Any = None
        self._reading = threading.Lock()

    def compile(self, params: StructuredOutputsParams) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._read_vocabulary()
        try:
            parser = LLMatcher(
                vocabulary, _definition(params), log_level=0, limits=LLParserLimits(verbose_errors=False)
            )
            reason = parser.get_error()
        except (ValueError, TypeError, RecursionError) as error:
            reason = str(error)
        if reason:
            raise refuse(params, _brief(reason))
        return Matcher(parser, self._vocab_size, vocabulary.eos_token)

    def _read_vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        with self._reading:
            if self._vocabulary is None:
                try:
                    backend = copy.copy(self._tokenizer.transformers.backend_tokenizer)
                    backend.no_padding()
                    backend.no_truncation()
                    # When a text may end is the engine's business, so the parser gets an EOS that no model has.
                    backend.add_special_tokens([_OWN_EOS])
                    self._vocabulary = LLTokenizer(backend.to_str(), eos_token=backend.token_to_id(_OWN_EOS))
                except (AttributeError, ValueError) as error:
                    reason = f"structured_outputs cannot work with this model's tokenizer: {_brief(one_line(error))}"
                    raise InvalidRequestError(reason, "structured_outputs") from None
        return self._vocabulary


def refuse(params: StructuredOutputsParams, reason: str) -> InvalidRequestError:
    (kind,) = params._kinds()
    return InvalidRequestError(f"structured_outputs.{kind} cannot be used: {reason}", f"structured_outputs.{kind}")


def _definition(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if params.regex is not None:
        return grammar_from("regex", _within_limit(params.regex))
    if params.grammar is not None:
        return grammar_from("grammar", _within_limit(params.grammar))
    if params.choice is not None:
        # As one terminal, since the parser takes only so many alternatives in a rule.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return grammar_from("lark", _within_limit(f"start: CHOICE\nCHOICE: {choices}"))
    schema = {"type": "object"} if params.json_object else params.json
    text = _within_limit(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    if params.disable_any_whitespace:
        return LLMatcher.grammar_from_json_schema(text, {"whitespace_flexible": False})
    pattern = _within_limit(params.whitespace_pattern or _WHITESPACE)
    return LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": pattern})


def _within_limit(text: str) -> str:
    if len(text) > MOST_GRAMMAR_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MOST_GRAMMAR_CHARACTERS}")
    return text


def _brief(reason: str) -> str:
    line = " ".join(reason.split())
    return line if len(line) <= _LONGEST_REASON else f"{line[:_LONGEST_REASON]}..."
