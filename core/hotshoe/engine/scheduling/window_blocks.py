"""The blocks of layers that see only a window of tokens, and so can give back those behind it."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from hotshoe._util.arithmetic import ceil_div
from hotshoe.engine.scheduling.block_pool import BlockPool
from hotshoe.engine.scheduling.sequence import TokenSequence


class WindowGroups(NamedTuple):
    """How many cache groups a model has beside the one that holds whole contexts, and their widest window."""

    groups: int
    window: int

    def most_blocks(self, length: int, step_tokens: int, block_size: int) -> int:
        """Bound the blocks that a sequence of this length needs in these groups at any one time."""
        in_reach = ceil_div(self.window, block_size) + ceil_div(step_tokens, block_size) + 1
        return self.groups * min(ceil_div(length, block_size), in_reach)


NO_WINDOWS = WindowGroups(groups=0, window=0)


class WindowBlocks:
    """Keeps each sequence's `window_blocks`, out of the same pool as its other blocks.

    For each block of tokens they list one block of each group. Those before `window_start` have been given back.
    """

    def __init__(self, layout: WindowGroups, pool: BlockPool, block_size: int) -> None:
        self._groups = layout.groups
        self._window = layout.window
        self._pool = pool
        self._block_size = block_size

    def in_use(self, sequence: TokenSequence) -> list[int]:
        """List the written blocks that its next token will read."""
        span = self.in_window(sequence.computed)
        return sequence.window_blocks[span.start * self._groups : span.stop * self._groups].tolist()

    def in_window(self, length: int) -> range:
        """Say which blocks of a sequence's first `length` tokens the next token can see."""
        return range(max(0, length + 1 - self._window) // self._block_size, ceil_div(length, self._block_size))

    def start(self, sequence: TokenSequence, blocks: Sequence[int]) -> None:
        """Give a sequence the blocks that are in its window."""
        sequence.window_start = self.in_window(sequence.computed).start
        sequence.window_blocks = array("i", [0] * (sequence.window_start * self._groups) + list(blocks))

    def missing(self, sequence: TokenSequence, length: int) -> int:
        return max(0, ceil_div(length, self._block_size) * self._groups - len(sequence.window_blocks))

    def slide(self, sequence: TokenSequence, *, keep_unpublished: bool) -> None:
        """Give back the blocks behind the window. No step that is being planned may hold the sequence yet."""
        start = self.in_window(sequence.computed).start
        if keep_unpublished:
            start = min(start, sequence.published)
        if start > sequence.window_start:
            self._pool.release(sequence.window_blocks[sequence.window_start * self._groups : start * self._groups])
            sequence.window_start = start

    def release(self, sequence: TokenSequence) -> None:
        self._pool.release(sequence.window_blocks[sequence.window_start * self._groups :])
        sequence.window_blocks = array("i")
        sequence.window_start = 0

    def publish(self, sequence: TokenSequence, full_blocks: int) -> None:
        first = max(sequence.published, sequence.window_start)
        keys = self.keys(sequence.prefixes[first:full_blocks])
        for block, key in zip(sequence.window_blocks[first * self._groups :], keys, strict=False):
            self._pool.publish(block, key)

    def cached_blocks(self, prefixes: Sequence[bytes]) -> int:
        """Say how many of these blocks lie before the last place whose whole window is in the prefix cache."""
        count = len(prefixes)
        index = count - 1
        while index >= self.in_window(count * self._block_size).start:
            if len(self._pool.match(self.keys([prefixes[index]]))) < self._groups:
                count = index
            index -= 1
        return count

    def cached_window(self, prefixes: Sequence[bytes]) -> list[int]:
        """Return the cached blocks of the window that follows these prefixes."""
        return self._pool.match(self.keys(prefixes[self.in_window(len(prefixes) * self._block_size).start :]))

    def keys(self, prefixes: Sequence[bytes]) -> list[bytes]:
        """Return what the groups' blocks for these prefixes are known by in the pool."""
        return [prefix + bytes([group]) for prefix in prefixes for group in range(self._groups)]
