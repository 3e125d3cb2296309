"""Which adapters a step may use, and which slot of the device holds each. It needs no tensor library.

An adapter's weights travel with the first step that needs them, so ranks and replicas keep no record of adapters.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hotshoe.plugin._steps import Floats, StepLora

NO_ADAPTER = -1


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter on the host. Requests hold theirs, so it lasts as long as any needs it."""

    key: bytes
    """A digest of the matrices. Adapters with equal keys share a slot and cached prefixes, and no others do."""
    matrices: Mapping[str, tuple[Floats, Floats]]


class AdapterQuota:
    """Lets the first `most` adapters that ask into a step."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._keys: set[bytes] = set()

    def takes(self, adapter: Adapter | None) -> bool:
        if adapter is None:
            return True
        if len(self._keys) < self._most:
            self._keys.add(adapter.key)
        return adapter.key in self._keys


class AdapterSlots:
    """Remembers what the device's slots hold. Make a new one after a failed step."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        """The least recently used first."""

    def place(self, adapters: Sequence[Adapter | None], lengths: Sequence[int]) -> StepLora | None:
        """Give slots to the adapters of a step's sequences, which have these numbers of tokens in it."""
        needed = {adapter.key: adapter for adapter in adapters if adapter}
        if not needed:
            return None
        assert len(needed) <= self._count
        for key in needed:
            if key in self._slots:
                self._slots.move_to_end(key)
        loads = {}
        for key, adapter in needed.items():
            if key not in self._slots:
                slot = len(self._slots) if len(self._slots) < self._count else self._slots.popitem(last=False)[1]
                self._slots[key] = slot
                loads[slot] = adapter.matrices
        slots = np.array([self._slots[adapter.key] if adapter else NO_ADAPTER for adapter in adapters], np.int32)
        return StepLora(slots=slots.repeat(lengths), loads=loads)
