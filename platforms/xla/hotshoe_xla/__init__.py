"""The XLA platform. Importing it imports neither torch nor JAX."""

import importlib.util
import os
from pathlib import Path

from hotshoe.plugin import Availability, PlatformSpec, hookimpl

_DEVICE_FILES = Path("/dev")


def _has_tpu() -> bool:
    """Look for the runtime and a chip's device file. Asking JAX would take the chips."""
    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu") or importlib.util.find_spec("libtpu") is None:
        return False
    return any(_DEVICE_FILES.glob("accel[0-9]*")) or any(_DEVICE_FILES.glob("vfio/[0-9]*"))


def _probe() -> Availability:
    if importlib.util.find_spec("jax") is None:
        return Availability(False, "jax is missing; pip install jax, or 'jax[tpu]' for a TPU")
    return Availability(True, "a TPU" if _has_tpu() else "no TPU, so JAX's default device, used only by name")


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    return [
        PlatformSpec(
            name="xla",
            api_version=1,
            platform="hotshoe_xla._platform:XlaPlatform",
            probe=_probe,
            priority=40 if _has_tpu() else -1,
            tested_on="simulation",  # XLA's CPU device stands in for a TPU
        )
    ]
