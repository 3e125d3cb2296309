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
    A runner that compiles pooling into the model's graph uses `inputs`, `compute` and `finish` instead.
    The mode "all" stands alone: it pools nothing, and gives a vector for each token.
    """

    def __init__(self, modes: Sequence[str], head: Callable[[Tensor], Tensor], transfer: Transfer) -> None:
        self._modes = modes
        self._head = head
        self._transfer = transfer

    def __call__(self, hidden: Tensor, step: PoolingStep, pad_to: int | None = None) -> StepHandle[PoolingResult]:
        """Rows past the step's own are ignored. Shapes follow from `hidden`'s and from `pad_to` sequences."""
        return self.finish(self.compute(hidden, self.inputs(step, len(hidden), pad_to)), step)

    def inputs(self, step: PoolingStep, tokens: int, pad_to: int | None = None) -> tuple[tuple[Tensor, ...], ...]:
        """Upload what `compute` needs for hidden states of `tokens` rows. Shapes follow from that and `pad_to`."""
        if "all" in self._modes:
            return ()
        count = pad_to or len(step.query_lens)
        return tuple(tuple(map(self._transfer.upload, _mode_inputs(mode, step, tokens, count))) for mode in self._modes)

    def compute(self, hidden: Tensor, inputs: Sequence[Sequence[Tensor]]) -> Tensor:
        """Return the vectors. It is a pure function of tensors, so it can be traced with the model."""
        if "all" in self._modes:
            return self._head(hidden).float()
        pooled = [_pool(mode, hidden, *tensors) for mode, tensors in zip(self._modes, inputs, strict=True)]
        return self._head(torch.cat(pooled, dim=-1).to(hidden.dtype)).float()

    def finish(self, computed: Tensor, step: PoolingStep) -> StepHandle[PoolingResult]:
        """Start the download of what `compute` returned."""
        count = len(step.token_ids if "all" in self._modes else step.query_lens)
        return _PendingVectors(self._transfer.download([computed]), count)


def _mode_inputs(mode: str, step: PoolingStep, tokens: int, count: int) -> tuple[NDArray[Any], ...]:
    ends = np.cumsum(step.query_lens)
    if mode in ("cls", "lasttoken"):
        rows = ends - step.query_lens + step.skipped if mode == "cls" else ends - 1
        return (np.pad(rows, (0, count - len(rows))),)

    # Skipped tokens and padding go to an extra line that is then dropped.
    padding = (0, tokens - len(step.positions))
    owners = np.repeat(np.arange(len(ends)), step.query_lens)
    owners[step.positions < step.skipped[owners]] = count
    owners = np.pad(owners, padding, constant_values=count)
    weights = np.pad(step.positions + 1, padding) if mode == "weightedmean" else None
    totals = np.bincount(owners, weights, minlength=count)[:count].clip(min=1)
    divisors = _column(np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)
    return (owners, divisors) if weights is None else (owners, divisors, _column(weights))


def _pool(
    mode: str, hidden: Tensor, indices: Tensor, divisors: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """`indices` are the rows to take, or with `divisors` the sequence that each row belongs to."""
    if divisors is None:
        return hidden.index_select(0, indices).float()
    # Scattering, unlike a masked matmul, keeps one sequence's NaN out of the others.
    wide = hidden.float()
    shape = (len(divisors) + 1, wide.shape[1])
    if mode == "max":
        lowest = wide.new_full(shape, -torch.inf)
        return lowest.scatter_reduce_(0, indices[:, None].expand_as(wide), wide, "amax")[:-1]
    if weights is not None:
        wide = wide * weights
    return wide.new_zeros(shape).index_add_(0, indices, wide)[:-1] / divisors


def _column(values: NDArray[np.number]) -> NDArray[np.float32]:
    return values.astype(np.float32)[:, None]
