"""Moving a step's arrays between host and device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)


def to_host(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().numpy()
