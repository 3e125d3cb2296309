"""`bad_words`: the runs of tokens that a sequence may not complete."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from hotshoe.text.tokenizer import Tokenizer


class BadWords:
    """Bans the last token of each word, wherever the generated tokens end with all its others."""

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            for *others, last in _spellings(word, tokenizer):
                if last < vocab_size:
                    self._last_tokens[tuple(others)].append(last)
        self._lengths = {len(others) for others in self._last_tokens}
        self._longest = max(self._lengths, default=0)

    def remember(self, recent: tuple[int, ...], token_id: int) -> tuple[int, ...]:
        """Add a token to the latest ones, and keep as many as can matter."""
        return (*recent, token_id)[-self._longest :] if self._longest else ()

    def banned_after(self, recent: tuple[int, ...]) -> list[int]:
        banned: list[int] = []
        for length in self._lengths:
            if length <= len(recent):
                banned += self._last_tokens.get(recent[len(recent) - length :], ())
        return banned


def _spellings(word: str, tokenizer: Tokenizer) -> list[Sequence[int]]:
    """As in vLLM, a word after a space counts too, if the space only changes its first token."""
    bare = tokenizer.encode(word.lstrip(), add_special_tokens=False).token_ids
    spaced = tokenizer.encode(f" {word.lstrip()}", add_special_tokens=False).token_ids
    if not bare:
        return []
    return [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]
