"""A platform for chips that are not torch devices, and take a pure function at fixed shapes."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotshoe.plugin import (
    AttentionBackend,
    Batch,
    CacheEngine,
    CacheSpec,
    Capabilities,
    ConfigurationError,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    ModelRunner,
    PlatformConfig,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    Precision,
    RunnerSetup,
    StepSize,
    Transfer,
)
from hotshoe.portable._bucketed_attention import BucketedAttention, BucketedCache
from hotshoe.portable._bucketed_runners import BucketedGenerationRunner, BucketedPoolingRunner, PaddedStep
from hotshoe.portable._launcher import Launcher
from hotshoe.portable._platform import PortablePlatform
from hotshoe.portable._sampler import PendingSamples
from hotshoe.portable._shapes import StepBuckets
from hotshoe.portable._tracing import TracedGraph


class CompilerPlatform(PortablePlatform):
    """A working platform for a graph compiler. A subclass must give `upload`, `download`, `compile` and `memory`.

    The model is built on the host, and traced with its sampling or pooling for each of `buckets`. Weights are
    uploaded once, and shared by all the graphs. With `enforce_eager`, a shape is compiled when a step first has it.
    """

    buckets: StepBuckets = StepBuckets()
    """The shapes to compile. Set it on the class, or on the instance in `__init__`."""
    kept_ops: Collection[Any] = ()
    """Ops beyond Core ATen that `compile` takes whole, such as `torch.ops.aten.silu`. Custom ops always stay whole."""

    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        if config.ranks > 1:
            raise ConfigurationError("this device compiles whole steps for one chip, so tensor_parallel_size must be 1")
        self._programs: dict[Hashable, Callable[..., Sequence[Any]]] = {}

    @abstractmethod
    def upload(self, tensor: Tensor) -> Any:
        """Put a contiguous host tensor on the device. The host will not change it, so they may share memory."""

    @abstractmethod
    def download(self, array: Any) -> Tensor:
        """Wait for an array, and return a copy on the host. Its type may be narrower than the graph says."""

    @abstractmethod
    def compile(self, graph: TracedGraph) -> Callable[..., Sequence[Any]]:
        """Return a function from the graph's inputs to its outputs, as device arrays. It should not wait for them."""

    @property
    def device(self) -> torch.device:
        """The host, where torch keeps the tensors that the device has copies of."""
        return torch.device("cpu")

    def capabilities(self) -> Capabilities:
        # The portable parts would run on the host, and a device that was asked for never falls back.
        return Capabilities(step_tokens=512, step_sequences=32, portable_fallback=False, shares_host_memory=False)

    def transfer(self) -> Transfer:
        return Launcher(self)

    def attention(self, precision: Precision) -> AttentionBackend[Any]:
        return BucketedAttention(self.transfer(), self.buckets)

    def cache_engine(self, spec: CacheSpec) -> CacheEngine:
        return BucketedCache(spec)

    def generation_runner(self, setup: GenerationSetup) -> ModelRunner[GenerationStep, GenerationResult]:
        return _TracedGenerationRunner(setup, self.buckets)

    def pooling_runner(self, setup: PoolingSetup) -> ModelRunner[PoolingStep, PoolingResult]:
        return _TracedPoolingRunner(setup, self.buckets)

    def _compiled(self, graph: TracedGraph) -> Callable[..., Sequence[Any]]:
        """Compile each distinct graph once, whichever tensors it is for."""
        inputs = (node.meta["val"] for node in graph.module.graph.find_nodes(op="placeholder"))
        key = (graph.module.code, graph.updated, *((each.shape, each.dtype) for each in inputs))
        if key not in self._programs:
            self._programs[key] = self.compile(graph)
        return self._programs[key]


def _launcher(setup: RunnerSetup) -> Launcher:
    assert isinstance(setup.transfer, Launcher), "a CompilerPlatform must keep its own transfer"
    return setup.transfer


class _TracedGenerationRunner(BucketedGenerationRunner):
    """Runs a step as one launch, with its sampling inside. Rarer options, such as logprobs, add small launches."""

    def _run_every_shape(self, size: StepSize) -> None:
        assert self._last_sampled is not None
        self._last_sampled = self._last_sampled.clone()  # the device will write it, so it needs memory of its own
        _launcher(self.setup).name_tensors(self.setup.model, self.setup.cache.layers)
        if not self.setup.enforce_eager:
            super()._run_every_shape(size)

    def _warm_up_sampler(self, blank: PaddedStep) -> None:
        for step in self.setup.sampler._variants(blank.own, len(blank.padded.token_ids)):
            self._submit(blank._replace(own=step)).result()

    def _submit(self, step: PaddedStep) -> PendingSamples:
        sampler = self.setup.sampler
        launch = _launcher(self.setup).launch
        hidden, computed = launch(self._step, *self._inputs(step.padded), sampler.inputs(step.own, step.samples))
        samples = sampler.finish(hidden, computed, step.own, step.samples, launch)
        if len(step.own.sampling.rows) and samples.token_ids is not computed[-1]:
            launch(self._remember, samples.token_ids)
        return samples

    def _step(self, batch: Batch, carried: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        hidden = self._forward(batch, carried)
        computed = self.setup.sampler.compute(hidden, inputs)
        self._remember(computed[-1])
        return hidden, computed


class _TracedPoolingRunner(BucketedPoolingRunner):
    """Runs a step as one launch, with its pooling inside."""

    def _run_every_shape(self, size: StepSize) -> None:
        _launcher(self.setup).name_tensors(self.setup.model)
        if not self.setup.enforce_eager:
            super()._run_every_shape(size)

    def _pool(self, batch: Batch, inputs: tuple[tuple[Tensor, ...], ...]) -> Tensor:
        vectors: Tensor = _launcher(self.setup).launch(super()._pool, batch, inputs)
        return vectors
