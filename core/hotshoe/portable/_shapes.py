"""The toolkit for devices that compile or capture each shape: buckets, padding and blank steps to warm up with.

Padding goes at the end of a step, so the rows that the sampler and the pooler read stay where they were. Give them
the step as it came, and tell them the padded size.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hotshoe._util.arithmetic import ceil_div
from hotshoe.plugin import CacheEngine, GenerationStep, PoolingStep, Sampling, StepSize


class Buckets:
    """The sizes that something is padded to: `smallest`, times `growth` again and again, and ending on `largest`.

    With `most_step`, sizes never lie further apart than that, which bounds the padding. `also` adds sizes between.
    """

    def __init__(
        self, smallest: int, largest: int, *, most_step: int | None = None, growth: int = 2, also: Iterable[int] = ()
    ) -> None:
        sizes = [min(smallest, largest)]
        while sizes[-1] < largest:
            sizes.append(min(largest, sizes[-1] + min(max(sizes[-1] * (growth - 1), 1), most_step or largest)))
        self.sizes = tuple(sorted({*sizes, *also}))

    def __repr__(self) -> str:
        return f"<Buckets from {self.sizes[0]} to {self.sizes[-1]}>"

    def fit(self, size: int) -> int:
        """Return the smallest bucket that holds `size`."""
        if size > self.sizes[-1]:
            raise ValueError(f"{size} exceeds the largest bucket, {self.sizes[-1]}")
        return self.sizes[bisect.bisect_left(self.sizes, size)]

    def up_to(self, size: int) -> list[int]:
        """List the buckets that sizes from 1 to `size` fall into, largest first."""
        return [bucket for bucket in self if size > 0 and bucket <= self.fit(size)]

    def __iter__(self) -> Iterator[int]:
        """Largest first: the order to warm up in, so that smaller graphs reuse the memory of larger ones."""
        return reversed(self.sizes)


@dataclass(frozen=True, kw_only=True)
class StepBuckets:
    """The shapes of the bucketed runners and of `BucketedAttention`. Only those that an engine can reach are run.

    A step's keys are the cache slots that it reads: whole blocks, added up over its sequences.
    """

    tokens: Buckets = Buckets(32, 1 << 24, most_step=2048)  # noqa: RUF009
    """Of a step of prompts, or of inputs to pool, packed end to end."""
    sequences: Buckets = Buckets(1, 1 << 16, most_step=64)  # noqa: RUF009
    """Of a step of decodes."""
    keys: Buckets = Buckets(256, 1 << 27, most_step=1 << 15)  # noqa: RUF009
    prompts_per_step: int = 8
    prompt_keys: int = 1 << 12
    """The most keys that several prompts in a step read. Each of their tokens scores them all."""
    decode_keys: int = 1 << 18
    """The most keys that several decodes in a step read, which bounds the memory that they are gathered into."""

    def _blocks(self, count: int, block_size: int) -> int:
        """Return the length that a list of so many blocks is padded to."""
        return self.keys.fit(count * block_size) // block_size

    def _block_counts(self, least: int, most: int, block_size: int) -> list[int]:
        counts = {keys // block_size for keys in self.keys.up_to(most * block_size)}
        return sorted((count for count in counts if least <= count <= most), reverse=True)

    def _most_prompt_blocks(self, size: StepSize, block_size: int) -> int:
        own = ceil_div(size.context, block_size)
        shared = min(min(self.prompts_per_step, size.sequences) * own, ceil_div(self.prompt_keys, block_size))
        return self._blocks(max(own, shared), block_size)

    def _most_decode_blocks(self, size: StepSize, sequences: int, block_size: int) -> int:
        own = ceil_div(size.context, block_size)
        # Prompts of one token have the shape of decodes, and each sequence of padding has a block.
        limit = max(own, ceil_div(max(self.decode_keys, self.prompt_keys), block_size)) + sequences - 1
        return self._blocks(min(sequences * own, limit), block_size)


def is_decode(step: GenerationStep) -> bool:
    """Say whether each row is a sequence of its own."""
    return len(step.token_ids) == len(step.query_lens)


def pad_decodes(step: GenerationStep, sequences: int, cache: CacheEngine) -> GenerationStep:
    """Add sequences of one token in the first spare block. Any attention backend can run the result."""
    extra, spare = sequences - len(step.query_lens), _spare_block(cache)
    return replace(
        step,
        token_ids=np.pad(step.token_ids, (0, extra)),
        positions=np.pad(step.positions, (0, extra)),
        slots=np.pad(step.slots, (0, extra), constant_values=spare * cache.spec.block_size),
        query_lens=np.pad(step.query_lens, (0, extra), constant_values=1),
        context_lens=np.pad(step.context_lens, (0, extra), constant_values=1),
        block_tables=np.pad(step.block_tables, ((0, extra), (0, 0)), constant_values=spare),
    )


def pad_prompts(step: GenerationStep, tokens: int, cache: CacheEngine) -> GenerationStep:
    """Add rows that belong to no sequence, with slots in the spare block. The attention backend must expect them."""
    extra, size = tokens - len(step.token_ids), cache.spec.block_size
    return replace(
        step,
        token_ids=np.pad(step.token_ids, (0, extra)),
        positions=np.pad(step.positions, (0, extra)),
        slots=np.append(step.slots, _spare_block(cache) * size + np.arange(extra, dtype=np.int32) % size),
    )


def pad_inputs(step: PoolingStep, tokens: int) -> PoolingStep:
    """Add rows that belong to no sequence. The attention backend must expect them."""
    padding = (0, tokens - len(step.token_ids))
    token_ids, positions, types = (np.pad(each, padding) for each in (step.token_ids, step.positions, step.token_types))
    return replace(step, token_ids=token_ids, positions=positions, token_types=types)


def blank_generation_step(query_lens: Sequence[int], context_lens: Sequence[int], block_size: int) -> GenerationStep:
    """Make a greedy step of these lengths. Every block in it is block 0, so use it only while the cache is empty."""
    queries, contexts = np.array(query_lens, np.int32), np.array(context_lens, np.int32)
    positions = np.concatenate(
        [np.arange(end - count, end, dtype=np.int32) for count, end in zip(queries, contexts, strict=True)]
    )
    zeros, ones = np.zeros(len(queries), np.float32), np.ones(len(queries), np.float32)
    last_rows = np.cumsum(queries, dtype=np.int32) - 1
    return GenerationStep(
        token_ids=np.zeros_like(positions),
        positions=positions,
        query_lens=queries,
        context_lens=contexts,
        slots=positions % np.int32(block_size),
        block_tables=np.zeros((len(queries), -(-max(context_lens) // block_size)), np.int32),
        block_size=block_size,
        sampling=Sampling(
            rows=last_rows, temperature=zeros, min_p=zeros, top_k=np.ones_like(queries), top_p=ones, uniform=zeros
        ),
    )


def blank_pooling_step(lengths: Sequence[int]) -> PoolingStep:
    """Make a step of sequences of these lengths."""
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    return PoolingStep(
        token_ids=np.zeros_like(positions),
        positions=positions,
        query_lens=np.array(lengths, np.int32),
        token_types=np.zeros_like(positions),
        skipped=np.zeros(len(lengths), np.int32),
    )


def _spare_block(cache: CacheEngine) -> int:
    if cache.spare_blocks < 1:
        raise ValueError("padding needs a cache engine with spare_blocks of at least 1")
    if not cache.blocks:
        raise ValueError(f"padding needs {type(cache).__name__}.allocate to have set `blocks`")
    return cache.blocks
