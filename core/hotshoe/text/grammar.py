"""Structured output: which tokens may come next under a schema, a pattern or a grammar. llguidance does the parsing."""

import copy
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotshoe._types.errors import InvalidRequestError, one_line
from hotshoe._types.params import StructuredOutputsParams
from hotshoe.text.schemas import enforceable
from hotshoe.text.tokenizer import Tokenizer

MOST_GRAMMAR_CHARACTERS = 1 << 20
MOST_SCHEMA_OBJECTS = 8192
MOST_GRAMMAR_RULES = 1024
MOST_COMPILING_SECONDS = 20.0
# llguidance cannot be interrupted, so a compilation that is given up keeps its place until it ends.
_COMPILATIONS_AT_ONCE = 4
# Of processor time. A usual mask takes under 2 ms, but some of a text's first take far longer.
_SECONDS_PER_MASK = 0.002
_SECONDS_IN_RESERVE = 0.02
_RULE = re.compile(r"^[ \t]*[^\s\"/|:][^:\n]*:", re.MULTILINE)
# The compiler recurses along references, and no exception can be caught once it overruns its stack. So it gets one
# that holds the longest chain within those limits several times over. What it does not use takes no memory.
_COMPILER_STACK_BYTES = 256 << 20
_setting_stack_size = threading.Lock()
_LONGEST_REASON = 400
_OWN_EOS = "<|end of grammar|>"
# Models that are kept from saying what they want often pad with whitespace for ever.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,64}"


class GrammarError(Exception):
    """A grammar is not valid, or the parser gave up, as it does when one step takes too much work."""


class Allowance:
    """The processor time that one grammar's masks may still take between steps, where every request waits for them.

    llguidance's own limits let the time for an ambiguous grammar grow with the text, to seconds.
    """

    def __init__(self) -> None:
        self._seconds = _SECONDS_IN_RESERVE
        self.recent_seconds = 0.0
        """A moving average of a mask's time."""

    @property
    def is_overdrawn(self) -> bool:
        return self._seconds < 0

    @contextmanager
    def for_one_mask(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        spent = time.thread_time() - start
        self.recent_seconds += (spent - self.recent_seconds) / 4
        # Requests with one grammar share this, so one's debt must not burden the others for long.
        self._seconds = min(max(self._seconds + _SECONDS_PER_MASK - spent, -_SECONDS_IN_RESERVE), _SECONDS_IN_RESERVE)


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

    def allows(self, token_id: int) -> bool:
        return token_id < self._own_eos and bool(self._parser.validate_tokens([token_id]))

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
    """Compiles grammars for one model's vocabulary.

    It is safe to use from several threads, and costs nothing until the first grammar comes.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: Any = None
        self._reading = threading.Lock()
        self._places = threading.Semaphore(_COMPILATIONS_AT_ONCE)

    def compile(self, definition: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._read_vocabulary()
        limits = LLParserLimits(verbose_errors=False)
        try:
            parser = self._in_time(partial(LLMatcher, vocabulary, definition, log_level=0, limits=limits))
        except ValueError as error:
            raise GrammarError(_brief(str(error))) from None
        if parser.is_error():
            raise GrammarError(_brief(parser.get_error()))
        return Matcher(parser, self._vocab_size, vocabulary.eos_token)

    def _in_time(self, work: Callable[[], Any]) -> Any:
        limit = f"{MOST_COMPILING_SECONDS:g} s"
        if not self._places.acquire(timeout=MOST_COMPILING_SECONDS):
            raise GrammarError(f"other grammars kept the compiler busy for {limit}; try again later")
        outcome = _on_a_deep_stack(work)
        outcome.add_done_callback(lambda _: self._places.release())
        if not wait([outcome], MOST_COMPILING_SECONDS).done:
            raise GrammarError(f"compiling it takes more than {limit}")
        return outcome.result()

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


def definition_of(params: StructuredOutputsParams) -> str:
    """Return the grammar in llguidance's own terms."""
    try:
        return _definition(params)
    except (ValueError, TypeError, RecursionError) as error:
        raise GrammarError(_brief(str(error))) from None


def _definition(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if params.regex is not None:
        return grammar_from("regex", _within_limit(params.regex))
    if params.grammar is not None:
        _require_at_most(MOST_GRAMMAR_RULES, len(_RULE.findall(_within_limit(params.grammar))), "rules")
        _require_at_most(MOST_SCHEMA_OBJECTS, params.grammar.count("{"), "braces")
        return grammar_from("grammar", params.grammar)
    if params.choice is not None:
        # As one terminal, since the parser takes only so many alternatives in a rule.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return grammar_from("lark", _within_limit(f"start: CHOICE\nCHOICE: {choices}"))
    schema = {"type": "object"} if params.json_object else params.json
    if not isinstance(schema, str):
        schema = json.dumps(schema, allow_nan=False)
    text = _within_limit(schema)
    _require_at_most(MOST_SCHEMA_OBJECTS, text.count("{"), "objects")
    text = json.dumps(enforceable(json.loads(text)), allow_nan=False)
    if params.disable_any_whitespace:
        return LLMatcher.grammar_from_json_schema(text, {"whitespace_flexible": False})
    pattern = _within_limit(params.whitespace_pattern or _WHITESPACE)
    return LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": pattern})


def _within_limit(text: str) -> str:
    _require_at_most(MOST_GRAMMAR_CHARACTERS, len(text), "characters")
    return text


def _require_at_most(limit: int, count: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count} {things}, and the limit is {limit}")


def _on_a_deep_stack(work: Callable[[], Any]) -> Future[Any]:
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # a panic in Rust is no Exception
            outcome.set_exception(error)

    with _setting_stack_size:  # Python has one setting for all new threads
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            threading.Thread(target=run, name="hotshoe-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome


def _brief(reason: str) -> str:
    line = " ".join(reason.split())
    return line if len(line) <= _LONGEST_REASON else f"{line[:_LONGEST_REASON]}..."
