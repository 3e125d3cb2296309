"""Start-up's check of each kernel against the portable op, so that an untried card cannot give wrong answers."""

import logging
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from hotshoe.plugin import ConfigurationError

KERNELS = (
    "attention",
    "norms",
    "rotary",
    "activations",
    "quantised_products",
    "fp8_products",
    "scaled_mm",
    "route",
    "experts",
    "recurrence",
    "lora",
    "sampling",
)
"""The names that `portable_kernels` takes."""

FP8_TOLERANCE = 0.1
# Both sides round, and torch may have been told to use TF32.
_TOLERANCES = {torch.float32: 4e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}

_logger = logging.getLogger("hotshoe")


class DisagreementError(Exception):
    """A kernel's result is not the portable op's."""


class KernelChecks:
    """Remembers which variants of the kernels may be used on one card."""

    def __init__(self, *, enabled: Any = True, portable: Any = ()) -> None:
        if not isinstance(enabled, bool):
            raise ConfigurationError(f"check_kernels must be true or false, not {enabled!r}")
        if not isinstance(portable, list | tuple) or any(name not in KERNELS for name in portable):
            raise ConfigurationError(f"portable_kernels must be a list of some of {KERNELS}, not {portable!r}")
        self._enabled = enabled
        self._portable: Collection[str] = portable
        self._replaced = set(portable)
        self._verdicts: dict[Hashable, bool] = {}

    def passes(self, name: str, variant: Hashable, trial: Callable[[], None]) -> bool:
        """Say whether to use a kernel. The first time for a variant, `trial` runs it, and raises if it is wrong."""
        verdict = self._verdicts.get((name, variant))
        if verdict is None:
            verdict = name not in self._portable and (not self._enabled or self._attempt(name, variant, trial))
            self._verdicts[name, variant] = verdict
        return verdict

    def allows(self, name: str) -> bool:
        return name not in self._portable

    def has_replaced(self, name: str) -> bool:
        return name in self._replaced

    def _attempt(self, name: str, variant: Hashable, trial: Callable[[], None]) -> bool:
        try:
            trial()
        except Exception as error:
            # A compiler's message begins with pages of source.
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
            _logger.warning(
                "the kernel for %s failed its start-up check (%s), for %s; using slower code in its place. "
                "Please send the file that `hotshoe report` writes",
                name,
                reason,
                variant,
            )
            self._replaced.add(name)
            return False
        return True


class Inputs:
    """Random tensors for a trial. They are the same in every run, and leave torch's own generator alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        return self.put((torch.randn(shape, generator=self.generator) * scale).to(dtype))

    def rows_like(self, tensor: Tensor, count: int) -> Tensor:
        return self.normal(count, *tensor.shape[1:], dtype=tensor.dtype)

    def orders(self, count: int, size: int) -> Tensor:
        """Return `count` permutations, on the host."""
        return torch.rand(count, size, generator=self.generator).argsort()

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)


def require_close(actual: Tensor, expected: Tensor, *, products: int = 1, tolerance: float | None = None) -> None:
    """Compare each row's error with its largest value. Errors add up over `products` that follow each other."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise DisagreementError(f"it gave {actual.dtype} {list(actual.shape)}")
    allowed = products * (tolerance or _TOLERANCES[expected.dtype])
    ours, theirs = (each.cpu().float().reshape(len(each), -1) for each in (actual, expected))
    known = theirs.isfinite()  # real weights can overflow on random inputs
    ours, theirs = ours.where(known, 0), theirs.where(known, 0)
    scales = theirs.abs().amax(1).clamp(min=max(float(theirs.square().mean().sqrt()), 1e-30))
    error = float(((ours - theirs).abs().amax(1) / scales).max())
    if not error <= allowed:
        raise DisagreementError(f"it is off by {error:.2g}, and {allowed:g} is allowed")
