"""Eager runners. A subclass replaces `model` in `warm_up` to compile or replay, or overrides `submit` to pad."""

from torch import Tensor

from hotshoe.plugin import (
    Batch,
    Feature,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    ModelRunner,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    StepHandle,
)


class PortableGenerationRunner(ModelRunner[GenerationStep, GenerationResult]):
    supported_features: tuple[Feature, ...] = ("cache_groups",)

    def __init__(self, setup: GenerationSetup) -> None:
        self.setup = setup
        self.model = setup.model
        self._last_sampled: Tensor | None = None

    def prepare(self, step: GenerationStep) -> Batch:
        """Move a step to the device, filling in the tokens that the host has not seen yet."""
        upload = self.setup.transfer.upload
        token_ids = upload(step.token_ids)
        if step.carried:
            assert self._last_sampled is not None
            token_ids = token_ids.index_put(
                (upload(step.carried.rows),), self._last_sampled[upload(step.carried.samples)]
            )
        return Batch(token_ids, upload(step.positions), self.setup.attention.prepare(step), self.setup.cache.layers)

    def sample(self, hidden: Tensor, step: GenerationStep, pad_to: int | None = None) -> StepHandle[GenerationResult]:
        """Call the sampler, and keep its tokens for `prepare`."""
        samples = self.setup.sampler(hidden, step, pad_to)
        self._last_sampled = samples.token_ids
        return samples

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        return self.sample(self.model(self.prepare(step)), step)


class PortablePoolingRunner(ModelRunner[PoolingStep, PoolingResult]):
    def __init__(self, setup: PoolingSetup) -> None:
        self.setup = setup
        self.model = setup.model

    def prepare(self, step: PoolingStep) -> Batch:
        """Move a step to the device."""
        token_ids, positions, types = map(
            self.setup.transfer.upload, (step.token_ids, step.positions, step.token_types)
        )
        return Batch(token_ids, positions, self.setup.attention.prepare(step), token_types=types)

    def submit(self, step: PoolingStep) -> StepHandle[PoolingResult]:
        return self.setup.pooler(self.model(self.prepare(step)), step)
