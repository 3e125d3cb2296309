"""The attention kernels, in the interpreter, against attention worked out one query at a time."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch

from hotshoe.plugin import AttentionSpec
from hotshoe.portable import PortableAttention, PortableCache, PortableTransfer, blank_generation_step
from hotshoe_triton._attention import TritonAttention
from hotshoe_triton._layout import Work
from tests.platforms.gpu.chips import chip
from tests.support.attention import expected_attention, random_qkv, run_cacheless, run_paged

pytestmark = pytest.mark.usefixtures("interpreted")


def spec_of(heads, kv_heads, head_size, **fields):
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=head_size**-0.5, **fields)


def backend(name="sm80"):
    return TritonAttention(PortableTransfer(torch.device("cpu")), chip(name))


def problems(spec, lengths, dtype=torch.float32):
    return [[part.to(dtype) for part in random_qkv(length, spec)] for length in lengths]


def assert_attends(results, sequences, spec):
    for result, qkv in zip(results, sequences, strict=True):
        assert result.dtype == qkv[0].dtype
        tolerance = max(1e-5, 2 * torch.finfo(result.dtype).eps)
        torch.testing.assert_close(result.float(), expected_attention(*qkv, spec), rtol=tolerance, atol=tolerance)


def decode_step(contexts, tables, block_size):
    contexts, tables = np.array(contexts, np.int32), np.array(tables, np.int32)
    slots = tables[np.arange(len(tables)), (contexts - 1) // block_size] * block_size + (contexts - 1) % block_size
    return replace(blank_generation_step([1] * len(tables), contexts, block_size), slots=slots, block_tables=tables)


CASES = [
    ("sm80", torch.float32, spec_of(3, 1, 12)),
    ("sm80", torch.float32, spec_of(2, 2, 80, window=19, soft_cap=1.5)),
    ("sm75", torch.float16, spec_of(2, 1, 5, window=1)),
    ("sm90", torch.bfloat16, spec_of(6, 2, 64, soft_cap=2.0)),
    ("gfx942", torch.float16, spec_of(2, 1, 256, window=40)),
]


@pytest.mark.parametrize(
    ("name", "dtype", "spec", "chunk", "block_size"),
    [(*case, *((100, 16), (33, 4))[index % 2]) for index, case in enumerate(CASES)],
)
def test_paged(name, dtype, spec, chunk, block_size):
    sequences = problems(spec, [34, 1, 67], dtype)
    results = run_paged(backend(name), PortableCache, spec, sequences, chunk, block_size, dtype)
    assert_attends(results, sequences, spec)


@pytest.mark.parametrize(("name", "dtype", "spec"), CASES[:4])
def test_cacheless(name, dtype, spec):
    spec = replace(spec, causal=name == "sm90")
    sequences = problems(spec, [1, 70, 9], dtype)
    assert_attends(run_cacheless(backend(name), spec, sequences), sequences, spec)


def test_a_neighbour_of_nan_changes_nothing():
    spec = spec_of(2, 1, 8, causal=False)
    sequences = problems(spec, [5, 3, 5])
    sequences[1] = [part * torch.nan for part in sequences[1]]
    assert_attends(run_cacheless(backend(), spec, sequences)[::2], sequences[::2], spec)


@pytest.mark.parametrize("spec", [spec_of(4, 2, 12), spec_of(18, 1, 8, window=300)])
def test_decodes_split_along_long_contexts(spec):
    contexts, attention = [600, 1, 40], backend()
    assert len(attention.prepare(decode_step(contexts, np.zeros((3, 38)), 16)).decodes) == 5
    sequences = problems(spec, contexts)
    tables = np.random.default_rng(0).permutation(3 * 38).reshape(3, 38)
    cache = torch.full((tables.size, 16, 2, spec.kv_heads, spec.head_size), torch.nan)
    for table, (_, key, value) in zip(tables, sequences, strict=True):
        past = np.arange(len(key) - 1)
        cache[table[past // 16], past % 16] = torch.stack((key, value), 1)[:-1]

    newest = [torch.stack([qkv[part][-1] for qkv in sequences]) for part in range(3)]
    result = attention.paged(*newest, cache, attention.prepare(decode_step(contexts, tables, 16)), spec)
    expected = torch.stack([expected_attention(*qkv, spec)[-1] for qkv in sequences])
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)


def test_a_narrower_cache_saturates_and_only_the_slot_is_written():
    spec, attention = spec_of(1, 1, 4), backend()
    entry, cache = torch.tensor([[[1e6, -1e6, 0.5, torch.nan]]]), torch.zeros(3, 2, 2, 1, 4).half()
    attention.paged(entry, entry, -entry, cache, attention.prepare(decode_step([1], [[1]], 2)), spec)
    expected = torch.zeros_like(cache)
    expected[1, 0, :, 0] = torch.tensor([[65504, -65504, 0.5, torch.nan], [-65504, 65504, -0.5, torch.nan]])
    torch.testing.assert_close(cache, expected, rtol=0, atol=0, equal_nan=True)


def test_slots_beyond_two_to_the_31_elements():
    spec, attention, blocks = spec_of(1, 1, 64), backend(), 2**20 + 2
    try:
        pages = mmap.mmap(-1, blocks * 16 * 2 * 64 * 2)  # only those that are touched take memory
    except OSError:
        pytest.skip("cannot map 4 GiB")
    cache = torch.frombuffer(pages, dtype=torch.float16).view(blocks, 16, 2, 1, 64)
    ((query, key, value),) = problems(spec, [1], torch.float16)
    result = attention.paged(query, key, value, cache, attention.prepare(decode_step([1], [[blocks - 1]], 16)), spec)
    assert torch.equal(cache[-1, 0], torch.cat((key, value)))
    assert torch.equal(result, value)


def test_one_long_context_among_short_ones_is_shared_evenly():
    contexts, card = [32768] + [200] * 16, chip("sm90")
    spans = Work(blank_generation_step([1] * 17, contexts, 16), card.processors).decodes
    keys = spans[:, 3] / spans[:, 7]
    assert keys.sum() == pytest.approx(sum(contexts))
    assert keys.max() < 1.05 * sum(contexts) / card.processors


def test_a_sink_counts_once_in_a_split_decode():
    spec, sinks = spec_of(2, 1, 8), torch.tensor([6.0, -1.0])
    step = decode_step([2400], [np.arange(150)], 16)
    cache, qkv = torch.randn(150, 16, 2, 1, 8), random_qkv(1, spec)
    ours, portable = backend(), PortableAttention(PortableTransfer(torch.device("cpu")))
    assert len(ours.prepare(step).decodes) == 10
    torch.testing.assert_close(
        *(each.with_sinks(*qkv, cache, each.prepare(step), spec, sinks) for each in (ours, portable))
    )


def test_the_fp8_cache_rounds_as_torch_does():
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    between = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat((levels, between, between * 1.0001, between * 0.9999, torch.tensor([449, 1e9, torch.inf])))
    entry = torch.cat((sizes, torch.full((512 - len(sizes),), torch.nan))).view(1, 8, 64)
    spec, attention, cache = spec_of(8, 8, 64), backend(), torch.zeros(1, 1, 2, 8, 64).to(torch.float8_e4m3fn)
    attention.paged(entry, entry, -entry, cache, attention.prepare(decode_step([1], [[0]], 1)), spec)
    expected = torch.cat((entry, -entry)).clamp(-448, 448).to(torch.float8_e4m3fn)
    torch.testing.assert_close(cache[0, 0].float(), expected.float(), rtol=0, atol=0, equal_nan=True)
