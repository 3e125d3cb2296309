"""Ragged attention problems, and their answer worked out one query at a time in float64."""

import numpy as np
import torch

from hotshoe.plugin import CacheSpec, GenerationStep
from hotshoe.portable import blank_pooling_step


def random_qkv(length, spec):
    """Slices of one wider tensor, as a fused projection gives them."""
    heads = (spec.heads, spec.kv_heads, spec.kv_heads)
    return torch.randn(length, sum(heads), spec.head_size).split(heads, dim=1)


def with_values_of(spec, query, key, value):
    return query, key, (key if spec.latent else value)[..., : spec.output_size]


def expected_attention(query, key, value, spec):
    key, value = (each.double().repeat_interleave(spec.heads // spec.kv_heads, dim=1) for each in (key, value))
    results = []
    for position, vector in enumerate(query.double()):
        seen = [
            other
            for other in range(len(key))
            if (other <= position or not spec.causal) and (spec.window is None or abs(other - position) < spec.window)
        ]
        scores = (key[seen] * vector).sum(-1) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        results.append((scores.softmax(0)[..., None] * value[seen]).sum(0))
    return torch.stack(results).float()


def run_cacheless(backend, spec, sequences):
    lengths = np.array([len(query) for query, _, _ in sequences], np.int32)
    step = blank_pooling_step(lengths)
    packed = torch.cat([torch.cat(qkv, dim=1) for qkv in sequences]).split(
        (spec.heads, spec.kv_heads, spec.kv_heads), 1
    )
    return backend.cacheless(*with_values_of(spec, *packed), backend.prepare(step), spec).split(lengths.tolist())


def run_paged(backend, cache_class, spec, sequences, chunk, block_size=16, dtype=torch.float32):
    """Feed all sequences together, `chunk` tokens of each a step, over scattered blocks that start out as NaN."""
    lengths = [len(query) for query, _, _ in sequences]
    width = -(-max(lengths) // block_size)
    cache = cache_class(CacheSpec(layers=(spec,), block_size=block_size, dtype=dtype, device=torch.device("cpu")))
    cache.allocate(len(sequences) * width + 1, 0)
    storage = cache.layers[0].fill_(torch.nan)
    blocks = np.random.default_rng(0).permutation(len(storage)).astype(np.int32)
    tables, unused = blocks[1:].reshape(len(sequences), width), blocks[0]

    results = [[] for _ in sequences]
    for start in range(0, max(lengths), chunk):
        spans = {i: np.arange(start, min(start + chunk, length)) for i, length in enumerate(lengths) if length > start}
        slots = [tables[i][span // block_size] * block_size + span % block_size for i, span in spans.items()]
        positions = np.concatenate(list(spans.values())).astype(np.int32)
        step = GenerationStep(
            token_ids=np.zeros_like(positions),
            positions=positions,
            query_lens=np.array([len(span) for span in spans.values()], np.int32),
            context_lens=np.array([span[-1] + 1 for span in spans.values()], np.int32),
            slots=np.concatenate(slots).astype(np.int32),
            block_tables=tables[list(spans)],
            block_size=block_size,
            sampling=None,
        )
        packed = [torch.cat([sequences[i][part][span] for i, span in spans.items()]) for part in range(3)]
        mixed = backend.paged(*with_values_of(spec, *packed), storage, backend.prepare(step), spec)
        for i, part in zip(spans, mixed.split(step.query_lens.tolist()), strict=True):
            results[i].append(part)
    assert storage[unused].isnan().all()
    return [torch.cat(parts) for parts in results]
