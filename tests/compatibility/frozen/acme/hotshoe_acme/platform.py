"""A device that replaces a little of each part."""

from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor

from hotshoe.plugin import (
    AttentionSpec,
    CacheSpec,
    Capabilities,
    DeviceMemory,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    Precision,
    SchedulingLimits,
    StepHandle,
    StepSize,
)
from hotshoe.portable import (
    Buckets,
    PortableAttention,
    PortableCache,
    PortableGenerationRunner,
    PortableOps,
    PortablePlatform,
    blank_generation_step,
    pad_decodes,
)


class AcmeOps(PortableOps):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


class AcmeAttention(PortableAttention):
    """Its kernel, let us say, takes no scale of its own, so the queries are scaled first."""

    def paged(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, metadata: Any, spec: AttentionSpec
    ) -> Tensor:
        return super().paged(query * spec.scale, key, value, cache, metadata, replace(spec, scale=1.0))


class AcmeCache(PortableCache):
    spare_blocks = 1  # for the runner's padding


class AcmeRunner(PortableGenerationRunner):
    """Pads decodes to a few batch sizes, as a device that captures graphs would."""

    def limits(self) -> SchedulingLimits:
        return SchedulingLimits(mixed_steps=False)

    def warm_up(self, size: StepSize) -> None:
        self.batch_sizes = Buckets(1, size.sequences)
        for count in self.setup.progress("Warming up", list(self.batch_sizes)):
            self.submit(blank_generation_step([1] * count, [1] * count, self.setup.cache.spec.block_size)).result()

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        if step.query_lens.max() > 1:
            return super().submit(step)
        count = self.batch_sizes.fit(len(step.query_lens))
        hidden = self.model(self.prepare(pad_decodes(step, count, self.setup.cache)))
        return self.sample(hidden, step, count)


class AcmePlatform(PortablePlatform):
    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def memory(self) -> DeviceMemory:
        host = psutil.virtual_memory()
        return DeviceMemory(total=host.total, available=host.available, default_cache_limit=1 << 30)

    def capabilities(self) -> Capabilities:
        return Capabilities(dtypes=("float32",), block_sizes=(16,))

    def ops(self, precision: Precision) -> AcmeOps:
        return AcmeOps(self.device, precision)

    def attention(self, precision: Precision) -> AcmeAttention:
        return AcmeAttention(self.transfer())

    def cache_engine(self, spec: CacheSpec) -> AcmeCache:
        return AcmeCache(spec)

    def generation_runner(self, setup: GenerationSetup) -> AcmeRunner:
        return AcmeRunner(setup)
