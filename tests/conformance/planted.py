"""Plugins with one bug each, the checks that should catch it, and words that the message should have."""

from dataclasses import replace

import numpy as np
import torch

from hotshoe.plugin import Capabilities, Precision, SchedulingLimits
from hotshoe.portable import (
    PortableAttention,
    PortableCache,
    PortableGenerationRunner,
    PortableOps,
    PortablePoolingRunner,
    PortableTransfer,
    pad_inputs,
)
from tests.support.platforms import HostPlatform

BUGS = {}


class Sound(HostPlatform):
    def capabilities(self):
        return Capabilities(dtypes=("float32", "bfloat16"), block_sizes=(16,))


def planted(check, words):
    """Registers a platform that is sound but for the decorated part."""

    def register(part):
        makers = {
            PortableOps: ("ops", lambda self, precision: part(self.device, precision)),
            PortableAttention: ("attention", lambda self, precision: part(self.transfer())),
            PortableCache: ("cache_engine", lambda self, spec: part(spec)),
            PortableGenerationRunner: ("generation_runner", lambda self, setup: part(setup)),
            PortablePoolingRunner: ("pooling_runner", lambda self, setup: part(setup)),
            PortableTransfer: ("transfer", lambda self: part(self.device)),
        }
        maker = makers.get(part.__base__)
        BUGS[part.__name__] = (type(part.__name__, (Sound,), dict([maker])) if maker else part, check, words)
        return part

    return register


@planted("ops/rms_norm/*", "Ops.rms_norm")
class DroppedEpsilon(PortableOps):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 1e-6)


@planted("ops/add_layer_norm/*", "changed one of its arguments")
class ResidualOverwritten(PortableOps):
    def add_layer_norm(self, x, residual, weight, bias, eps):
        return self.layer_norm(residual.add_(x), weight, bias, eps), residual


@planted("ops/rotary/*", "Ops.rotary")
class RotatesNeighbours(PortableOps):
    def rotary(self, x, angles):
        return super().rotary(torch.cat((x[..., ::2], x[..., 1::2]), -1), angles)


@planted("ops/activation/float32", "gelu")
class ApproximateGelu(PortableOps):
    def activation(self, x, kind):
        return super().activation(x * 1.002 if kind == "gelu" else x, kind)


@planted("ops/gated_activation/*", "Ops.gated_activation")
class StridesIgnored(PortableOps):
    def gated_activation(self, x, kind):
        return super().gated_activation(x.as_strided(x.shape, (x.shape[1], 1)), kind)


@planted("weights/int8/*", "Ops.eight_bit")
class DroppedScale(PortableOps):
    def eight_bit(self, weight):
        return super().eight_bit(replace(weight, scales=weight.scales[:1].expand_as(weight.scales)))


@planted("weights/fp8/*", "NaN")
class Fp8RangeNotAdapted(PortableOps):
    def eight_bit(self, weight):
        values = weight.values.float()
        return super().eight_bit(replace(weight, values=values.masked_fill(values.abs() > 240, torch.nan)))


@planted("weights/4bit/*", "permutation")
class DroppedPermutation(PortableOps):
    def four_bit(self, weight):
        return super().four_bit(replace(weight, permutation=None))


@planted("weights/packed/*", "with offsets")
class DroppedOffsets(PortableOps):
    def packed(self, weight):
        return super().packed(replace(weight, offsets=None, group_offsets=None))


@planted("weights/int8/float32", "integer products")
class ActivationsRoundedTooFar(PortableOps):
    def eight_bit(self, weight):
        matrix = super().eight_bit(weight)
        if weight.integer_products:
            matrix.linear = lambda x, bias, exact=matrix.linear: exact((x * 2).round() / 2, bias)
        return matrix


@planted("ops/experts/4bit/*", "renormalize=False")
class SharesAlwaysRenormalised(PortableOps):
    def experts(self, weights):
        return super().experts(replace(weights, renormalize=True))


@planted("ops/sample", "top_p")
class TopPIgnored(PortableOps):
    def sample(self, logits, temperature, min_p, top_k, top_p, uniform):
        return super().sample(logits, temperature, min_p, top_k, torch.ones_like(top_p), uniform)


@planted("attention/paged/*", "AttentionBackend.paged")
class SlotOffByOne(PortableAttention):
    def paged(self, query, key, value, cache, metadata, spec):
        slots = (metadata.slots + 1) % (cache.shape[0] * cache.shape[1])
        return super().paged(query, key, value, cache, metadata._replace(slots=slots), spec)


@planted("attention/paged/*", "AttentionBackend.paged")
class DroppedAttentionScale(PortableAttention):
    def paged(self, query, key, value, cache, metadata, spec):
        return super().paged(query, key, value, cache, metadata, replace(spec, scale=spec.head_size**-0.5))


@planted("attention/paged/window/*", "AttentionBackend.paged")
class WindowOffByOne(PortableAttention):
    def paged(self, query, key, value, cache, metadata, spec):
        return super().paged(query, key, value, cache, metadata, replace(spec, window=spec.window and spec.window + 1))


@planted("attention/paged/grouped-query/*", "AttentionBackend.paged")
class KeyHeadsReversed(PortableAttention):
    def paged(self, query, key, value, cache, metadata, spec):
        return super().paged(query, key.flip(1), value.flip(1), cache, metadata, spec)


@planted("attention/paged/*", "AttentionBackend.paged")
class BlocksAssumedAdjacent(PortableAttention):
    def paged(self, query, key, value, cache, metadata, spec):
        tables = metadata.block_tables
        adjacent = (tables[:, :1] + torch.arange(tables.shape[1])) % len(cache)
        return super().paged(query, key, value, cache, metadata._replace(block_tables=adjacent), spec)


@planted("attention/paged/stale-slots", "NaN in unused slots")
class StaleSlotsTimesZero(PortableAttention):
    def paged(self, query, key, value, cache, metadata, spec):
        mixed = super().paged(query, key, value, cache, metadata, spec)
        return mixed + 0 * cache[metadata.slots // cache.shape[1]].sum((1, 2, 3, 4))[:, None, None]


@planted("cache/stray-writes", "strayed from their slots")
class WritesPastItsSlot(PortableAttention):
    def paged(self, query, key, value, cache, metadata, spec):
        storage = cache.flatten(0, 1)
        storage[(metadata.slots[-1] + 1) % len(storage), 1] = value[-1]
        return super().paged(query, key, value, cache, metadata, spec)


@planted("attention/cacheless/bidirectional/*", "AttentionBackend.cacheless")
class AlwaysCausal(PortableAttention):
    def cacheless(self, query, key, value, metadata, spec):
        return super().cacheless(query, key, value, metadata, replace(spec, causal=True))


@planted("cache/swap", "swap_in")
class SwapSortsItsBlocks(PortableCache):
    def swap_in(self, host_blocks, blocks):
        super().swap_in(sorted(host_blocks), blocks)


@planted("cache/copy", "CacheEngine.copy")
class CopyGoesBackwards(PortableCache):
    def copy(self, sources, destinations):
        super().copy(destinations, sources)


@planted("cache/size", "block_bytes")
class ValuesNotCounted(PortableCache):
    @property
    def block_bytes(self):
        return super().block_bytes // 2


@planted("models/*/embed/*", "pooling runner")
class PaddingLeaks(PortablePoolingRunner):
    def submit(self, step):
        lengths = step.query_lens.copy()
        lengths[-1] += 3
        padded = replace(pad_inputs(step, lengths.sum()), query_lens=lengths)
        return self.setup.pooler(self.model(self.prepare(padded)), step)


@planted("models/*/generate/*", "a decode step of the generation runner")
class StaleGraphInputs(PortableGenerationRunner):
    """Captures a decode graph for each size, and forgets to refresh its positions."""

    def prepare(self, step):
        batch = super().prepare(step)
        if step.query_lens.max() > 1:
            return batch
        captured = vars(self).setdefault("captured", {})
        return batch._replace(positions=captured.setdefault(len(step.positions), batch.positions))


@planted("models/*/generate/*", "generation runner")
class CarriedTokensIgnored(PortableGenerationRunner):
    def limits(self):
        return SchedulingLimits(overlaps_steps=True)

    def prepare(self, step):
        return super().prepare(replace(step, carried=None))


@planted("engine/sampling", "allowed_token_ids")
class SamplingOptionsLost(PortableGenerationRunner):
    def submit(self, step):
        return super().submit(replace(step, sampling=replace(step.sampling, allowed=None)))


@planted("engine/prefix-cache", "generation runner")
class PromptsAssumedToStartAtZero(PortableGenerationRunner):
    def prepare(self, step):
        restarted = np.concatenate([np.arange(length, dtype=np.int32) for length in step.query_lens])
        return super().prepare(replace(step, positions=restarted) if step.query_lens.max() > 1 else step)


@planted("engine/lora", "generation runner")
class AdaptersReadOnce(PortableOps):
    def add_lora(self, y, x, slots, a, b, ranks, outputs):
        first_seen = vars(self).setdefault("first_seen", {})
        return super().add_lora(y, x, slots, a, first_seen.setdefault(id(b), b.clone()), ranks, outputs)


@planted("engine/images", "after images, the generation runner")
class ImageTokensClamped(PortableGenerationRunner):
    def prepare(self, step):
        return super().prepare(replace(step, token_ids=step.token_ids.clip(min=0)))


@planted("platform/transfer", "int64")
class NarrowsIntegers(PortableTransfer):
    def download(self, tensors):
        return super().download([each.int() if each.dtype == torch.int64 else each for each in tensors])


@planted("platform/capabilities", "pooling_runner")
class NoPoolingRunner(Sound):
    def pooling_runner(self, setup):
        raise NotImplementedError


@planted("platform/capabilities", "Capabilities.tasks is empty")
class DeclaresNothing(Sound):
    def capabilities(self):
        return Capabilities(tasks=(), dtypes=())


@planted("platform/capabilities", "not float32 throughout")
class HalfCacheInFloat32(Sound):
    def precision(self, dtype):
        return Precision(weights=torch.float32, activations=torch.float32, cache=torch.float16)
