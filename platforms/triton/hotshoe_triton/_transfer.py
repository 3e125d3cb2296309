from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import Transfer


class PinnedTransfer(Transfer):
    """Copies that queue behind the card's work, where ones from pageable memory would wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, array: NDArray[Any]) -> Tensor:
        # torch keeps the pinned block out of use until the copy has run.
        return torch.from_numpy(array).contiguous().pin_memory().to(self._device, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        copies = [
            torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            for tensor in tensors
        ]
        copied = torch.cuda.Event()
        copied.record(torch.cuda.current_stream(self._device))

        def read() -> list[NDArray[Any]]:
            copied.synchronize()
            return [each.numpy().copy() for each in copies]  # results outlive the step; pinned memory should not

        return read
