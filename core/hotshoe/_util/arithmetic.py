"""Integer arithmetic that the standard library lacks."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, exactly for integers of any size."""
    return (dividend + divisor - 1) // divisor
