"""From the hidden states of packed sequences to one vector each, on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import PoolingResult, PoolingStep
from hotshoe.portable._transfer import to_device, to_host


@dataclass(frozen=True)
class _PendingVectors:
    vectors: Tensor

    def result(self) -> PoolingResult:
        return PoolingResult(vectors=to_host(self.vectors))


class Pooler:
    """The core's pooling rules. A runner calls it on the model's output; it never waits for the device.

    The results of `modes`, which have sentence-transformers' names, are joined and passed through `head`.
    """

    def __init__(self, modes: Sequence[str], head: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._modes = modes
        self._head = head
        self._device = device

    def __call__(self, hidden: Tensor, step: PoolingStep) -> _PendingVectors:
        pooled = torch.cat([self._pool(mode, hidden, step) for mode in self._modes], dim=-1)
        return _PendingVectors(self._head(pooled.to(hidden.dtype)).float())

    def _pool(self, mode: str, hidden: Tensor, step: PoolingStep) -> Tensor:
        ends = np.cumsum(step.query_lens)
        if mode in ("cls", "lasttoken"):
            rows = ends - step.query_lens + step.skipped if mode == "cls" else ends - 1
            return hidden.index_select(0, to_device(rows, self._device)).float()

        # Scattering, unlike a masked matmul, keeps one sequence's NaN out of the others.
        # Skipped tokens go to an extra line that is then dropped.
        count, width = len(ends), hidden.shape[-1]
        owners = np.repeat(np.arange(count), step.query_lens)
        owners[step.positions < step.skipped[owners]] = count
        lines = to_device(owners, self._device)
        wide = hidden.float()
        if mode == "max":
            lowest = wide.new_full((count + 1, width), -torch.inf)
            return lowest.scatter_reduce_(0, lines[:, None].expand_as(wide), wide, "amax")[:count]

        weights = None
        if mode == "weightedmean":
            weights = step.positions + 1
            wide = wide * self._column(weights)
        totals = np.bincount(owners, weights)[:count]
        sums = wide.new_zeros((count + 1, width)).index_add_(0, lines, wide)[:count]
        return sums / self._column(np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)

    def _column(self, values: NDArray[np.number]) -> Tensor:
        return to_device(values.astype(np.float32)[:, None], self._device)
