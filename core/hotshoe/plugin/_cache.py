"""Storage for keys and values. The core hands out block numbers and never looks inside."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hotshoe.plugin._features import _Part

if TYPE_CHECKING:
    import torch

    from hotshoe.plugin._attention import AttentionSpec


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """The cache that a model needs: an entry for each of its attention layers."""

    layers: tuple[AttentionSpec, ...]
    block_size: int
    dtype: torch.dtype
    device: torch.device


class CacheEngine(_Part, ABC):
    """The paged KV cache. Slot `s` is token `s % block_size` of block `s // block_size`.

    Copies and swaps take effect after every step already submitted and before every later one.
    """

    spare_blocks: int = 0
    """Blocks for the plugin's own use, such as padding. The plan counts them; they are numbered after the core's."""

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec
        self.blocks = 0
        """How many blocks the core has, and so the first spare one's number. `allocate` sets it."""

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """The memory that one block takes, over all layers."""

    @property
    @abstractmethod
    def layers(self) -> Sequence[Any]:
        """Each layer's storage, as `AttentionBackend.paged` wants it. Empty until `allocate`."""

    @abstractmethod
    def allocate(self, blocks: int, host_blocks: int) -> None:
        """Allocate `blocks` (at least one) and the spare ones on the device, and `host_blocks` to swap to.

        It may be called again before `warm_up`, and then replaces what it allocated before.
        """

    @abstractmethod
    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy device blocks onto other device blocks."""

    @abstractmethod
    def swap_out(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        """Copy device blocks to host memory."""

    @abstractmethod
    def swap_in(self, host_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy host blocks back to the device."""
