"""A card that torch reaches through `torch.cuda`, as it does both NVIDIA's and AMD's."""

import os
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from hotshoe.plugin import (
    CacheSpec,
    Capabilities,
    DeviceError,
    DeviceMemory,
    GenerationSetup,
    PlatformConfig,
    Precision,
)
from hotshoe.portable import PinnedTransfer, PortablePlatform
from hotshoe_triton._attention import TritonAttention, TritonCache
from hotshoe_triton._ops import TritonOps
from hotshoe_triton._runner import GraphRunner
from hotshoe_triton.chip import Chip


class TritonPlatform(PortablePlatform):
    """A vendor gives `name` and `describe`."""

    name: ClassVar[str]
    ray_resource = "GPU"

    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        index, count = config.index or 0, torch.cuda.device_count()
        if index >= count:
            visible = ", ".join(f"{self.name}:{each}" for each in range(count)) or "none"
            raise DeviceError(f"there is no device {self.name}:{index}; visible cards: {visible}")
        self._device = torch.device("cuda", index)
        self.chip = self.describe(torch.cuda.get_device_properties(self._device))

    @staticmethod
    @abstractmethod
    def describe(properties: Any) -> Chip:
        """Interpret what `torch.cuda.get_device_properties` says, or raise `DeviceError`."""

    @property
    def device(self) -> torch.device:
        return self._device

    def memory(self) -> DeviceMemory:
        free, total = torch.cuda.mem_get_info(self._device)
        # The driver counts what torch has cached as used, but torch will hand it out again.
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return DeviceMemory(total=total, available=free + cached, source=f"on {self.name}:{self._device.index}")

    def peak_bytes(self, work: Callable[[], object]) -> int:
        before = torch.cuda.memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        return torch.cuda.max_memory_allocated(self._device) - before

    def join_ranks(self, interface: str | None) -> None:
        torch.cuda.set_device(self._device)  # the collectives run on the current card
        if interface is not None:
            os.environ["NCCL_SOCKET_IFNAME"] = interface

    def capabilities(self) -> Capabilities:
        dtypes = ("bfloat16", "float16", "float32") if self.chip.bfloat16 else ("float16", "float32")
        return Capabilities(dtypes=dtypes, collectives="nccl")  # AMD's RCCL goes by this name too

    def transfer(self) -> PinnedTransfer:
        return PinnedTransfer(self._device)

    def ops(self, precision: Precision) -> TritonOps:
        return TritonOps(self._device, precision, self.chip)

    def attention(self, precision: Precision) -> TritonAttention:
        return TritonAttention(self.transfer(), precision.activations, self.chip)

    def cache_engine(self, spec: CacheSpec) -> TritonCache:
        return TritonCache(spec)

    def generation_runner(self, setup: GenerationSetup) -> GraphRunner:
        return GraphRunner(setup)
