"""Matches the features that a model and the options need with those that a platform's parts have.

To add a feature: name it in `hotshoe.plugin.Feature`, give it a line in `RULES`, state it on the portable parts
that implement it, and add its checks to `conformance/_feature_checks.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import DeviceError, ModelLoadError
from hotshoe.layers import Model, ModelContext, WeightedLayer
from hotshoe.plugin import (
    AttentionSpec,
    CacheSpec,
    Feature,
    GenerationResult,
    GenerationSetup,
    GenerationStep,
    ModelRunner,
    Platform,
    PoolingResult,
    PoolingSetup,
    PoolingStep,
    Precision,
    StepHandle,
)
from hotshoe.portable import (
    Pooler,
    PortableAttention,
    PortableCache,
    PortableGenerationRunner,
    PortablePoolingRunner,
    Sampler,
)

PartName = Literal["attention", "cache", "runner"]
WorkT = TypeVar("WorkT")

_PLAIN_LAYER = AttentionSpec(heads=1, kv_heads=1, head_size=64, scale=1.0)


@dataclass(frozen=True)
class Rule:
    """Which parts must have a feature, and which options need it whatever the model."""

    parts: tuple[PartName, ...]
    needed_by_options: Callable[[EngineArgs], bool] = lambda args: False


RULES: dict[Feature, Rule] = {
    "attention_sinks": Rule(parts=("attention",)),
    "chunked_attention": Rule(parts=("attention",)),
    "position_bias": Rule(parts=("attention",)),
    "lookahead": Rule(parts=("attention",)),
    "narrow_values": Rule(parts=("attention", "cache")),
    "latent_attention": Rule(parts=("attention", "cache")),
    "cache_groups": Rule(parts=("attention", "cache", "runner")),
    "fp8_cache": Rule(parts=("attention", "cache"), needed_by_options=lambda args: args.kv_cache_dtype != "auto"),
}


class MissingFeatureError(DeviceError):
    """Neither the platform's own parts nor the portable ones can provide a feature."""


class PartsChoice(NamedTuple):
    """The platform to run on, and the line for the log if that is not wholly the plugin's own."""

    platform: Platform
    fallback_notice: str | None = None


def choose_parts(platform: Platform, model: Model, context: ModelContext, args: EngineArgs) -> PartsChoice:
    """Keep the platform's attention, cache and runner if they have every needed feature, or else replace all three.

    They go together because the backend reads the cache's layout, and the runner pads and captures for the backend.
    """
    needed = _needed_features(model, args)
    if not needed:
        return PartsChoice(platform)
    own_parts = _sample_parts(platform, model, context)
    gaps = _gaps(needed, own_parts)
    if not gaps:
        return PartsChoice(platform)

    problem = f"{args.model} needs features that this device's plugin lacks ({gaps})"
    if not platform.capabilities().portable_fallback:
        raise MissingFeatureError(f"{problem}, and the portable parts cannot run on the device")
    fallback = cast(Platform, _PortableFallback(platform, own_parts["runner"]))
    if portable_gaps := _gaps(needed, _sample_parts(fallback, model, context)):
        raise MissingFeatureError(f"{problem}, and so do the portable parts ({portable_gaps})")
    return PartsChoice(fallback, f"{problem}; using the portable attention, cache and runner, which are slower")


def has_feature(platform: Platform, model: Model, context: ModelContext, feature: Feature) -> bool:
    """Say whether a platform's parts have a feature that a model can also do without."""
    return not _gaps([feature], _sample_parts(platform, model, context))


def _needed_features(model: Model, args: EngineArgs) -> list[Feature]:
    needed = {feature for feature, rule in RULES.items() if rule.needed_by_options(args)}
    for module in model.modules():
        if isinstance(module, Model | WeightedLayer):
            needed.update(module.needed_features)
    if unknown := sorted(needed - RULES.keys()):
        raise ModelLoadError(f"{args.model} needs the feature {unknown[0]!r}, which this release of Hotshoe lacks")
    return sorted(needed)


def _gaps(needed: list[Feature], parts: Mapping[PartName, object]) -> str:
    """List which part lacks which feature. Pooling has no cache to lack any."""
    gaps = []
    for feature in needed:
        for name in RULES[feature].parts:
            if name in parts and feature not in getattr(parts[name], "supported_features", ()):
                gaps.append(f"{feature} in its {name}")
    return ", ".join(gaps)


def _sample_parts(platform: Platform, model: Model, context: ModelContext) -> dict[PartName, Any]:
    """Construct one of each part, to ask it. Nothing is allocated, and the cache is of a kind that any plugin knows."""
    transfer = platform.transfer()
    attention = platform.attention(context.precision)
    common: dict[str, Any] = {
        "model": model,
        "attention": attention,
        "transfer": transfer,
        "progress": lambda title, items: items,
        "activation_bytes_per_token": 0,
        "enforce_eager": True,
    }
    if context.task != "generate":
        pooler = Pooler((model.pooling_mode,), model.logits, transfer)
        return {"attention": attention, "runner": platform.pooling_runner(PoolingSetup(**common, pooler=pooler))}
    block_size = platform.capabilities().block_sizes[0]
    cache = platform.cache_engine(
        CacheSpec(layers=(_PLAIN_LAYER,), block_size=block_size, dtype=context.precision.cache, device=context.device)
    )
    sampler = Sampler(model.logits, model.vocab_size, context.ops, transfer)
    runner = platform.generation_runner(GenerationSetup(**common, cache=cache, sampler=sampler))
    return {"attention": attention, "cache": cache, "runner": runner}


class _PortableFallback:
    """A platform with the portable attention, cache and runners. Its ops and all else are still its own.

    Those ops may need the lock or the settings that their runner puts around its work, so steps go through its `run`.
    """

    def __init__(self, platform: Platform, own_runner: ModelRunner[Any, Any]) -> None:
        self._platform = platform
        self._own_runner = own_runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._platform, name)

    def attention(self, precision: Precision) -> PortableAttention:
        return PortableAttention(self._platform.transfer())

    def cache_engine(self, spec: CacheSpec) -> PortableCache:
        return PortableCache(spec)

    def generation_runner(self, setup: GenerationSetup) -> ModelRunner[GenerationStep, GenerationResult]:
        return _FallbackRunner(PortableGenerationRunner(setup), self._own_runner)

    def pooling_runner(self, setup: PoolingSetup) -> ModelRunner[PoolingStep, PoolingResult]:
        return _FallbackRunner(PortablePoolingRunner(setup), self._own_runner)


class _FallbackRunner(ModelRunner[Any, Any]):
    """An eager portable runner that works inside the `run` of the plugin's own."""

    def __init__(self, portable: ModelRunner[Any, Any], own_runner: ModelRunner[Any, Any]) -> None:
        self.supported_features = portable.supported_features
        self._portable = portable
        self._own_runner = own_runner

    def run(self, work: Callable[[], WorkT]) -> WorkT:
        return self._own_runner.run(work)

    def abandon(self) -> None:
        self._own_runner.abandon()

    def submit(self, step: Any) -> StepHandle[Any]:
        return self.run(partial(self._portable.submit, step))
