"""Eager runners. A subclass replaces `model` in `warm_up` to compile or replay, or overrides `submit` to pad."""

from torch import Tensor

from hotshoe.plugin import (
    Batch,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    ModelRunner,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    StepHandle,
)
from hotshoe.portable._transfer import to_device


class PortableGenerationRunner(ModelRunner[GenerationStep, GenerationResult]):
    def __init__(self, setup: GenerationSetup) -> None:
        self.setup = setup
        self.model = setup.model
        self._last_sampled: Tensor | None = None

    def prepare(self, step: GenerationStep) -> Batch:
        """Move a step to the device, filling in the tokens that the host has not seen yet."""
        device = self.setup.device
        token_ids = to_device(step.token_ids, device)
        if step.carried:
            assert self._last_sampled is not None
            sampled = self._last_sampled[to_device(step.carried.samples, device)]
            token_ids = token_ids.index_put((to_device(step.carried.rows, device),), sampled)
        metadata = self.setup.attention.prepare(step)
        return Batch(token_ids, to_device(step.positions, device), metadata, self.setup.cache.layers)

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        samples = self.setup.sampler(self.model(self.prepare(step)), step)
        self._last_sampled = samples.token_ids
        return samples


class PortablePoolingRunner(ModelRunner[PoolingStep, PoolingResult]):
    def __init__(self, setup: PoolingSetup) -> None:
        self.setup = setup
        self.model = setup.model

    def prepare(self, step: PoolingStep) -> Batch:
        """Move a step to the device."""
        token_ids, positions, token_types = (
            to_device(array, self.setup.device) for array in (step.token_ids, step.positions, step.token_types)
        )
        return Batch(token_ids, positions, self.setup.attention.prepare(step), token_types=token_types)

    def submit(self, step: PoolingStep) -> StepHandle[PoolingResult]:
        return self.setup.pooler(self.model(self.prepare(step)), step)
