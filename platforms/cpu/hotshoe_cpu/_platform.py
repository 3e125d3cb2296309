import logging
from dataclasses import replace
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
    ModelTraits,
    Ops,
    PlatformConfig,
    PoolingSetup,
    Precision,
)
from hotshoe.portable import PortablePlatform
from hotshoe_cpu import _host
from hotshoe_cpu._attention import CpuAttention, CpuCache
from hotshoe_cpu._kernels import Kernels
from hotshoe_cpu._library import NO_KERNELS, bfloat16_arithmetics, instruction_sets, library_path, open_library
from hotshoe_cpu._numa import Nodes
from hotshoe_cpu._ops import CpuOps
from hotshoe_cpu._pages import WeightArena
from hotshoe_cpu._runners import Cores, CpuGenerationRunner, CpuPoolingRunner
from hotshoe_cpu._trials import best_arithmetic, best_instruction_set

_logger = logging.getLogger("hotshoe.cpu")
_PORTABLE = "portable"
_MOST_THREADS = 1024


class CpuPlatform(PortablePlatform):
    option_names = ("arithmetic", "kernels", "threads")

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
        usable = tuple(instruction_sets())
        choices = [*usable, _PORTABLE]
        if "kernels" in config.options:
            chosen = config.options["kernels"]
        else:
            chosen = best_instruction_set(usable) if usable else _PORTABLE
        if chosen not in choices:
            raise ConfigurationError(f"kernels={chosen!r} cannot run here; choose from: {', '.join(choices)}")
        if choices == [_PORTABLE] and "kernels" not in config.options:
            _logger.warning("the CPU has %s", NO_KERNELS)
        self._isa = chosen
        self._arithmetic = config.options.get("arithmetic", "auto")
        if self._arithmetic not in ("auto", "float32"):
            kinds = ["auto", "float32", *([] if chosen == _PORTABLE else bfloat16_arithmetics(chosen))]
            if self._arithmetic not in kinds:
                raise ConfigurationError(
                    f"arithmetic={self._arithmetic!r} cannot run here; choose from: {', '.join(kinds)}"
                )
        _logger.info("CPU: %s kernels on %d threads", chosen, threads)
        self._kernels = None if chosen == _PORTABLE else Kernels(open_library(library_path(chosen)), threads)
        self._nodes = Nodes(threads)
        self._cores = Cores(self._kernels, threads, self._nodes)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def memory(self) -> DeviceMemory:
        return _host.usable_memory(self.config.host_ranks)

    def capabilities(self) -> Capabilities:
        # Weights are amortised long before 512 tokens; larger steps only delay decodes and spill the caches.
        return Capabilities(block_sizes=(16, 32, 64, 128), step_tokens=512, step_sequences=128)

    def precision(self, dtype: str) -> Precision:
        # The kernels widen 16-bit weights exactly, so even then they stay as stored.
        weights = getattr(torch, dtype) if dtype in ("float16", "bfloat16") else None
        cache = torch.float32 if dtype == "float32" else torch.float16
        return Precision(weights=weights if self._kernels else torch.float32, activations=torch.float32, cache=cache)

    def precision_for(self, dtype: str, model: ModelTraits) -> Precision:
        plain = self.precision(dtype)
        if self._kernels is None or dtype != "auto" or self._arithmetic == "float32":
            return plain
        if model.integer_products:
            return replace(plain, products=torch.float16)
        # People store embeddings, so those stay as they are.
        if model.task != "generate" or model.stored_dtype != "bfloat16":
            return plain
        self._kernels.arithmetic = best_arithmetic(self._isa) if self._arithmetic == "auto" else self._arithmetic
        if self._kernels.arithmetic == "float32":
            return plain
        _logger.info("CPU: bfloat16 products and attention, with %s", self._kernels.arithmetic)
        return replace(plain, cache=torch.bfloat16, products=torch.bfloat16)

    def ops(self, precision: Precision) -> Ops:
        return (
            CpuOps(self._kernels, precision, WeightArena(self._nodes).take) if self._kernels else super().ops(precision)
        )

    def attention(self, precision: Precision) -> AttentionBackend[Any]:
        return CpuAttention(self._kernels, precision.products) if self._kernels else super().attention(precision)

    def cache_engine(self, spec: CacheSpec) -> CacheEngine:
        return CpuCache(spec) if self._kernels else super().cache_engine(spec)

    def generation_runner(self, setup: GenerationSetup) -> CpuGenerationRunner:
        return CpuGenerationRunner(setup, self._cores)

    def pooling_runner(self, setup: PoolingSetup) -> CpuPoolingRunner:
        return CpuPoolingRunner(setup, self._cores)
