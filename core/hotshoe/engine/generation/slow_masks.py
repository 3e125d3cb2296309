"""Computes slow grammars' masks beside the steps, so that only their own sequences wait for them."""

import threading
from collections import deque
from dataclasses import dataclass

from hotshoe.engine.generation.grammar_filter import GrammarFilter
from hotshoe.engine.scheduling.share import Share


@dataclass(eq=False)
class LateMask:
    """A token that a sequence has taken, and its filter has yet to."""

    filter: GrammarFilter
    token_id: int
    is_wanted: bool = True
    outcome: bool | BaseException | None = None
    """What `GrammarFilter.advance` returned or raised, once it has."""


class SlowMasks:
    """One thread, which lasts while there are masks to compute. Calls take turns on it, a mask at a time.

    llguidance releases the GIL, so the thread takes one core from the steps at most.
    """

    def __init__(self) -> None:
        self._turns: dict[Share, deque[LateMask]] = {}
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> "SlowMasks":
        """Each replica gets its own."""
        return SlowMasks()

    def add(self, share: Share, mask: LateMask) -> None:
        with self._lock:
            is_idle = not self._turns
            self._turns.setdefault(share, deque()).append(mask)
        if is_idle:
            # Not a daemon, since an interpreter that exits under native code may crash.
            threading.Thread(target=self._serve, name="hotshoe-masks", daemon=False).start()

    def _serve(self) -> None:
        has_more = True
        while has_more:
            with self._lock:
                share, masks = next(iter(self._turns.items()))
            _compute(masks[0])
            with self._lock:
                masks.popleft()
                del self._turns[share]
                if masks:
                    self._turns[share] = masks
                has_more = bool(self._turns)


def _compute(mask: LateMask) -> None:
    if mask.is_wanted:
        try:
            mask.outcome = mask.filter.advance(mask.token_id)
        except BaseException as error:  # a panic in Rust is no Exception
            mask.outcome = error
