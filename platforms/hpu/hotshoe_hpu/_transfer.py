from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from hotshoe.portable import PortableTransfer
from hotshoe_hpu._bridge import hpu


class HpuTransfer(PortableTransfer):
    """Downloads that wait for their own step alone, so that steps can overlap. The bridge has no pinned memory."""

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        copies = [(tensor, tensor.to("cpu", non_blocking=True)) for tensor in tensors]  # a source must outlive its copy
        copied = hpu.Event()
        copied.record()

        def read() -> list[NDArray[Any]]:
            copied.synchronize()
            return [copy.numpy() for _, copy in copies]

        return read
