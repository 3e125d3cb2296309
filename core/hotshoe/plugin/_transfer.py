"""Moving a step's arrays between host and device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


class Transfer(ABC):
    """All that the runners, the sampler and the pooler move goes through here, so a device can make it asynchronous."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor:
        """Put an array on the device, in order with the work already queued. The array will not be changed."""

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Return a function that waits for these tensors, and for no later work if it can, and gives their values."""
