"""Features: mechanisms that some models need, and that a part written before them cannot know about."""

from typing import Any, Literal

Feature = Literal[
    "attention_sinks",
    "chunked_attention",
    "narrow_values",
    "latent_attention",
    "position_bias",
    "lookahead",
    "cache_groups",
    "fp8_cache",
]
"""The features that this release knows. Later ones add more.

- "attention_sinks": `AttentionBackend.with_sinks`.
- "chunked_attention": `AttentionSpec.chunk`.
- "narrow_values": `AttentionSpec.value_size`, in the attention backend and the cache.
- "latent_attention": `AttentionSpec.latent`, with any `value_size`, in both too.
- "position_bias": `AttentionBackend.with_position_bias`.
- "lookahead": `AttentionBackend.with_lookahead`.
- "cache_groups": `AttentionSpec.cache_group`, in the attention backend, the cache and the runner. It only saves
  memory, so without it the same parts run, and every layer holds whole contexts.
- "fp8_cache": a `CacheSpec.dtype` of float8_e4m3fn, in the attention backend and the cache. Keys and values are
  rounded to it with no scale, and saturate.
"""


class _Part:
    """An attention backend, a cache engine or a runner, which states the features that it has."""

    supported_features: tuple[Feature, ...] = ()
    """The features that this part implements. Set it on the class, or on the instance if it depends on the chip.

    It is not inherited: a subclass may have changed something that its parent's code for a feature relies on,
    such as the cache's layout. One that has not says `supported_features = Parent.supported_features`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "supported_features" not in vars(cls):
            cls.supported_features = ()
