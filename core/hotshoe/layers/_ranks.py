"""Tensor parallelism, as layers see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from hotshoe.plugin import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """The devices that share a model, and which of them this is. The default is one device alone."""

    index: int = 0
    count: int = 1
    group: Any = None
    """Their `torch.distributed` process group; None for the default one."""
    before_collective: Callable[[], None] = lambda: None
    """The platform's method of that name."""

    def share(self, size: int, what: str) -> range:
        """Return this rank's even share of `size` things."""
        if size % self.count:
            raise ConfigurationError(f"tensor_parallel_size={self.count} does not divide the model's {size} {what}")
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)

    def heads(self, heads: int) -> range:
        """Return this rank's key-value heads. With fewer heads than ranks, neighbours hold the same one."""
        if self.count % heads:
            return self.share(heads, "key-value heads")
        return range(first := self.index * heads // self.count, first + 1)

    def sum(self, x: Tensor) -> Tensor:
        """Add up every rank's `x`, which may be overwritten."""
        if self.count > 1:
            self.before_collective()
            distributed.all_reduce(x, group=self.group)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Join every rank's [tokens, features] along the features."""
        if self.count == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.count)]
        self.before_collective()
        distributed.all_gather(parts, x, group=self.group)
        return torch.cat(parts, dim=-1)
