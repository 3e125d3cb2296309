"""Block numbers and the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Hands out the blocks of the KV cache, and finds those that hold a cached prefix.

    Each block is in use (counted by references), idle (kept for its prefix), free, or never yet handed out.

    Free blocks go out before new ones, and new ones before an idle one is evicted. So memory is touched only as it is
    needed, and the pool costs nothing for blocks that it has not handed out.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self._handed_out = 0
        self._block_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._idle) + len(self._free) + self.size - self._handed_out

    def has_room(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(block in self._idle for block in shared) <= self.available

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Return the `shared` blocks followed by `count` others, or None, changing nothing, if there are too few."""
        if not self.has_room(count, shared):
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._next_unused() for _ in range(count))]
        for block in blocks:
            self._references[block] = self._references.get(block, 0) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end and what remains can still be matched.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                if block in self._prefix_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def match(self, prefixes: Iterable[bytes]) -> list[int]:
        """Return the blocks that hold these prefixes, up to the first that none holds."""
        blocks = []
        for prefix in prefixes:
            if prefix not in self._block_of:
                break
            blocks.append(self._block_of[prefix])
        return blocks

    def publish(self, block: int, prefix: bytes) -> None:
        """Offer a full block in use to later requests. Nobody may write to it again."""
        if prefix not in self._block_of:
            self._block_of[prefix] = block
            self._prefix_of[block] = prefix

    def forget(self, prefixes: Iterable[bytes] | None = None) -> None:
        """Withdraw these prefixes, or all of them."""
        for prefix in list(self._block_of) if prefixes is None else prefixes:
            if (block := self._block_of.pop(prefix, None)) is not None:
                del self._prefix_of[block]
                if block in self._idle:
                    del self._idle[block]
                    self._free.append(block)

    def _next_unused(self) -> int:
        if not self._free and self._handed_out < self.size:
            self._handed_out += 1
            return self._handed_out - 1
        if not self._free:
            self.forget([self._prefix_of[next(iter(self._idle))]])
        return self._free.pop()
