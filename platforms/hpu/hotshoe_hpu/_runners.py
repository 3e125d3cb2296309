"""The kit's bucketed runners, with the model compiled or captured."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from hotshoe.plugin import Batch, GenerationSetup, PoolingSetup, SchedulingLimits, StepSize
from hotshoe.portable import BucketedGenerationRunner, BucketedPoolingRunner, StepBuckets
from hotshoe_hpu._bridge import hpu, is_lazy, mark_step

WorkT = TypeVar("WorkT")
Forward = Callable[[Batch], Tensor]

BUCKETS = StepBuckets()

_MOST_GRAPHS = 1 << 16


def _speed_up(model: Forward, *, enforce_eager: bool) -> Forward:
    """Compile the model, or in lazy mode, where there is no compiler, capture it in HPU graphs.

    Either way each block is a graph of its own. They share one for each shape, so warm-up does not grow with depth.
    """
    assert isinstance(model, nn.Module)
    blocks = [block for blocks in model.modules() if isinstance(blocks, nn.ModuleList) for block in blocks]
    if is_lazy():
        for block in blocks:
            block.register_forward_hook(lambda *_: mark_step())
        # The tensor cache would keep every shape's activations.
        forward = model if enforce_eager else hpu.wrap_in_hpu_graph(model, disable_tensor_cache=True)
        return lambda batch: _as_its_own_graph(partial(forward, batch))
    if enforce_eager:
        return model

    # It is no error if a block takes several graphs: the bridge bars collectives from them, and transformers' code
    # may not trace whole.
    for block in blocks:
        block.compile(backend="hpu_backend", dynamic=False)
    return lambda batch: _with_many_graphs(partial(model, batch))


def _as_its_own_graph(work: Callable[[], WorkT]) -> WorkT:
    """Keep work apart from the ops around it, such as the sampler's, which vary."""
    mark_step()
    result = work()
    mark_step()
    return result


def _with_many_graphs(work: Callable[[], WorkT]) -> WorkT:
    with torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS):  # type: ignore[attr-defined]
        return work()


class HpuGenerationRunner(BucketedGenerationRunner):
    def __init__(self, setup: GenerationSetup, graph_bytes: int) -> None:
        super().__init__(setup, BUCKETS)
        self._graph_bytes = graph_bytes

    def compile(self, model: Forward) -> Forward:
        return _speed_up(model, enforce_eager=self.setup.enforce_eager)

    def limits(self) -> SchedulingLimits:
        return replace(super().limits(), cheap_tokens=32)

    def reserved_bytes(self, size: StepSize) -> int:
        return self._graph_bytes

    def run(self, work: Callable[[], WorkT]) -> WorkT:
        return _as_its_own_graph(work) if is_lazy() else _with_many_graphs(work)


class HpuPoolingRunner(BucketedPoolingRunner):
    def __init__(self, setup: PoolingSetup, graph_bytes: int) -> None:
        super().__init__(setup, BUCKETS)
        self._graph_bytes = graph_bytes

    def compile(self, model: Forward) -> Forward:
        return _speed_up(model, enforce_eager=self.setup.enforce_eager)

    def reserved_bytes(self, size: StepSize) -> int:
        return self._graph_bytes
