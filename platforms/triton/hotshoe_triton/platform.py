"""A card that torch reaches through `torch.cuda`, as it does both NVIDIA's and AMD's."""

import os
import platform as host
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
    PoolingSetup,
    Precision,
)
from hotshoe.portable import PinnedTransfer, PortablePlatform
from hotshoe_triton._attention import TritonCache
from hotshoe_triton._checked_attention import CheckedAttention
from hotshoe_triton._checked_ops import CheckedOps
from hotshoe_triton._checks import KernelChecks
from hotshoe_triton._runner import GraphPoolingRunner, GraphRunner
from hotshoe_triton.chip import Chip

# The least memory of a class of cards, and its default tokens and sequences in a step.
_STEP_SIZES = ((70 << 30, 8192, 512), (30 << 30, 4096, 256), (0, 2048, 256))


class TritonPlatform(PortablePlatform):
    """A vendor gives `name` and `describe`."""

    name: ClassVar[str]
    ray_resource = "GPU"
    option_names = ("check_kernels", "portable_kernels")

    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        index, count = config.index or 0, torch.cuda.device_count()
        if index >= count:
            visible = ", ".join(f"{self.name}:{each}" for each in range(count)) or "none"
            raise DeviceError(f"there is no device {self.name}:{index}; visible cards: {visible}")
        self._device = torch.device("cuda", index)
        self._properties = torch.cuda.get_device_properties(self._device)
        self.chip = self.describe(self._properties)
        self._checks = KernelChecks(
            enabled=config.options.get("check_kernels", not config.under_test),
            portable=config.options.get("portable_kernels", ()),
        )

    @staticmethod
    @abstractmethod
    def describe(properties: Any) -> Chip:
        """Interpret what `torch.cuda.get_device_properties` says, or raise `DeviceError`."""

    @property
    def device(self) -> torch.device:
        return self._device

    def description(self) -> str:
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"{self._properties.name}, {self.chip.processors} processors, {toolkit}"

    def memory(self) -> DeviceMemory:
        free, total = torch.cuda.mem_get_info(self._device)
        # An integrated card has the host's memory, and its driver counts the page cache there as used. Under WSL,
        # the host that we see is a virtual machine with a share of its own.
        if self._properties.is_integrated and "microsoft" not in host.release().lower():
            import psutil

            free = min(total, max(free, psutil.virtual_memory().available))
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
        _, tokens, sequences = next(sizes for sizes in _STEP_SIZES if self._properties.total_memory >= sizes[0])
        return Capabilities(
            dtypes=dtypes,
            dtype_follows_model=True,
            shares_host_memory=bool(self._properties.is_integrated),
            step_tokens=tokens,
            step_sequences=sequences,
            collectives="nccl",  # AMD's RCCL goes by this name too
        )

    def transfer(self) -> PinnedTransfer:
        return PinnedTransfer(self._device)

    def ops(self, precision: Precision) -> CheckedOps:
        return CheckedOps(self._device, precision, self.chip, self._checks)

    def attention(self, precision: Precision) -> CheckedAttention:
        return CheckedAttention(self.transfer(), self.chip, self._checks)

    def cache_engine(self, spec: CacheSpec) -> TritonCache:
        return TritonCache(spec)

    def generation_runner(self, setup: GenerationSetup) -> GraphRunner:
        return GraphRunner(setup, self.chip, self._checks)

    def pooling_runner(self, setup: PoolingSetup) -> GraphPoolingRunner:
        return GraphPoolingRunner(setup, self._checks)
