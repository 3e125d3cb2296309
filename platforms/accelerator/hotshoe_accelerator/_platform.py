from functools import cached_property
from typing import Any

import psutil
import torch

from hotshoe.plugin import Capabilities, DeviceError, DeviceMemory, PlatformConfig
from hotshoe.portable import PortablePlatform

_SHARED_CACHE_BYTES = 4 << 30


class AcceleratorPlatform(PortablePlatform):
    """The portable parts on torch's accelerator. It tries what the device can do, and assumes nothing."""

    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        accelerator = torch.accelerator.current_accelerator()
        assert accelerator is not None
        self._module: Any = torch.get_device_module(accelerator)
        count = self._module.device_count()
        if (config.index or 0) >= count:
            raise DeviceError(f"there is no {accelerator.type}:{config.index}; torch sees {count}")
        self._device = torch.device(accelerator.type, config.index or 0)
        self._is_unified = hasattr(self._module, "recommended_max_memory")  # as Apple's is

    @property
    def device(self) -> torch.device:
        return self._device

    def memory(self) -> DeviceMemory:
        module = self._module
        source = f"{self._device.type} memory"
        if self._is_unified:
            total = module.recommended_max_memory()
            available = min(total - module.driver_allocated_memory(), psutil.virtual_memory().available)
            return DeviceMemory(
                total=total, available=available, source=source, default_cache_limit=_SHARED_CACHE_BYTES
            )
        measure = getattr(module, "mem_get_info", torch.accelerator.get_memory_info)
        available, total = measure(self._device.index)
        return DeviceMemory(total=total, available=available, source=source)

    def capabilities(self) -> Capabilities:
        return self._capabilities

    @cached_property
    def _capabilities(self) -> Capabilities:
        everything = Capabilities()
        has_fp8 = self._widens(torch.float8_e4m3fn)
        return Capabilities(
            dtypes=tuple(name for name in everything.dtypes if self._widens(getattr(torch, name))),
            weights=tuple(kind for kind in everything.weights if kind != "fp8" or has_fp8),
            collectives=torch.distributed.Backend.default_device_backend_map.get(self._device.type, "gloo"),
            shares_host_memory=self._is_unified,
        )

    def _widens(self, dtype: torch.dtype) -> bool:
        try:
            return torch.ones(1).to(dtype).to(self._device).float().item() == 1
        except (RuntimeError, TypeError):
            return False
