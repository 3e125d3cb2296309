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

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        return lambda: [tensor.cpu().numpy() for tensor in tensors]
