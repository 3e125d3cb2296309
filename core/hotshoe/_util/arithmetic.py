"""Arithmetic that the standard library and NumPy lack."""

import numpy as np
from numpy.typing import NDArray


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, exactly for integers of any size."""
    return (dividend + divisor - 1) // divisor


def sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # a failed request's logits are NaN
        result: NDArray[np.float32] = np.exp(-np.logaddexp(np.float32(0), -logits))
    return result
