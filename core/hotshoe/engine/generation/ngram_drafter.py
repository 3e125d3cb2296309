"""Speculation without a second model: where a text's last tokens have occurred before, guess what followed then."""

from hotshoe._types.speculative_config import SpeculativeConfig

# How often a match of 1, 2-3, 4-7, 8-15 and more tokens is expected to go on, until the text has shown otherwise.
_PRIOR_ODDS = (0.15, 0.3, 0.55, 0.75, 0.9)
_LONG_MATCH = 2 ** (len(_PRIOR_ODDS) - 1)
_LEARNING_RATE = 0.1


class NgramDrafter:
    """Drafts tokens for one sequence by n-gram lookup in its own text.

    It searches only when its match has ended, and learns from every token how far to trust a match, whether or not it
    drafted that token.
    """

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config
        self._text = ""  # a character for each token, so that a search is one call and needs no index
        self._source = 0
        self._matched = 0
        """The text ends with the same `_matched` tokens that precede `_source`."""
        self._odds = list(_PRIOR_ODDS)

    def draft(self, tokens: list[int], least_odds: float) -> list[int]:
        """Guess the next tokens, as far as the odds that all of them are right exceed `least_odds`."""
        self._catch_up(tokens)
        if not self._matched:
            self._search()
        if not self._matched:
            return []
        draft: list[int] = []
        odds = 1.0
        period = len(tokens) - self._source
        for ahead in range(self._config.num_speculative_tokens):
            odds *= self._odds[_grade(self._matched + ahead)]
            if odds <= least_odds:
                break
            draft.append(tokens[self._source + ahead % period])  # a match that reaches the end is a loop
        return draft

    def _catch_up(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for token in new:
            if not self._matched:
                break
            right = token == tokens[self._source]
            grade = _grade(self._matched)
            self._odds[grade] += (right - self._odds[grade]) * _LEARNING_RATE
            self._source += 1
            self._matched = self._matched + 1 if right else 0

    def _search(self) -> None:
        """Find the latest of the longest matches."""
        text = self._text
        end = len(self._text) - 1
        matched = 0
        for length in range(self._config.prompt_lookup_min, self._config.prompt_lookup_max + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length
            matched = length
        while 0 < matched < min(end, _LONG_MATCH) and text[end - matched - 1] == text[-matched - 1]:
            matched += 1
        self._source = end
        self._matched = matched


def least_odds(sequences: int, cheap_tokens: int) -> float:
    """Say how likely a drafted token must be to pay for its place in a step of so many sequences.

    A step takes about `cheap_tokens + sequences` units of time and yields `sequences` tokens. One more unit has to
    yield as much as the others do.
    """
    return sequences / (cheap_tokens + sequences)


def _grade(matched: int) -> int:
    return min(matched, _LONG_MATCH).bit_length() - 1
