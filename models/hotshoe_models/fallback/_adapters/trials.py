"""For testing whether a transformers module computes the same as one of our ops."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor, nn

from hotshoe.plugin import ActivationKind, Precision
from hotshoe.portable import PortableOps

ACTIVATIONS: tuple[ActivationKind, ...] = get_args(ActivationKind)
OPS = PortableOps(torch.device("cpu"), Precision(weights=None, activations=torch.float32, cache=torch.float32))
"""The reference for what every device's ops compute."""
ROWS = 6


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def samples(size: int, *, seed: int = 0) -> Tensor:
    """Return [ROWS, size] values, from rows so small that an epsilon shows to rows so large that a clamp does."""
    return noise(ROWS, size, seed=seed) * torch.tensor([1e-3, 0.3, 1, 3, 30, 1e4])[:, None]


def same(found: Any, expected: Tensor) -> bool:
    """Whether `found` is a tensor that differs by no more than rounding, measured against each row's largest value."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= 1e-5 * expected.abs().amax(-1, keepdim=True)).all())


def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the result, or None if the function does not take such inputs."""
    try:
        with torch.no_grad():
            return function(*args, **kwargs)
    except Exception:
        return None


def call_with(module: nn.Module, weights: Mapping[str, Tensor], *inputs: Tensor) -> Any:
    """Attempt to call a module that has no weights with these."""
    return attempt(torch.func.functional_call, module, dict(weights), inputs)
