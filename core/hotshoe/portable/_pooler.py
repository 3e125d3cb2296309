"""From the hidden states of packed sequences to one vector each, on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import PoolingResult, PoolingStep, StepHandle, Transfer


@dataclass(frozen=True)
class _PendingVectors:
    read: Callable[[], list[NDArray[Any]]]
    count: int

    def result(self) -> PoolingResult:
        return PoolingResult(vectors=self.read()[0][: self.count])


class Pooler:
    """The core's pooling rules. A runner calls it on the model's output; it never waits for the device.

    The results of `modes`, which have sentence-transformers' names, are joined and passed through `head`.
    The mode "all" stands alone: it pools nothing, and gives a vector for each token.
    """

    def __init__(self, modes: Sequence[str], head: Callable[[Tensor], Tensor], transfer: Transfer) -> None:
        self._modes = modes
        self._head = head
        self._transfer = transfer

    def __call__(self, hidden: Tensor, step: PoolingStep, pad_to: int | None = None) -> StepHandle[PoolingResult]:
        """Rows past the step's own are ignored. Shapes follow from `hidden`'s and from `pad_to` sequences."""
        if "all" in self._modes:
            return _PendingVectors(self._transfer.download([self._head(hidden).float()]), len(step.token_ids))
        count = len(step.query_lens)
        pooled = torch.cat([self._pool(mode, hidden, step, pad_to or count) for mode in self._modes], dim=-1)
        return _PendingVectors(self._transfer.download([self._head(pooled.to(hidden.dtype)).float()]), count)

    def _pool(self, mode: str, hidden: Tensor, step: PoolingStep, count: int) -> Tensor:
        ends = np.cumsum(step.query_lens)
        if mode in ("cls", "lasttoken"):
            rows = ends - step.query_lens + step.skipped if mode == "cls" else ends - 1
            return hidden.index_select(0, self._transfer.upload(np.pad(rows, (0, count - len(rows))))).float()

        # Scattering, unlike a masked matmul, keeps one sequence's NaN out of the others.
        # Skipped tokens and padding go to an extra line that is then dropped.
        (tokens, width), padding = hidden.shape, (0, len(hidden) - len(step.positions))
        owners = np.repeat(np.arange(len(ends)), step.query_lens)
        owners[step.positions < step.skipped[owners]] = count
        owners = np.pad(owners, padding, constant_values=count)
        lines, wide = self._transfer.upload(owners), hidden.float()
        if mode == "max":
            lowest = wide.new_full((count + 1, width), -torch.inf)
            return lowest.scatter_reduce_(0, lines[:, None].expand(tokens, width), wide, "amax")[:count]

        weights = None
        if mode == "weightedmean":
            weights = np.pad(step.positions + 1, padding)
            wide = wide * self._column(weights)
        totals = np.bincount(owners, weights, minlength=count)[:count].clip(min=1)
        sums = wide.new_zeros((count + 1, width)).index_add_(0, lines, wide)[:count]
        return sums / self._column(np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)

    def _column(self, values: NDArray[np.number]) -> Tensor:
        return self._transfer.upload(values.astype(np.float32)[:, None])
