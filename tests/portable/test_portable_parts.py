"""The portable parts are every other backend's reference, so they are checked against independent ones."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hotshoe.plugin import AttentionSpec, CacheSpec, Precision
from hotshoe.portable import PortableAttention, PortableCache, PortableOps, PortableTransfer, _attention
from hotshoe_cpu._attention import CpuCache
from tests.support.attention import expected_attention, random_qkv, run_cacheless, run_paged

HOST = torch.device("cpu")
PLAIN = AttentionSpec(heads=6, kv_heads=2, head_size=10, scale=0.4)
SPECS = [PLAIN, replace(PLAIN, window=5), replace(PLAIN, soft_cap=1.5, kv_heads=6)]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(_attention, "_TILE_SCORES", 300)
    monkeypatch.setattr(_attention, "_TILE_KEYS", 40)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("chunk", [1, 6, 100])
def test_paged_attention(spec, chunk):
    sequences = [random_qkv(length, spec) for length in (1, 19, 45, 7)]
    results = run_paged(PortableAttention(PortableTransfer(HOST)), PortableCache, spec, sequences, chunk, block_size=4)
    assert_close(results, [expected_attention(*qkv, spec) for qkv in sequences])


@pytest.mark.parametrize("spec", [*SPECS, *(replace(spec, causal=False) for spec in SPECS)])
def test_cacheless_attention(spec):
    sequences = [random_qkv(length, spec) for length in (1, 19, 45, 1)]
    results = run_cacheless(PortableAttention(PortableTransfer(HOST)), spec, sequences)
    assert_close(list(results), [expected_attention(*qkv, spec) for qkv in sequences])


@pytest.mark.parametrize("cache_class", [PortableCache, CpuCache])
def test_copies_and_swaps_move_whole_blocks_and_nothing_else(cache_class):
    cache = cache_class(CacheSpec(layers=tuple(SPECS), block_size=16, dtype=torch.float16, device=HOST))
    cache.spare_blocks = 1
    cache.allocate(5, 3)
    assert sum(layer.nbytes for layer in cache.layers) == 6 * cache.block_bytes
    before = [layer.normal_().clone() for layer in cache.layers]
    cache.swap_out([1, 4], [2, 0])
    cache.copy([0], [4])
    cache.swap_in([0, 2], [2, 3])
    assert_close(list(cache.layers), [layer[[0, 1, 4, 1, 0, 5]] for layer in before], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [(1, 0, 40, 1), (0.5, 0, 40, 1), (2, 0, 7, 1), (1, 0, 40, 0.6), (1.3, 0.2, 40, 1), (1.5, 0.02, 12, 0.8)],
)
def test_sampling_has_the_distribution_that_transformers_gives(temperature, min_p, top_k, top_p):
    logits, draws = torch.randn(1, 40) * 2, 4000
    warped = logits / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    expected = warped.softmax(-1)[0]

    ops = PortableOps(HOST, Precision(weights=None, activations=torch.float32, cache=torch.float32))
    settings = [torch.full((draws,), value) for value in (float(temperature), float(min_p), top_k, float(top_p))]
    drawn = ops.sample(logits.expand(draws, -1), *settings, torch.arange(draws) / draws)
    counts = drawn.bincount(minlength=40)
    assert_close(counts / draws, expected, atol=1.1 / draws, rtol=0)
    assert not counts[expected == 0].any()
