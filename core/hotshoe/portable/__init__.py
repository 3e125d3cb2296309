"""Every plugin interface in plain torch: the default on any device, and the reference for faster parts."""

from hotshoe.portable._attention import PortableAttention
from hotshoe.portable._cache import PortableCache
from hotshoe.portable._ops import PortableMatrix, PortableOps
from hotshoe.portable._platform import PortablePlatform
from hotshoe.portable._pooler import Pooler
from hotshoe.portable._runners import PortableGenerationRunner, PortablePoolingRunner
from hotshoe.portable._sampler import PendingSamples, Sampler

__all__ = [
    "PendingSamples",
    "Pooler",
    "PortableAttention",
    "PortableCache",
    "PortableGenerationRunner",
    "PortableMatrix",
    "PortableOps",
    "PortablePlatform",
    "PortablePoolingRunner",
    "Sampler",
]
