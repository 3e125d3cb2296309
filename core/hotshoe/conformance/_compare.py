"""How far a device's numbers may lie from the float32 reference's."""

import torch
from torch import Tensor

_VALUE_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_LOGPROB_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.2}

FP8_TOLERANCE = 0.1
"""A device with fp8 units may round the activations to fp8 too."""

INTEGER_TOLERANCE = 0.03
"""What `integer_products` adds: rounding activations to 8 bits moves a product by about a hundredth."""


class MismatchError(Exception):
    """A device's part gave a wrong result."""


def value_tolerance(*dtypes: torch.dtype) -> float:
    return max(_VALUE_TOLERANCES[dtype] for dtype in dtypes)


def logprob_tolerance(*dtypes: torch.dtype) -> float:
    return max(_LOGPROB_TOLERANCES[dtype] for dtype in dtypes)


def on_host(tensor: Tensor) -> Tensor:
    tensor = tensor.cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise MismatchError(otherwise)


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each row's largest error, relative to that row's largest value."""
    actual = actual.reshape(len(actual), -1)
    expected = expected.reshape(len(expected), -1).float()
    scales = expected.abs().amax(-1).clamp(min=max(float(expected.square().mean().sqrt()), 1e-30))
    return (actual - expected).abs().amax(-1) / scales


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise `MismatchError` unless the `relative_errors` are within the tolerance."""
    actual = on_host(actual)
    require(actual.shape == expected.shape, f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    require(bool(actual.isfinite().all()), f"{what} holds NaN or infinite values")
    error, row = relative_errors(actual, expected).max(0)
    require(
        float(error) <= tolerance, f"{what} is off by {float(error):.2g} in row {int(row)}; {tolerance:g} is allowed"
    )
