"""Runners that replay small steps as graphs and run large ones eagerly. Neither waits for the card."""

from torch import nn

from hotshoe.plugin import (
    Feature,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    RunnerSetup,
    SchedulingLimits,
    StepHandle,
    StepSize,
)
from hotshoe.portable import (
    Buckets,
    PortableGenerationRunner,
    PortablePoolingRunner,
    blank_generation_step,
    blank_pooling_step,
)
from hotshoe_triton._checks import KernelChecks
from hotshoe_triton._graphs import StepGraphs
from hotshoe_triton._layout import LEAST_PART_KEYS, Room, Work
from hotshoe_triton._matrices import MOST_FUSED_TOKENS, WIDENED_BYTES
from hotshoe_triton.chip import Chip

# Past these, a step should keep the card busy for longer than the host takes to launch it. Encoders are smaller.
_MOST_MIXED_TOKENS = 512
_MOST_POOLED_TOKENS = 2048
_CHEAP_TOKENS = 32  # on the low side for any card, since a draft also costs the overlap of one step
# Estimates, not measurements: the allocator's rounding and a BLAS workspace, and the driver's record of a module's
# kernels.
_POOL_BYTES = 64 << 20
_MODULE_GRAPH_BYTES = 12 << 10


class GraphRunner(PortableGenerationRunner):
    supported_features: tuple[Feature, ...] = ("cache_groups",)

    def __init__(self, setup: GenerationSetup, chip: Chip, checks: KernelChecks) -> None:
        super().__init__(setup)
        self._pieces = chip.processors
        self._checks = checks
        self._groups = 1 + max(layer.cache_group for layer in setup.cache.spec.layers)
        self._graphs: StepGraphs | None = None

    def limits(self) -> SchedulingLimits:
        return SchedulingLimits(
            overlaps_steps=True, drafts_as_decodes=True, cheap_tokens=_CHEAP_TOKENS, penalties_on_device=True
        )

    def reserved_bytes(self, size: StepSize) -> int:
        setup = self.setup
        if setup.enforce_eager:
            return 0
        workspace = max(setup.attention.workspace_bytes(spec, size) for spec in set(setup.cache.spec.layers))
        return _graph_bytes(setup, self._rooms(size)) + workspace + 4 * self._table_entries(size)

    def warm_up(self, size: StepSize) -> None:
        setup, block_size = self.setup, self.setup.cache.spec.block_size
        if setup.enforce_eager:
            return
        length = min(size.tokens, size.context, 2)
        prompt = blank_generation_step([length], [length], block_size)
        setup.sampler.warm_up(self.model(self.prepare(prompt)), prompt)
        if not self._checks.has_replaced("attention"):  # the portable backend's shapes follow the step
            spare_slot = setup.cache.blocks * block_size
            rooms = self._rooms(size)
            self._graphs = StepGraphs(setup, rooms, setup.cache.layers, spare_slot, self._table_entries(size))

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        graphs = self._graphs
        room = graphs.load(Work(step, self._pieces)) if graphs else None
        if graphs is None or room is None:
            return super().submit(step)
        if step.carried:
            assert self._last_sampled is not None
            upload = self.setup.transfer.upload
            graphs.token_ids.index_put_((upload(step.carried.rows),), self._last_sampled[upload(step.carried.samples)])
        return self.sample(graphs.replay(room), step)

    def _rooms(self, size: StepSize) -> list[Room]:
        def room(tokens: int, prompts: int) -> Room:
            decodes = min(tokens, size.sequences)
            more_parts = min(self._pieces, decodes * ((size.context - 1) // LEAST_PART_KEYS))
            return Room(tokens, self._groups, prompts, decodes + more_parts, min(decodes, more_parts))

        of_decodes = Buckets(1, size.sequences, most_step=32)
        mixed = Buckets(32, min(size.tokens, _MOST_MIXED_TOKENS), most_step=64)
        rooms = [room(tokens, 0) for tokens in of_decodes.sizes]
        return rooms + [room(tokens, min(tokens, 8 + tokens // 32)) for tokens in mixed.sizes]

    def _table_entries(self, size: StepSize) -> int:
        return size.sequences * self._groups * -(-size.context // self.setup.cache.spec.block_size)


class GraphPoolingRunner(PortablePoolingRunner):
    def __init__(self, setup: PoolingSetup, checks: KernelChecks) -> None:
        super().__init__(setup)
        self._checks = checks
        self._graphs: StepGraphs | None = None

    def limits(self) -> SchedulingLimits:
        return SchedulingLimits(overlaps_steps=True)

    def reserved_bytes(self, size: StepSize) -> int:
        return 0 if self.setup.enforce_eager else _graph_bytes(self.setup, self._rooms(size))

    def warm_up(self, size: StepSize) -> None:
        if self.setup.enforce_eager:
            return
        self.submit(blank_pooling_step([1])).result()
        if not self._checks.has_replaced("attention"):
            self._graphs = StepGraphs(self.setup, self._rooms(size))

    def submit(self, step: PoolingStep) -> StepHandle[PoolingResult]:
        graphs = self._graphs
        room = graphs.load(Work(step, pieces=1)) if graphs else None
        if graphs is None or room is None:
            return super().submit(step)
        return self.setup.pooler(graphs.replay(room), step)

    def _rooms(self, size: StepSize) -> list[Room]:
        buckets = Buckets(32, min(size.tokens, _MOST_POOLED_TOKENS), most_step=256)
        return [Room(tokens, 0, min(tokens, 8 + tokens // 8), 0, 0) for tokens in buckets.sizes]


def _graph_bytes(setup: RunnerSetup, rooms: list[Room]) -> int:
    assert isinstance(setup.model, nn.Module)
    tokens = max(room.tokens for room in rooms)
    records = len(rooms) * len(list(setup.model.modules())) * _MODULE_GRAPH_BYTES
    widened = WIDENED_BYTES if tokens > MOST_FUSED_TOKENS else 0
    return tokens * setup.activation_bytes_per_token + records + widened + _POOL_BYTES
