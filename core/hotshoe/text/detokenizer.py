"""Turns tokens into text as they arrive, never splitting a character."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from hotshoe.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
# For each token seen so far, its text if it is plain, and "" if not.
_plain_texts: WeakKeyDictionary[Tokenizer, dict[int, str]] = WeakKeyDictionary()


class Detokenizer:
    """The incremental detokenizer of one sequence.

    A token's text depends on what precedes it, so each is decoded together with the last whole piece.

    Most tokens are plain: whole characters that read the same after any other plain token. Those are looked up.
    """

    __slots__ = (
        "_after_plain",
        "_emitted",
        "_joins_added",
        "_looked_up",
        "_piece_start",
        "_plain",
        "_skipped",
        "_tokenizer",
        "_window",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        skip_special: bool,
        space_special: bool = True,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        """The special tokens in `kept` are never skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        if kept:
            self._skipped -= kept
        self._joins_added = not (skip_special or space_special)
        # Some decoders drop the space before a text's first word, but this text follows the prompt's.
        self._window = [] if self._skipped.issuperset(prompt) else list(tokenizer.anchor)
        self._piece_start = len(self._window)
        self._emitted = len(tokenizer.decode(self._window))
        self._plain = _plain_texts.setdefault(tokenizer, {})
        self._after_plain = bool(self._window)
        self._looked_up: int | None = None
        """The latest token, if it is not in the window."""

    def push(self, token_id: int) -> str:
        """Return the text that this token completes, which may be none."""
        plain = self._plain.get(token_id)
        if plain is None:
            plain = self._plain[token_id] = _plain_text(self._tokenizer, token_id)
        if plain and self._after_plain:
            self._looked_up = token_id
            return plain
        if token_id in self._skipped:
            return ""
        if self._looked_up is not None:
            self._keep([self._looked_up])
        window = self._window
        added = self._tokenizer.added_ids
        unspaced = self._joins_added and token_id in added and bool(window) and window[-1] in added
        window.append(token_id)
        text = self._tokenizer.decode(window)
        # Trailing replacement characters may be the first bytes of a character that is still arriving.
        settled = text.rstrip(_REPLACEMENT)
        new = settled[self._emitted :]
        self._emitted += len(new)
        if new and settled == text:
            self._keep(window[self._piece_start :])
        self._after_plain = bool(plain) and settled == text and len(self._window) == 1
        return self._tokenizer.decode([token_id]) if unspaced else new

    def flush(self) -> str:
        """Return what is still held, once no more tokens will come."""
        rest = self._tokenizer.decode(self._window)[self._emitted :]
        self._emitted += len(rest)
        return rest

    def _keep(self, piece: list[int]) -> None:
        self._window = piece
        self._piece_start = len(piece)
        self._looked_up = None
        self._emitted = len(self._tokenizer.decode(piece))


def _plain_text(tokenizer: Tokenizer, token_id: int) -> str:
    text = tokenizer.token_text(token_id)
    anchor = tokenizer.anchor
    if token_id in tokenizer.added_ids or _REPLACEMENT in text:
        return ""
    reads_the_same_twice = tokenizer.decode([*anchor, token_id, token_id]) == tokenizer.decode(anchor) + 2 * text
    return text if reads_the_same_twice else ""
