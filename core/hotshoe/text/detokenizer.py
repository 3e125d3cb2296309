"""Turns tokens into text as they arrive, never splitting a character."""

from collections.abc import Sequence

from hotshoe.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class Detokenizer:
    """A token's text depends on what precedes it, so each is decoded together with the last whole piece."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special: bool, space_special: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._joins_added = not (skip_special or space_special)
        # Some decoders drop the space before a text's first word, but this text follows the prompt's.
        self._window = [] if self._skipped.issuperset(prompt) else list(tokenizer.anchor)
        self._piece_start = len(self._window)
        self._emitted = len(tokenizer.decode(self._window))

    def push(self, token_id: int) -> str:
        """Return the text that this token completes, which may be none."""
        if token_id in self._skipped:
            return ""
        window, added = self._window, self._tokenizer.added_ids
        unspaced = self._joins_added and token_id in added and bool(window) and window[-1] in added
        window.append(token_id)
        text = self._tokenizer.decode(window)
        # Trailing replacement characters may be the first bytes of a character that is still arriving.
        settled = text.rstrip(_REPLACEMENT)
        new = settled[self._emitted :]
        self._emitted += len(new)
        if new and settled == text:
            self._window = window[self._piece_start :]
            self._piece_start = len(self._window)
            self._emitted = len(self._tokenizer.decode(self._window))
        return self._tokenizer.decode([token_id]) if unspaced else new

    def flush(self) -> str:
        """Return what is still held, once no more tokens will come."""
        rest = self._tokenizer.decode(self._window)[self._emitted :]
        self._emitted += len(rest)
        return rest
