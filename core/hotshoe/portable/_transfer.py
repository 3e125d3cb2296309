from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import Transfer


class PortableTransfer(Transfer):
    """Plain blocking copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_host = device.type == "cpu"

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._on_host else tensor.to(self.device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        return lambda: [(tensor if self._on_host else tensor.cpu()).numpy() for tensor in tensors]


class PinnedTransfer(Transfer):
    """Copies that queue behind the device's work, for a torch accelerator with pinned memory and `torch.Event`.

    Those from pageable memory would wait for it, and steps could then not overlap.
    """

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
        copied = torch.Event(self._device)
        copied.record(torch.accelerator.current_stream(self._device))

        def read() -> list[NDArray[Any]]:
            copied.synchronize()
            return [each.numpy().copy() for each in copies]  # results outlive the step; pinned memory should not

        return read
