import logging
from typing import Any

import torch

from hotshoe.plugin import (
    AttentionBackend,
    CacheEngine,
    CacheSpec,
    Capabilities,
    ConfigurationError,
    DeviceError,
    DeviceMemory,
    GenerationSetup,
    Ops,
    PlatformConfig,
    PoolingSetup,
    Precision,
)
from hotshoe.portable import PortablePlatform
from hotshoe_cpu import _host
from hotshoe_cpu._attention import CpuAttention, CpuCache
from hotshoe_cpu._kernels import Kernels
from hotshoe_cpu._library import NO_KERNELS, instruction_sets, library_path, open_library
from hotshoe_cpu._ops import CpuOps
from hotshoe_cpu._pages import WeightArena
from hotshoe_cpu._runners import Cores, CpuGenerationRunner, CpuPoolingRunner

_logger = logging.getLogger("hotshoe.cpu")
_PORTABLE = "portable"
_MOST_THREADS = 1024


class CpuPlatform(PortablePlatform):
    option_names = ("kernels", "threads")

    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        if config.index and config.ranks == config.host_ranks == 1:
            raise DeviceError(f"there is no device cpu:{config.index}; all the host's cores are the device 'cpu'")
        threads = config.options.get("threads", _host.usable_cores(config.host_ranks))
        if type(threads) is not int or not 1 <= threads <= _MOST_THREADS:
            raise ConfigurationError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
        if config.host_share is not None:
            _host.bind_to_share(config.host_share, config.host_ranks, threads)
            # torch has counted the whole host's cores, and its threads would spin against each other while loading.
            torch.set_num_threads(threads)
        choices = [*instruction_sets(), _PORTABLE]
        chosen = config.options.get("kernels", choices[0])
        if chosen not in choices:
            raise ConfigurationError(f"kernels={chosen!r} cannot run here; choose from: {', '.join(choices)}")
        if choices == [_PORTABLE] and "kernels" not in config.options:
            _logger.warning("the CPU has %s", NO_KERNELS)
        _logger.info("CPU: %s kernels on %d threads", chosen, threads)
        self._kernels = None if chosen == _PORTABLE else Kernels(open_library(library_path(chosen)), threads)
        self._cores = Cores(self._kernels, threads)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def memory(self) -> DeviceMemory:
        return _host.usable_memory(self.config.host_ranks)

    def capabilities(self) -> Capabilities:
        # Weights are amortised long before 512 tokens; larger steps only delay decodes and spill the caches.
        return Capabilities(block_sizes=(16, 32, 64, 128), step_tokens=512, step_sequences=128)

    def precision(self, dtype: str) -> Precision:
        # Arithmetic is always float32. The kernels widen 16-bit weights exactly, so even then they stay as stored.
        weights = getattr(torch, dtype) if dtype in ("float16", "bfloat16") else None
        cache = torch.float32 if dtype == "float32" else torch.float16
        return Precision(weights=weights if self._kernels else torch.float32, activations=torch.float32, cache=cache)

    def ops(self, precision: Precision) -> Ops:
        return CpuOps(self._kernels, precision, WeightArena().take) if self._kernels else super().ops(precision)

    def attention(self, precision: Precision) -> AttentionBackend[Any]:
        return CpuAttention(self._kernels) if self._kernels else super().attention(precision)

    def cache_engine(self, spec: CacheSpec) -> CacheEngine:
        return CpuCache(spec) if self._kernels else super().cache_engine(spec)

    def generation_runner(self, setup: GenerationSetup) -> CpuGenerationRunner:
        return CpuGenerationRunner(setup, self._cores)

    def pooling_runner(self, setup: PoolingSetup) -> CpuPoolingRunner:
        return CpuPoolingRunner(setup, self._cores)
