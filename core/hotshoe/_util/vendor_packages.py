"""Which package to install for a device: the one place in the core that names vendors."""

from collections.abc import Collection

PACKAGES = {"cuda": "hotshoe-cuda", "rocm": "hotshoe-rocm", "hpu": "hotshoe-hpu", "xla": "hotshoe-xla"}
KERNEL_COMPILERS = ("triton", "jax")
"""What those packages compile with, whose versions belong in a report."""


def torchs_accelerator() -> str | None:
    """Name the kind of accelerator that torch was built or extended for."""
    import torch

    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def unclaimed_accelerator(claimed: Collection[str]) -> str | None:
    """Name the accelerator that torch can see, if one of our packages drives it and none of `claimed` does."""
    import torch

    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    name = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    if name not in PACKAGES or name in claimed:
        return None
    return name if torch.accelerator.device_count() else None
