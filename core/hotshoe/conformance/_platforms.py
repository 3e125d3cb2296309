"""The two platforms that come with the suite: the reference, and the portable parts on the simulator."""

from collections.abc import Callable

import torch

from hotshoe.conformance._simulator import Simulator
from hotshoe.plugin import DeviceMemory, PlatformConfig, Precision
from hotshoe.portable import PortablePlatform

_CACHE_LIMIT = 64 << 20


class ReferencePlatform(PortablePlatform):
    """The portable parts on the host, in float32. Weights stay as stored, which widens exactly."""

    def __init__(self) -> None:
        super().__init__(PlatformConfig())

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def memory(self) -> DeviceMemory:
        import psutil

        host = psutil.virtual_memory()
        return DeviceMemory(
            total=host.total, available=host.available, source="host memory", default_cache_limit=_CACHE_LIMIT
        )

    def precision(self, dtype: str) -> Precision:
        return Precision(weights=None, activations=torch.float32, cache=torch.float32)


class SmallReferencePlatform(ReferencePlatform):
    """The reference for the suite's narrow models. It measures nothing, so `hotshoe report` needs no psutil."""

    def memory(self) -> DeviceMemory:
        return DeviceMemory(total=4 << 30, available=4 << 30, source="host memory", default_cache_limit=_CACHE_LIMIT)


class SimulatedPlatform(PortablePlatform):
    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        self._simulator = Simulator.install("sim")

    @property
    def device(self) -> torch.device:
        return self._simulator.device

    def memory(self) -> DeviceMemory:
        limit = self._simulator.memory_limit
        available = limit - self._simulator.allocated
        return DeviceMemory(
            total=limit, available=available, source="simulated memory", default_cache_limit=_CACHE_LIMIT
        )

    def peak_bytes(self, work: Callable[[], object]) -> int:
        before = self._simulator.peak = self._simulator.allocated
        work()
        return self._simulator.peak - before
