"""Cuts a tokenised text, or a pair of texts, as the tokenizers library's `longest_first` does."""

from collections.abc import Sequence


def kept_places(is_special: Sequence[int], first_length: int | None, max_length: int, side: str) -> list[int]:
    """Return the places of the tokens that stay. The special tokens that frame the texts always do.

    `first_length` is that of a pair's first text, or None for a single text.
    """
    special = [place for place, flag in enumerate(is_special) if flag]
    plain = [place for place, flag in enumerate(is_special) if not flag]
    room = max(0, max_length - len(special))
    texts = [plain] if first_length is None else [plain[:first_length], plain[first_length:]]
    kept = special
    # The shorter text may take half the room, and the longer takes the rest.
    for index, places in enumerate(sorted(texts, key=len)):
        count = min(len(places), room // (len(texts) - index))
        kept += places[len(places) - count :] if side == "left" else places[:count]
        room -= count
    return sorted(kept)
