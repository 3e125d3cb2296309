from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hotshoe.plugin import AttentionSpec
from hotshoe.portable import PortableAttention, PortableCache, PortableTransfer, blank_pooling_step
from hotshoe_cpu._attention import CpuAttention, CpuCache, step_layout
from tests.support.attention import random_qkv, run_cacheless, run_paged

SPECS = [
    AttentionSpec(heads=9, kv_heads=3, head_size=64, scale=0.125),
    AttentionSpec(heads=1, kv_heads=1, head_size=1, scale=1.0),
    AttentionSpec(heads=4, kv_heads=4, head_size=37, scale=0.3, window=19),
    AttentionSpec(heads=13, kv_heads=1, head_size=80, scale=0.2, soft_cap=2.5),
    AttentionSpec(heads=4, kv_heads=2, head_size=40, scale=0.2, value_size=13, chunk=21),
    AttentionSpec(heads=20, kv_heads=1, head_size=44, scale=0.2, value_size=35, latent=True),
    AttentionSpec(heads=2, kv_heads=1, head_size=24, scale=0.2, value_size=16, latent=True, window=19),
]
LENGTHS = (1, 16, 17, 83, 2)
PORTABLE = PortableAttention(PortableTransfer(torch.device("cpu")))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("dtype", "block_size"), [(torch.float32, 16), (torch.float16, 16), (torch.float16, 32)])
def test_paged(kernels, spec, dtype, block_size):
    sequences = [random_qkv(length, spec) for length in LENGTHS]

    def run(sequences, chunk):
        return run_paged(CpuAttention(kernels), CpuCache, spec, sequences, chunk, block_size, dtype)

    whole = run(sequences, 100)
    assert_close(
        whole, run_paged(PORTABLE, PortableCache, spec, sequences, 100, block_size, dtype), atol=1e-5, rtol=1e-5
    )
    for chunk in (1, 7, 16):
        assert_close(run(sequences, chunk), whole, atol=0, rtol=0)
    assert torch.equal(run(sequences[3:4], 100)[0], whole[3])


@pytest.mark.parametrize("start", [400, 398, 399])
@pytest.mark.parametrize("drafts", [2, 4])
def test_sequences_that_share_blocks_see_each_others_new_keys(kernels, start, drafts):
    """Drafted tokens may come as sequences of their own."""
    spec, attention = AttentionSpec(heads=1, kv_heads=1, head_size=16, scale=0.25), CpuAttention(kernels)
    query, key, value = random_qkv(start + drafts, spec)

    def attend(rows, query_lens, context_lens, cache):
        tables = np.tile(np.arange(26, dtype=np.int32), (len(query_lens), 1))
        layout = step_layout(np.array(query_lens, np.int32), np.array(context_lens, np.int32), tables)
        return attention.paged(query[rows], key[rows], value[rows], cache, layout, spec)

    cache, rows = torch.zeros(26, 1, 1, 32, 16), torch.arange(start, start + drafts)
    attend(slice(start), [start], [start], cache)
    expected = attend(rows, [drafts], [start + drafts], cache.clone())
    for _ in range(20):
        assert torch.equal(attend(rows, [1] * drafts, (rows + 1).tolist(), cache.clone()), expected)


LONG_SPECS = [
    AttentionSpec(heads=2, kv_heads=1, head_size=6, scale=0.4),
    AttentionSpec(heads=1, kv_heads=1, head_size=6, scale=0.4, window=30),
    AttentionSpec(heads=2, kv_heads=1, head_size=8, scale=0.4, value_size=5, latent=True, chunk=520),
]


@pytest.mark.parametrize("spec", LONG_SPECS)
@pytest.mark.parametrize("products", [None, torch.float16])
def test_threads_that_share_a_long_sequence_give_the_same_bits(make_kernels, spec, products):
    sequences = [random_qkv(length, spec) for length in (1040, 20)]
    alone, shared = (
        run_paged(CpuAttention(make_kernels(threads), products), CpuCache, spec, sequences, chunk, 16, torch.float16)
        for threads, chunk in ((1, 700), (3, 37))
    )
    assert_close(shared, alone, atol=0, rtol=0)
    expected = run_paged(PORTABLE, PortableCache, spec, sequences, 700, 16, torch.float16)
    assert_close(alone, expected, atol=1e-2 if products else 1e-5, rtol=1e-5)


@pytest.mark.parametrize("spec", [*SPECS, *(replace(spec, causal=False) for spec in SPECS)])
def test_cacheless(kernels, spec):
    sequences = [random_qkv(length, spec) for length in LENGTHS]
    together = run_cacheless(CpuAttention(kernels), spec, sequences)
    assert_close(together, run_cacheless(PORTABLE, spec, sequences), atol=1e-5, rtol=1e-5)
    assert torch.equal(run_cacheless(CpuAttention(kernels), spec, sequences[3:4])[0], together[3])


def test_the_half_precision_cache_rounds_like_torch_but_saturates(kernels):
    spec = AttentionSpec(heads=1, kv_heads=1, head_size=4000, scale=1.0)
    value = torch.randn(4000) * 10 ** torch.linspace(-9, 6, 4000)
    value[:6] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 65519, -1e30, torch.nan])
    zeros = torch.zeros(1, 1, 4000)
    (result,) = run_paged(
        CpuAttention(kernels), CpuCache, spec, [(zeros, zeros, value[None, None])], 1, 16, torch.float16
    )
    assert_close(result[0, 0], value.clamp(-65504, 65504).half().float(), atol=0, rtol=0, equal_nan=True)


def test_nan_reaches_its_own_sequence_and_no_other(kernels):
    sequences = [random_qkv(20, SPECS[0]) for _ in range(2)]
    sequences[0][1][5] = torch.nan
    broken, healthy = run_paged(CpuAttention(kernels), CpuCache, SPECS[0], sequences, 8)
    assert broken[5:].isnan().all()
    assert healthy.isfinite().all()


@pytest.mark.parametrize(
    ("queries", "context", "table", "message"),
    [
        (2, 2, [3], "outside the cache"),
        (2, 17, [0], "do not agree"),
        (2, 1, [0], "do not agree"),
        (3, 3, [0], "add up"),
    ],
)
def test_a_layout_that_would_stray_is_refused(kernels, queries, context, table, message):
    layout = step_layout(np.array([queries]), np.array([context]), np.array([table]))
    with pytest.raises(RuntimeError, match=message):
        CpuAttention(kernels).paged(*random_qkv(2, SPECS[1]), torch.zeros(3, 1, 1, 32, 16), layout, SPECS[1])


@pytest.mark.parametrize("spec", [*SPECS[:4], replace(SPECS[2], causal=False)])
@pytest.mark.parametrize("reach", [0, 3, 40, None])
def test_position_bias_and_lookahead(kernels, spec, reach):
    step = blank_pooling_step(LENGTHS)
    qkv = random_qkv(sum(LENGTHS), spec)
    if reach is None:
        to_the_end = torch.from_numpy(np.repeat(step.query_lens, LENGTHS) - step.positions - 1)
        method, extra = "with_lookahead", torch.minimum(torch.randint(30, to_the_end.shape), to_the_end).int()
    else:
        method, extra = "with_position_bias", torch.randn(spec.heads, 2 * reach + 1)
    found, expected = (
        getattr(backend, method)(*qkv, None, backend.prepare(step), spec, extra)
        for backend in (CpuAttention(kernels), PORTABLE)
    )
    assert_close(found, expected, atol=1e-5, rtol=1e-5)
