from typing import Any

import torch

from hotshoe.plugin import (
    AttentionBackend,
    CacheEngine,
    CacheSpec,
    Capabilities,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    ModelRunner,
    Ops,
    Platform,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    Precision,
    Transfer,
)
from hotshoe.portable._attention import PortableAttention
from hotshoe.portable._cache import PortableCache
from hotshoe.portable._ops import PortableOps
from hotshoe.portable._runners import PortableGenerationRunner, PortablePoolingRunner
from hotshoe.portable._transfer import PortableTransfer


class PortablePlatform(Platform):
    """A working platform for any torch device. A subclass must give `device` and `memory`."""

    def capabilities(self) -> Capabilities:
        return Capabilities()

    def precision(self, dtype: str) -> Precision:
        chosen = getattr(torch, self.capabilities().dtypes[0] if dtype == "auto" else dtype)
        return Precision(weights=chosen, activations=chosen, cache=chosen)

    def transfer(self) -> Transfer:
        return PortableTransfer(self.device)

    def ops(self, precision: Precision) -> Ops:
        return PortableOps(self.device, precision)

    def attention(self, precision: Precision) -> AttentionBackend[Any]:
        return PortableAttention(self.transfer())

    def cache_engine(self, spec: CacheSpec) -> CacheEngine:
        return PortableCache(spec)

    def generation_runner(self, setup: GenerationSetup) -> ModelRunner[GenerationStep, GenerationResult]:
        return PortableGenerationRunner(setup)

    def pooling_runner(self, setup: PoolingSetup) -> ModelRunner[PoolingStep, PoolingResult]:
        return PortablePoolingRunner(setup)
