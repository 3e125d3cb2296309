"""The device itself: what it has, what it can do and which parts drive it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    import torch

    from hotshoe.plugin._attention import AttentionBackend
    from hotshoe.plugin._cache import CacheEngine, CacheSpec
    from hotshoe.plugin._ops import Ops
    from hotshoe.plugin._runner import GenerationSetup, ModelRunner, PoolingSetup
    from hotshoe.plugin._steps import GenerationResult, GenerationStep, PoolingResult, PoolingStep
    from hotshoe.plugin._transfer import Transfer
    from hotshoe.plugin._weights import WeightKind

Task = Literal["generate", "embed", "classify"]


@dataclass(frozen=True, kw_only=True)
class PlatformConfig:
    """What the user said about the device."""

    index: int | None = None
    """The number after the colon in `NAME:1`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """`additional_config`, already checked against `Platform.option_names`."""
    ranks: int = 1
    """How many devices share the model. Each has a process of its own, and `index` counts up from the user's."""
    host_ranks: int = 1
    """How many ranks are on this host, and so share its cores and memory. Those of other replicas count too."""
    host_share: int | None = None
    """Which of the `host_ranks` shares is this worker's, if it is a replica's and may bind its process to that."""
    under_test: bool = False
    """Whether the conformance suite opened it. A kernel that is wrong must then be left to fail, and not replaced."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a device can do. The core refuses anything else at start-up, by name."""

    tasks: tuple[Task, ...] = ("generate", "embed", "classify")
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    """The values of `dtype` that it takes, the best first."""
    weights: tuple[WeightKind, ...] = ("dense", "int8", "fp8", "4bit")
    """Every device also takes "packed", which needs no more than bytes and 16-bit floats."""
    block_sizes: tuple[int, ...] = (16, 1, 2, 4, 8, 32, 64, 128)
    """Tokens per cache block, the default first."""
    step_tokens: int = 2048
    """The default token budget of a step."""
    step_sequences: int = 256
    """The default number of sequences that run at once."""
    collectives: str = "gloo"
    """The `torch.distributed` backend for several of these devices."""
    portable_fallback: bool = True
    """Whether the portable attention, cache and runner may stand in when the platform's own lack a `Feature`.

    Say False if eager torch cannot run on the device. A model that needs such a feature is then refused.
    """
    shares_host_memory: bool | None = None
    """Whether `memory()` is the host's own, so that swap space comes out of it and more ranks bring no more.

    None means that it is if `device` is the host.
    """
    dtype_follows_model: bool = False
    """Whether the core resolves `dtype="auto"` from the checkpoint, among `dtypes`, before it asks for a precision.

    It then keeps float16 models in float16, and never gives that type to a family that overflows in it.
    """


@dataclass(frozen=True, kw_only=True)
class DeviceMemory:
    """Bytes of device memory, read once before the engine allocates anything."""

    total: int
    available: int
    source: str = "device"
    """What sets `total`, for messages."""
    default_cache_limit: int | None = None
    """For memory that other programs need too: the cache grows past this only for one full context, or on request."""


@dataclass(frozen=True, kw_only=True)
class Precision:
    """What the `dtype` option means on a device."""

    weights: torch.dtype | None
    """The type of matrices in memory; None keeps each as the checkpoint stores it."""
    activations: torch.dtype
    cache: torch.dtype
    products: torch.dtype | None = None
    """If products or attention round their operands further than `activations`, a type that is about as coarse."""


@dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """What a platform may choose its arithmetic by."""

    task: Task
    stored_dtype: str | None
    """The config's word for the weights' type, such as "bfloat16". It is None if they are or will be quantised."""
    integer_products: bool
    """Whether the matrices are quantised as they load, for products that may round activations to 8 bits."""


class Platform(ABC):
    """One engine's device. Start from `hotshoe.portable.PortablePlatform`, which has a default for every part."""

    option_names: ClassVar[tuple[str, ...]] = ()
    """The keys of `additional_config` that this platform reads. Any other is refused."""
    needs_own_process: ClassVar[bool] = False
    """Whether a process is bound to the first device that it opens. An engine on another one then gets a worker."""
    ray_resource: ClassVar[str] = "CPU"
    """What Ray calls one of these devices. Ray hides the others from a worker, which therefore opens index 0."""

    def __init__(self, config: PlatformConfig) -> None:
        self.config = config

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where weights, activations and the cache live."""

    @abstractmethod
    def memory(self) -> DeviceMemory:
        """Measure the device's memory."""

    @property
    def _shares_host_memory(self) -> bool:
        declared = self.capabilities().shares_host_memory
        return self.device.type == "cpu" if declared is None else declared

    def description(self) -> str:
        """Name the hardware and its driver, for `hotshoe report`."""
        return f"{type(self).__name__} on the torch device {self.device}"

    def peak_bytes(self, work: Callable[[], object]) -> int | None:
        """Run `work` and return the most memory that it took beyond what was in use, counting no other process.

        The core passes the largest step, before `warm_up`, and plans again if that exceeds its estimate.
        The default runs nothing and returns None, so the estimate stands.
        """
        return None

    def join_ranks(self, interface: str | None) -> None:
        """Get this process ready for `capabilities().collectives`, just before its process group is made.

        If all ranks are on one host, `interface` names the loopback interface, and the backend must bind to no other.
        """
        return

    def before_collective(self) -> None:
        """Submit pending work, if the backend needs that. Called before each collective, in traced code too."""
        return

    @abstractmethod
    def capabilities(self) -> Capabilities:
        """Say what the device can do."""

    @abstractmethod
    def precision(self, dtype: str) -> Precision:
        """Interpret `dtype`, which is "auto" or one of `capabilities().dtypes`."""

    def precision_for(self, dtype: str, model: ModelTraits) -> Precision:
        """Interpret `dtype` for one model. Override this if "auto" should depend on it."""
        return self.precision(dtype)

    @abstractmethod
    def transfer(self) -> Transfer:
        """Say how arrays reach the device and results leave it."""

    @abstractmethod
    def ops(self, precision: Precision) -> Ops:
        """Make the op table."""

    @abstractmethod
    def attention(self, precision: Precision) -> AttentionBackend[Any]:
        """Make the attention backend."""

    @abstractmethod
    def cache_engine(self, spec: CacheSpec) -> CacheEngine:
        """Make the cache that `attention()` reads, without allocating it."""

    @abstractmethod
    def generation_runner(self, setup: GenerationSetup) -> ModelRunner[GenerationStep, GenerationResult]:
        """Make the runner for the "generate" task."""

    @abstractmethod
    def pooling_runner(self, setup: PoolingSetup) -> ModelRunner[PoolingStep, PoolingResult]:
        """Make the runner for the "embed" and "classify" tasks."""
