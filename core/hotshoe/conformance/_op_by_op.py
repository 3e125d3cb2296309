"""A `CompilerPlatform` whose ops are each compiled and launched alone, so that checks of parts reach the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from hotshoe.plugin import GenerationSetup, Platform, PoolingSetup, Precision, StepSize
from hotshoe.portable import BucketedGenerationRunner, BucketedPoolingRunner, CompilerPlatform
from hotshoe.portable._launcher import Launcher


def op_by_op(platform: Platform) -> Platform:
    """Return the platform itself, unless torch would run its parts on the host."""
    return cast(Platform, _OpByOp(platform)) if isinstance(platform, CompilerPlatform) else platform


class _OpByOp:
    """Its runners call the model on the host, and so launch one op after another."""

    def __init__(self, platform: CompilerPlatform) -> None:
        self._platform = platform

    def __getattr__(self, name: str) -> Any:
        return getattr(self._platform, name)

    def ops(self, precision: Precision) -> Any:
        return _Launching(self._platform.ops(precision), Launcher(self._platform))

    def attention(self, precision: Precision) -> Any:
        return _Launching(self._platform.attention(precision), Launcher(self._platform))

    def generation_runner(self, setup: GenerationSetup) -> BucketedGenerationRunner:
        return _GenerationRunner(setup, self._platform.buckets)

    def pooling_runner(self, setup: PoolingSetup) -> BucketedPoolingRunner:
        return _PoolingRunner(setup, self._platform.buckets)


class _GenerationRunner(BucketedGenerationRunner):
    def _run_every_shape(self, size: StepSize) -> None:
        """Leave each shape until it comes."""


class _PoolingRunner(BucketedPoolingRunner):
    def _run_every_shape(self, size: StepSize) -> None:
        """Leave each shape until it comes."""


class _Launching:
    """Stands for an op table, an attention backend, or a matrix or a mixture that an op table has made."""

    def __init__(self, part: Any, launcher: Launcher) -> None:
        self._part = part
        self._launcher = launcher

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._part, name)
        return partial(self._call, member) if callable(member) else member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._part, *args, **kwargs)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_in_torch_dispatch_mode():  # a mixture that is being traced calls its matrices
            return function(*args, **kwargs)
        takes_over_a_weight = getattr(function, "__name__", "") in ("dense", "head_linear")
        if not takes_over_a_weight and any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
            return self._launcher.call(function, *args, **kwargs)
        result = function(*args, **kwargs)
        return _Launching(result, self._launcher) if callable(result) or hasattr(result, "linear") else result
