from dataclasses import replace

from torch import nn

from hotshoe.plugin import GenerationResult, GenerationSetup, GenerationStep, SchedulingLimits, StepHandle, StepSize
from hotshoe.portable import Buckets, PortableGenerationRunner, blank_generation_step, pad_decodes
from hotshoe_triton._graphs import DecodeGraphs
from hotshoe_triton.chip import FEW_ROWS

_MOST_PADDING = 32
_CHEAP_TOKENS = 32  # on the low side for any card, since a draft also costs the overlap of one step
# Estimates, not measurements: the allocator's rounding and a BLAS workspace, and the driver's record of a module's
# kernels.
_POOL_BYTES = 64 << 20
_MODULE_GRAPH_BYTES = 12 << 10


class GraphRunner(PortableGenerationRunner):
    """Replays steps that hold only decodes, and runs the others eagerly. Neither waits for the card."""

    def __init__(self, setup: GenerationSetup) -> None:
        super().__init__(setup)
        self._buckets = Buckets(1, 1)
        self._graphs: DecodeGraphs | None = None

    def limits(self) -> SchedulingLimits:
        return SchedulingLimits(
            overlaps_steps=True, drafts_as_decodes=True, cheap_tokens=_CHEAP_TOKENS, penalties_on_device=True
        )

    def reserved_bytes(self, size: StepSize) -> int:
        setup, cache = self.setup, self.setup.cache.spec
        if setup.enforce_eager:
            return 0
        tables = 4 * -(-size.context // cache.block_size)
        workspace = max((setup.attention.workspace_bytes(spec, size) for spec in set(cache.layers)), default=0)
        assert isinstance(setup.model, nn.Module)
        graphs = len(_buckets(size).sizes) * len(list(setup.model.modules())) * _MODULE_GRAPH_BYTES
        return size.sequences * (setup.activation_bytes_per_token + tables) + workspace + graphs + _POOL_BYTES

    def warm_up(self, size: StepSize) -> None:
        setup, block_size = self.setup, self.setup.cache.spec.block_size
        if setup.enforce_eager:
            return
        # Compile now what the first prompt would wait for, with tiles for many rows as well as for few.
        length = min(size.tokens, size.context, FEW_ROWS + 1)
        prompt = blank_generation_step([length], [length], block_size)
        setup.sampler.warm_up(self.model(self.prepare(prompt)), prompt)

        # Kernels read the contexts from the buffers, so short ones will do, in tables of the full width.
        ones = [1] * size.sequences
        widest = blank_generation_step([1], [size.context], block_size).block_tables.repeat(size.sequences, axis=0)
        largest = self.prepare(replace(blank_generation_step(ones, ones, block_size), block_tables=widest))
        self._buckets = _buckets(size)
        self._graphs = DecodeGraphs(setup, largest, setup.progress("Capturing graphs", list(self._buckets)))

    def submit(self, step: GenerationStep) -> StepHandle[GenerationResult]:
        sequences = len(step.query_lens)
        if self._graphs is None or len(step.token_ids) > sequences:
            return super().submit(step)
        padded = pad_decodes(step, self._buckets.fit(sequences), self.setup.cache)
        return self.sample(self._graphs.replay(self.prepare(padded)), step)


def _buckets(size: StepSize) -> Buckets:
    return Buckets(1, size.sequences, most_step=_MOST_PADDING)
