"""Writes JSON a little at a time. One call of the serialiser holds the GIL, and its whole result is in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from pydantic_core import to_json

_ITEMS_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 18


class Repeated:
    """A list that stands in a reply many times, and is serialised once. `describe` gives each item's form in JSON."""

    def __init__(self, items: Sequence[Any], describe: Callable[[Any], object]) -> None:
        self._items = items
        self._describe = describe

    def described(self) -> list[object]:
        return list(map(self._describe, self._items))

    @cached_property
    def pieces(self) -> list[bytes]:
        return list(_in_slices(self._items, lambda items: list(map(self._describe, items))))


def serialised(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null", fallback=_plain)


def pieces_of(value: object) -> Iterator[bytes]:
    """Yield a value's JSON. An iterator stands for a list, and each of its items is made only when it is written."""
    if isinstance(value, Repeated):
        yield from value.pieces
    elif isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", serialised(str(key)))
            yield from pieces_of(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from pieces_of(item)
        yield b"]"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        yield from _in_slices(value, list)
    else:
        yield serialised(value)


def next_write(pieces: Iterable[bytes]) -> bytes:
    """Join enough pieces for one write to a socket. The result is empty once none are left."""
    taken = []
    size = 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= _BYTES_AT_ONCE:
            break
    return b"".join(taken)


def _in_slices(items: Sequence[Any], listed: Callable[[Sequence[Any]], list[Any]]) -> Iterator[bytes]:
    yield b"["
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        if start:
            yield b","
        yield serialised(listed(items[start : start + _ITEMS_AT_ONCE]))[1:-1]
    yield b"]"


def _plain(value: Any) -> object:
    if not isinstance(value, Repeated):
        raise TypeError(f"{type(value).__name__} has no form in JSON")
    return value.described()
