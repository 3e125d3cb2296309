"""Attention and the cache. The cache's layout is the platform's own, so it is judged by what attention reads back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotshoe.conformance._attention_rig import Rig, Span
from hotshoe.conformance._compare import require
from hotshoe.conformance._subject import Check, Subject
from hotshoe.plugin import AttentionSpec, Task

_GROUPED = AttentionSpec(heads=6, kv_heads=2, head_size=64, scale=0.2)
_CAUSAL_SPECS = {
    "grouped-query": _GROUPED,
    "odd-head-size": AttentionSpec(heads=3, kv_heads=3, head_size=72, scale=0.15),
    "window": replace(_GROUPED, window=5),
    "soft-cap": replace(_GROUPED, soft_cap=1.5),
}
_BIDIRECTIONAL_SPECS = {
    "bidirectional": replace(_GROUPED, causal=False),
    "bidirectional-window": replace(_GROUPED, causal=False, window=5),
}
_LONG_CONTEXT = 1100


def attention_checks(subject: Subject) -> Iterator[Check]:
    capabilities = subject.capabilities
    paged, cacheless = {}, {}
    for dtype in capabilities.dtypes:
        for name, spec in _CAUSAL_SPECS.items():
            paged[f"attention/paged/{name}/{dtype}"] = partial(_ragged, subject, dtype, spec)
        for name, spec in (_CAUSAL_SPECS | _BIDIRECTIONAL_SPECS).items():
            cacheless[f"attention/cacheless/{name}/{dtype}"] = partial(_cacheless, subject, dtype, spec)
    for size in capabilities.block_sizes[1:]:
        paged[f"attention/paged/block-size-{size}"] = partial(_ragged, subject, "auto", _GROUPED, size)
    paged["attention/paged/long-context"] = partial(_long_context, subject)
    paged["attention/paged/stale-slots"] = partial(_stale_slots, subject)
    for name, check in {"size": _size, "stray-writes": _stray_writes, "copy": _copy, "swap": _swap}.items():
        paged[f"cache/{name}"] = partial(check, subject)

    for name, run in paged.items():
        yield (
            Check(name, run)
            if "generate" in capabilities.tasks
            else Check(name, None, "the platform does not generate")
        )
    for name, run in cacheless.items():
        pools = set(capabilities.tasks) - {"generate"}
        yield Check(name, run) if pools else Check(name, None, "the platform does not pool")


def method_checks(method: str, subject: Subject, task: Task) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield the checks of an optional method, such as `AttentionBackend.with_sinks`."""
    for dtype in subject.capabilities.dtypes:
        for name in ("grouped-query", "window", "soft-cap"):
            check = _ragged if task == "generate" else _cacheless
            yield f"{name}/{dtype}", partial(check, subject, dtype, _CAUSAL_SPECS[name], method=method)
        if task != "generate" and method == "with_position_bias":
            yield (
                f"bidirectional/{dtype}",
                partial(_cacheless, subject, dtype, _BIDIRECTIONAL_SPECS["bidirectional"], method=method),
            )


def spec_checks(
    changes: Sequence[Mapping[str, Any]], subject: Subject, task: Task
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield the checks of attention whose spec has each of these sets of fields."""
    for dtype in subject.capabilities.dtypes:
        for fields in changes:
            name = ",".join(f"{field}={value}" for field, value in fields.items())
            check = _ragged if task == "generate" else _cacheless
            yield f"{name}/{dtype}", partial(check, subject, dtype, replace(_GROUPED, **fields))


def cache_group_checks(subject: Subject, task: Task) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield the checks of attention that holds only its window."""
    yield "window", partial(_given_back_blocks, subject, replace(_GROUPED, window=5, cache_group=2))


def fp8_cache_checks(subject: Subject, task: Task) -> Iterator[tuple[str, Callable[[], None]]]:
    for dtype in subject.capabilities.dtypes:
        yield f"grouped-query/{dtype}", partial(_ragged, subject, dtype, _GROUPED, cache_dtype=torch.float8_e4m3fn)
    yield "swap", partial(_swap, subject, torch.float8_e4m3fn)


def _given_back_blocks(subject: Subject, spec: AttentionSpec) -> None:
    rig = Rig(subject, "auto", spec, paged=True)
    size = rig.block_size
    rig.cache.allocate(7, 0)
    rig.paged("filling a block with NaN", Span(rig.stream(size, [rig.given_back], broken=True), 0, size))
    long, short = rig.stream(3 * size + 6, [4, 2, 6, 1]), rig.stream(size + 6, [5, 3])
    rig.paged("prompts", Span(long, 0, size + 4), Span(short, 0, size + 3))
    rig.paged("a chunk after blocks were given back", Span(long, size + 4, 3 * size + 3))
    for left in (3, 2, 1):
        spans = (Span(each, len(each) - left, len(each) - left + 1) for each in (long, short))
        rig.paged("decodes after blocks were given back", *spans)


def _allocated(subject: Subject, blocks: int, host_blocks: int = 0, cache_dtype: torch.dtype | None = None) -> Rig:
    rig = Rig(subject, "auto", _GROUPED, paged=True, cache_dtype=cache_dtype)
    rig.cache.allocate(blocks, host_blocks)
    return rig


def _ragged(subject: Subject, dtype: str, spec: AttentionSpec, block_size: int | None = None, **options: Any) -> None:
    """Prompts, later chunks and decodes of unlike lengths over scattered blocks, with a prefix that two share."""
    rig = Rig(subject, dtype, spec, paged=True, block_size=block_size, **options)
    size = rig.block_size
    lengths = (2 * size + 6, 4, size + 2)
    width = -(-max(lengths) // size)
    rig.cache.allocate(4 * width, 0)
    tables = torch.randperm(4 * width).view(4, width).tolist()
    # Leftovers that are finite, so that a failure here is not about NaN.
    for table in tables:
        rig.paged("filling the cache", Span(rig.stream(width * size, table), 0, width * size))
    long, short, late = (rig.stream(length, table) for length, table in zip(lengths, tables, strict=False))
    twin = replace(long, blocks=[long.blocks[0], *tables[3]])

    rig.paged("prompts", Span(long, 0, size + 3), Span(short, 0, 1))
    rig.paged("chunks", Span(long, size + 3, len(long) - 2), Span(short, 1, 2), Span(late, 0, size))
    rig.paged("a shared prefix", Span(twin, size, len(twin) - 2))
    for left in (2, 1):
        rig.paged(
            "decodes", *(Span(each, len(each) - left, len(each) - left + 1) for each in (long, short, late, twin))
        )


def _long_context(subject: Subject) -> None:
    rig = Rig(subject, "auto", replace(_GROUPED, heads=2, kv_heads=1), paged=True)
    blocks = -(-_LONG_CONTEXT // rig.block_size)
    rig.cache.allocate(blocks + 2, 0)
    long, short = rig.stream(_LONG_CONTEXT, torch.randperm(blocks).tolist()), rig.stream(2, (blocks, blocks + 1))
    for start in range(0, _LONG_CONTEXT, 512):
        rig.paged("a long prompt", Span(long, start, min(start + 512, _LONG_CONTEXT - 1)))
    rig.paged("a short prompt", Span(short, 0, 1))
    rig.paged("a long decode", Span(long, _LONG_CONTEXT - 1, _LONG_CONTEXT), Span(short, 1, 2))


def _stale_slots(subject: Subject) -> None:
    rig = _allocated(subject, 12)
    size = rig.block_size
    rig.paged("", Span(rig.stream(12 * size, range(12), broken=True), 0, 12 * size))
    healthy, broken = rig.stream(size + 5, range(11, 5, -1)), rig.stream(size + 5, range(6), broken=True)
    for start, end in ((0, 3), (3, size + 3), (size + 3, size + 4), (size + 4, size + 5)):
        rig.paged(
            "with NaN in unused slots and in another sequence", Span(broken, start, end), Span(healthy, start, end)
        )


def _cacheless(subject: Subject, dtype: str, spec: AttentionSpec, *, method: str | None = None) -> None:
    rig = Rig(subject, dtype, spec, paged=False, method=method)
    rig.cacheless("a ragged batch", [rig.stream(length) for length in (19, 1, 70)])
    rig.cacheless("beside a sequence of NaN", [rig.stream(5, broken=True), rig.stream(9), rig.stream(3, broken=True)])


def _size(subject: Subject) -> None:
    rig = _allocated(subject, 5)
    rig.cache.allocate(9, 0)
    cache = rig.cache
    require(cache.blocks == 9, f"CacheEngine.blocks is {cache.blocks} after allocating 9")
    layers = (layer if isinstance(layer, tuple | list) else (layer,) for layer in cache.layers)
    taken = sum(tensor.nbytes for layer in layers for tensor in layer if isinstance(tensor, Tensor))
    planned = (9 + cache.spare_blocks) * cache.block_bytes
    require(
        taken <= planned, f"CacheEngine.block_bytes has the plan count {planned} bytes, but the cache takes {taken}"
    )


def _stray_writes(subject: Subject) -> None:
    """A bystander holds the blocks on both sides of each that is written."""
    rig = _allocated(subject, 7)
    size = rig.block_size
    bystander, writer = rig.stream(3 * size + 1, (0, 2, 4, 6)), rig.stream(2 * size + 1, (3, 1, 5))
    rig.paged("before any other write", Span(bystander, 0, 3 * size))
    writer.qkv[:, :, _GROUPED.heads + _GROUPED.kv_heads :] *= 1000
    writer.expected = None
    for start, end in ((0, 2 * size - 1), (2 * size - 1, 2 * size), (2 * size, 2 * size + 1)):
        rig.paged("", Span(writer, start, end))
    rig.paged("after writes to other blocks, which strayed from their slots", Span(bystander, 3 * size, 3 * size + 1))


def _copy(subject: Subject) -> None:
    rig = _allocated(subject, 6)
    end = _partly_filled(rig)
    stream, other = rig.stream(end + 1, (1, 4)), rig.stream(end, (5, 2))
    rig.paged("before copying", Span(stream, 0, end), Span(other, 0, end))
    rig.cache.copy([1, 4], [5, 2])
    rig.paged("the source of CacheEngine.copy", Span(stream, end, end + 1))
    rig.paged("the target of CacheEngine.copy", Span(replace(stream, blocks=[5, 2]), end, end + 1))


def _swap(subject: Subject, cache_dtype: torch.dtype | None = None) -> None:
    rig = _allocated(subject, 5, host_blocks=3, cache_dtype=cache_dtype)
    end = _partly_filled(rig)
    stream, size = rig.stream(end + 1, (1, 4)), rig.block_size
    rig.paged("before swapping", Span(stream, 0, end))
    rig.cache.swap_out([1, 4], [2, 0])
    rig.paged("overwriting what was swapped out", Span(rig.stream(5 * size, range(5)), 0, 5 * size))
    rig.cache.swap_in([2, 0], [3, 1])
    rig.paged("after CacheEngine.swap_out and swap_in", Span(replace(stream, blocks=[3, 1]), end, end + 1))


def _partly_filled(rig: Rig) -> int:
    """A length of one and a half blocks. Attention could not tell if two full ones changed places."""
    return rig.block_size * 3 // 2
