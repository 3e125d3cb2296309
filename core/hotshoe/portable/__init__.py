"""Every plugin interface in plain torch: the default on any device, and the reference for faster parts."""

from hotshoe.portable._attention import PortableAttention, masked_attention, visible_keys
from hotshoe.portable._bucketed_attention import BucketedAttention, BucketedCache
from hotshoe.portable._bucketed_runners import BucketedGenerationRunner, BucketedPoolingRunner
from hotshoe.portable._cache import PortableCache
from hotshoe.portable._compiler import CompilerPlatform
from hotshoe.portable._matrices import PortableMatrix, dequantize
from hotshoe.portable._ops import PortableOps
from hotshoe.portable._platform import PortablePlatform
from hotshoe.portable._pooler import Pooler
from hotshoe.portable._runners import PortableGenerationRunner, PortablePoolingRunner
from hotshoe.portable._sampler import PendingSamples, Sampler
from hotshoe.portable._shapes import (
    Buckets,
    StepBuckets,
    blank_generation_step,
    blank_pooling_step,
    pad_decodes,
    pad_inputs,
    pad_prompts,
)
from hotshoe.portable._tracing import TracedGraph
from hotshoe.portable._transfer import PinnedTransfer, PortableTransfer

__all__ = [
    "BucketedAttention",
    "BucketedCache",
    "BucketedGenerationRunner",
    "BucketedPoolingRunner",
    "Buckets",
    "CompilerPlatform",
    "PendingSamples",
    "PinnedTransfer",
    "Pooler",
    "PortableAttention",
    "PortableCache",
    "PortableGenerationRunner",
    "PortableMatrix",
    "PortableOps",
    "PortablePlatform",
    "PortablePoolingRunner",
    "PortableTransfer",
    "Sampler",
    "StepBuckets",
    "TracedGraph",
    "blank_generation_step",
    "blank_pooling_step",
    "dequantize",
    "masked_attention",
    "pad_decodes",
    "pad_inputs",
    "pad_prompts",
    "visible_keys",
]
