from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from hotshoe.plugin import AttentionSpec, CacheSpec
from hotshoe.portable import PortableCache


class HpuCache(PortableCache):
    """Each layer is a pair of tensors, keys and values, of [slots, kv heads, head size].

    A step writes to the tensors themselves. Through a view, a graph compiler may copy a whole layer to write one slot.
    """

    spare_blocks = 1  # padding is really written, so it needs a place

    def __init__(self, spec: CacheSpec) -> None:
        super().__init__(replace(spec, layers=tuple(layer for layer in spec.layers for _ in ("keys", "values"))))
        self._slots: list[Tensor] = []

    def block_shape(self, layer: AttentionSpec) -> tuple[int, ...]:
        return (self.spec.block_size, layer.kv_heads, layer.head_size)

    def new_storage(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        self._slots.clear()
        self._slots += super().new_storage([(blocks * size, *slot) for blocks, size, *slot in shapes])
        return [tensor.view(shape) for tensor, shape in zip(self._slots, shapes, strict=True)]

    @property
    def layers(self) -> Sequence[Any]:
        return list(zip(self._slots[::2], self._slots[1::2], strict=True))

    def allocate(self, blocks: int, host_blocks: int) -> None:
        super().allocate(blocks, host_blocks)
        if host_blocks:  # compile the swaps now, and not under memory pressure
            self.swap_out([blocks], [0])
            self.swap_in([0], [blocks])

    # A block at a time, or every count would compile anew.

    def swap_out(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        for block, host_block in zip(blocks, host_blocks, strict=True):
            super().swap_out([block], [host_block])

    def swap_in(self, host_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        for host_block, block in zip(host_blocks, blocks, strict=True):
            super().swap_in([host_block], [block])
