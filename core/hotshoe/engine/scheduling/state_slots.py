"""Which slots hold the recurrent states of sequences, and of saved prefixes.

A state cannot be cut back to an earlier token, as a KV cache can. So whatever may be wanted again is stored in a slot
of its own as the step passes it: the state after each drafted token, and after a few prefixes.
"""

from collections.abc import Sequence
from typing import Any

from hotshoe.engine.scheduling.block_pool import BlockPool
from hotshoe.engine.scheduling.sequence import Chunk, Swap, TokenSequence

NO_SLOT = 0
LEAST_SLOTS = 2
"""One to start from and one to work in."""

# A chat's next turn may lack the last few tokens of this prompt, such as those that open the model's reasoning.
_PROMPT_TAIL = 8


class _Holding:
    """The slots of one running sequence. It has a reference to each, and two if `current` is `working`."""

    __slots__ = ("current", "drafted", "latest_saved", "save_points", "unconfirmed", "working")

    def __init__(self, working: int) -> None:
        self.working = working
        """The slot that only it writes."""
        self.current = NO_SLOT
        """Where the state after its computed tokens is."""
        self.drafted: list[int] = []
        """The states after each drafted token that is being checked."""
        self.save_points: list[int] = []
        """The lengths within its prompt at which to save, until they are published."""
        self.unconfirmed: dict[int, int] = {}
        """By length, the states that it has saved since its last finite logits."""
        self.latest_saved: bytes | None = None
        """The prefix of the state that it last published past its save points."""


class StateSlots:
    """Hands out the slots of a recurrent model's states, beside the scheduler's blocks.

    Each running sequence has one to work in. It takes more for drafts and saved states only if they are to be had, and
    a saved state that nobody is reading is evicted like an idle block. States are saved at the ends of blocks:

    - near the end of a prompt, for the same prompt again and for a chat that drops the reply's reasoning;
    - where a prompt parts from cached blocks, since that shows a shared prefix such as a system prompt;
    - at the latest block of a reply, for the next turn and for a return from preemption.
    """

    def __init__(self, slots: int, host_slots: int, block_size: int, *, saves: bool) -> None:
        self.pool = BlockPool(1 + slots)
        self.pool.take(1)  # NO_SLOT
        self.host_pool = BlockPool(host_slots)
        self._block_size = block_size
        self._saves = saves
        self._holdings: dict[TokenSequence, _Holding] = {}
        self._swapped: dict[TokenSequence, list[int]] = {}

    def saved_blocks(self, prefixes: Sequence[bytes]) -> int:
        """Say how many of these blocks lie before the last saved state among them."""
        return next((count for count in range(len(prefixes), 0, -1) if self.pool.match([prefixes[count - 1]])), 0)

    def is_saving(self, waiting: TokenSequence, prefixes: Sequence[bytes], beyond: int) -> bool:
        """Say whether a running prompt is about to save its state after more than `beyond` of these blocks."""
        for sequence, holding in self._holdings.items():
            for length in holding.save_points:
                index = length // self._block_size - 1
                is_shared = beyond <= index < len(prefixes) and sequence.prefixes[index] == prefixes[index]
                if is_shared and sequence.is_worth_waiting_for(waiting):
                    return True
        return False

    def has_room(self, prefixes: Sequence[bytes]) -> bool:
        """Say whether a sequence could start from the state saved after these blocks."""
        return self.pool.has_room(1, self.pool.match(prefixes[-1:]))

    def admit(self, sequence: TokenSequence, cached_blocks: int) -> list[Swap]:
        """Start a sequence at its `computed` tokens. The KV cache has `cached_blocks` of its prompt, maybe more."""
        size = self._block_size
        host_slots = self._swapped.pop(sequence, [])
        saved = [] if host_slots else self.pool.match(sequence.prefixes[: sequence.computed // size][-1:])
        slots = self.pool.take(1, saved)
        assert slots is not None
        holding = self._holdings[sequence] = _Holding(slots[-1])
        if saved:
            holding.current = saved[0]
        if self._saves:
            near_end = (sequence.prompt_length - 1 - _PROMPT_TAIL) // size
            holding.save_points = sorted({size * n for n in (cached_blocks, near_end) if size * n > sequence.computed})
        if not host_slots:
            return []
        self._move_to(holding, holding.working)
        self.host_pool.release(host_slots)
        return [Swap(False, [holding.working], host_slots, of_state=True)]

    def swap_out(self, sequence: TokenSequence, slot: int) -> Swap:
        """Keep a released sequence's state, which is still in `slot`, on the host. There must be room."""
        host_slots = self.host_pool.take(1)
        assert host_slots is not None
        self._swapped[sequence] = host_slots
        return Swap(True, [slot], host_slots, of_state=True)

    def current_slot(self, sequence: TokenSequence) -> int:
        return self._holdings[sequence].current

    def route(self, chunks: Sequence[Chunk[Any]]) -> None:
        """Say where each chunk's state comes from and goes to. There must be a slot for each drafted token."""
        holdings = [self._holdings[chunk.sequence] for chunk in chunks]
        for chunk, holding in zip(chunks, holdings, strict=True):
            holding.drafted = self.pool.take(len(chunk.draft)) or []
            chunk.state_source = holding.current
            chunk.state_targets = dict(enumerate(holding.drafted, chunk.end + 1))
            chunk.state_targets[chunk.end] = holding.working
        for chunk, holding in zip(chunks, holdings, strict=True):
            for length in self._lengths_to_save(chunk, holding):
                if slots := self.pool.take(1):
                    chunk.state_targets[length] = holding.unconfirmed[length] = slots[0]
        # Only now are the sources let go, so that no row of this step writes a slot that another reads.
        for chunk, holding in zip(chunks, holdings, strict=True):
            self._move_to(holding, chunk.state_targets[chunk.end])

    def confirm(self, sequence: TokenSequence, length: int) -> None:
        """Publish the states that it has saved within its first `length` tokens, whose logits were finite."""
        holding = self._holdings[sequence]
        for saved_length in [each for each in holding.unconfirmed if each <= length]:
            slot = holding.unconfirmed.pop(saved_length)
            self._publish(sequence, holding, saved_length, slot)
            self.pool.release([slot])
        holding.save_points = []

    def accept(self, sequence: TokenSequence) -> None:
        """Move on to the state after the next drafted token."""
        holding = self._holdings[sequence]
        slot = holding.drafted.pop(0)
        self._move_to(holding, slot)
        if self._saves and sequence.computed % self._block_size == 0:
            self._publish(sequence, holding, sequence.computed, slot)
        self.pool.release([slot])

    def drop_drafts(self) -> None:
        """Free the states of drafted tokens that were not accepted."""
        for holding in self._holdings.values():
            self.pool.release(holding.drafted)
            holding.drafted = []

    def release(self, sequence: TokenSequence) -> None:
        self.host_pool.release(self._swapped.pop(sequence, []))
        if holding := self._holdings.pop(sequence, None):
            self._move_to(holding, NO_SLOT)
            self.pool.release([holding.working, *holding.drafted, *holding.unconfirmed.values()])

    def _lengths_to_save(self, chunk: Chunk[Any], holding: _Holding) -> list[int]:
        lengths = {length for length in holding.save_points if chunk.start < length <= chunk.end}
        last_block_end = chunk.end - chunk.end % self._block_size
        if self._saves and chunk.sample is not None and last_block_end > chunk.start:
            lengths.add(last_block_end)
        return sorted(lengths)

    def _publish(self, sequence: TokenSequence, holding: _Holding, length: int, slot: int) -> None:
        prefix = sequence.prefixes[length // self._block_size - 1]
        if self.pool.match([prefix]):
            return
        self.pool.publish(slot, prefix)
        if length not in holding.save_points:
            # It replaces the one before, or a long reply would evict every other saved state.
            if holding.latest_saved:
                self.pool.forget([holding.latest_saved])
            holding.latest_saved = prefix

    def _move_to(self, holding: _Holding, slot: int) -> None:
        if slot == holding.current:
            return
        if slot != NO_SLOT:
            self.pool.take(0, [slot])
        if holding.current != NO_SLOT:
            self.pool.release([holding.current])
        holding.current = slot
