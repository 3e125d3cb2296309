"""The interfaces that a plugin implements. Importing this package does not import torch."""

from hotshoe._types.errors import ConfigurationError, DeviceError, ModelLoadError
from hotshoe.plugin._attention import AttentionBackend, AttentionSpec
from hotshoe.plugin._cache import CacheEngine, CacheSpec
from hotshoe.plugin._containers import ContainedTensor, Container
from hotshoe.plugin._experts import ExpertsSpec, RoutingSpec, StackedExperts
from hotshoe.plugin._features import Feature
from hotshoe.plugin._hooks import (
    API_VERSION,
    Availability,
    ContainerSpec,
    ModelSpec,
    PlatformSpec,
    WeightFormatSpec,
    hookimpl,
)
from hotshoe.plugin._ops import ActivationKind, ExpertWeights, Matrix, Ops
from hotshoe.plugin._platform import Capabilities, DeviceMemory, ModelTraits, Platform, PlatformConfig, Precision, Task
from hotshoe.plugin._runner import (
    AttentionInputs,
    Batch,
    GenerationSetup,
    ModelRunner,
    PoolingSetup,
    RunnerSetup,
    SchedulingLimits,
    StepHandle,
    StepSize,
)
from hotshoe.plugin._shards import ShardableFormat, StoredModule, WeightLayout, WeightShard
from hotshoe.plugin._steps import (
    AllowedTokens,
    CarriedTokens,
    GenerationResult,
    GenerationStep,
    LogitBias,
    Penalties,
    PoolingResult,
    PoolingStep,
    PromptScoring,
    Sampling,
    Step,
    StepImage,
    TokenLogprobs,
)
from hotshoe.plugin._transfer import Transfer
from hotshoe.plugin._weights import EightBitWeight, FourBitWeight, PackedWeight, WeightFormat, WeightKind

__all__ = [
    "API_VERSION",
    "ActivationKind",
    "AllowedTokens",
    "AttentionBackend",
    "AttentionInputs",
    "AttentionSpec",
    "Availability",
    "Batch",
    "CacheEngine",
    "CacheSpec",
    "Capabilities",
    "CarriedTokens",
    "ConfigurationError",
    "ContainedTensor",
    "Container",
    "ContainerSpec",
    "DeviceError",
    "DeviceMemory",
    "EightBitWeight",
    "ExpertWeights",
    "ExpertsSpec",
    "Feature",
    "FourBitWeight",
    "GenerationResult",
    "GenerationSetup",
    "GenerationStep",
    "LogitBias",
    "Matrix",
    "ModelLoadError",
    "ModelRunner",
    "ModelSpec",
    "ModelTraits",
    "Ops",
    "PackedWeight",
    "Penalties",
    "Platform",
    "PlatformConfig",
    "PlatformSpec",
    "PoolingResult",
    "PoolingSetup",
    "PoolingStep",
    "Precision",
    "PromptScoring",
    "RoutingSpec",
    "RunnerSetup",
    "Sampling",
    "SchedulingLimits",
    "ShardableFormat",
    "StackedExperts",
    "Step",
    "StepHandle",
    "StepImage",
    "StepSize",
    "StoredModule",
    "Task",
    "TokenLogprobs",
    "Transfer",
    "WeightFormat",
    "WeightFormatSpec",
    "WeightKind",
    "WeightLayout",
    "WeightShard",
    "hookimpl",
]
