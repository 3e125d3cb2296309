"""What the scheduler knows about one stream of tokens."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from hotshoe.engine.lora.slots import Adapter
from hotshoe.engine.scheduling.share import COMMON_SHARE


class PlacedImage(NamedTuple):
    """A piece of an image, and the placeholder tokens that its features replace."""

    places: Sequence[int]
    """The position of each feature's placeholder."""
    key: bytes
    pixels: Any
    inputs: Mapping[str, Any]
    position_shifts: Any = None
    """As in `ProcessedImage`, with those of earlier images added."""
    unbroken: Sequence[range] = ()
    """Positions that attend to each other in both directions, so that a chunk must not end among them."""

    @property
    def start(self) -> int:
        return self.places[0]

    @property
    def end(self) -> int:
        return self.places[-1] + 1


class TokenSequence:
    """A prompt and the tokens generated after it, with the KV cache blocks that hold them."""

    # Every step reads these for every sequence, and Python slows down on objects with over 30 attributes in a dict.
    __slots__ = (
        "adapter",
        "awaited",
        "blocks",
        "cache_salt",
        "cached_tokens",
        "computed",
        "draft",
        "host_blocks",
        "images",
        "last_sample",
        "max_length",
        "prefixes",
        "prompt_length",
        "published",
        "reuses_cache",
        "runs_ahead",
        "share",
        "suspect",
        "tokens",
        "window_blocks",
        "window_start",
    )

    def __init__(
        self, prompt: list[int], max_length: int, *, reuses_cache: bool = True, runs_ahead: bool = True
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.max_length = max_length
        """The length at which it ends at the latest."""
        self.reuses_cache = reuses_cache
        self.runs_ahead = runs_ahead
        """Whether its next step can be prepared before the host has seen its last token."""
        self.share = COMMON_SHARE
        self.cache_salt = b""
        """Only sequences with the same salt share cached blocks."""
        self.adapter: Adapter | None = None
        self.images: Sequence[PlacedImage] = ()
        self.draft: list[int] = []
        """A guess at the tokens that follow `tokens`, which a step with room to spare will check."""

        # The rest belongs to the scheduler.
        self.computed = 0
        """How many tokens are in the cache, counting steps in flight."""
        self.awaited = 0
        """How many tokens steps in flight are sampling for it."""
        self.last_sample = 0
        """Its index among the samples of the latest step that sampled for it."""
        self.cached_tokens: int | None = None
        """How many tokens it found in the prefix cache when it was first admitted."""
        self.blocks = array("i")
        self.window_blocks = array("i")
        self.window_start = 0
        """See `WindowBlocks`."""
        self.host_blocks: list[int] = []
        self.prefixes: list[bytes] = []
        self.published = 0
        """How many of its blocks have been offered to the prefix cache."""
        self.suspect = False
        """It was in a step that failed, so it runs alone until it has produced a token."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    def is_worth_waiting_for(self, other: "TokenSequence") -> bool:
        """Say whether `other` should wait to reuse this one's prefix. Not for another call's far longer prompt."""
        return self.share is other.share or self.length - self.computed <= 2 * other.length

    def hash_full_blocks(self, block_size: int) -> None:
        """Extend `prefixes`, whose entry i identifies all the tokens up to the end of block i."""
        for index in range(len(self.prefixes), len(self.tokens) // block_size):
            start = index * block_size
            end = (index + 1) * block_size
            block = array("i", self.tokens[start:end]).tobytes()
            for image in self.images:  # their placeholders are all alike
                if start <= image.start < end:
                    block += image.start.to_bytes(4, "little") + image.key
            parent = self.prefixes[-1] if index else self._root_prefix()
            self.prefixes.append(hashlib.sha256(parent + block).digest())

    def _root_prefix(self) -> bytes:
        """What comes before the first block. No block's hash can stand for it, since those are SHA-256."""
        if self.adapter is None:
            return self.cache_salt
        return hashlib.blake2b(self.adapter.key + self.cache_salt, digest_size=32, person=b"adapter").digest()


SequenceT = TypeVar("SequenceT", bound=TokenSequence)


class Chunk(Generic[SequenceT]):
    """The tokens of one sequence that a step computes."""

    __slots__ = ("carried_sample", "draft", "end", "sample", "sequence", "start", "state_source", "state_targets")

    # Set only for a recurrent model.
    state_source: int
    """The slot that holds the state after `start` tokens."""
    state_targets: dict[int, int]
    """By the sequence's length, the slots that receive the states on the way."""

    def __init__(self, sequence: SequenceT, start: int, end: int, sample: int | None) -> None:
        self.sequence = sequence
        self.start = start
        self.end = end
        self.sample = sample
        """Its index among the step's samples, if it reaches the end of the sequence."""
        self.carried_sample = sequence.last_sample
        """Where the step before sampled its token, in case the host has not seen that yet."""
        self.draft: Sequence[int] = ()
        """Drafted tokens to compute from `end` on. Their samples follow `sample`."""


class Swap(NamedTuple):
    """A copy of KV cache blocks between the device and the host."""

    to_host: bool
    blocks: list[int]
    host_blocks: list[int]
    of_state: bool = False
    """Whether the numbers are those of recurrent states' slots instead."""
