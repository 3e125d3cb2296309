"""AMD cards, on the shared Triton kernels."""

import os

from hotshoe.plugin import Availability, PlatformSpec, hookimpl
from hotshoe_triton.probe import probe

_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_DEFAULTS = {
    # In KiB. For a larger copy HIP registers the source's pages, which can suspend the card's queues for every weight.
    "GPU_PINNED_MIN_XFER_SIZE": str(4 << 20),
    "NCCL_RAS_ENABLE": "0",  # RCCL 2.30 can abort at exit with it
}


def _probe() -> Availability:
    found = probe("ROCm", _VARIABLES, "reinstall ROCm's torch, which brings its own build of it", _DEFAULTS)
    hip, cuda = (os.environ.get(name, "").replace(" ", "") for name in _VARIABLES[1:])
    if found.usable and hip and cuda and hip != cuda:
        # torch would follow the first in silence, onto a card that may have been given to someone else.
        return Availability(False, f"HIP_VISIBLE_DEVICES={hip!r} and CUDA_VISIBLE_DEVICES={cuda!r} disagree; unset one")
    return found


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    platform = "hotshoe_rocm._platform:RocmPlatform"
    return [
        PlatformSpec(name="rocm", api_version=1, platform=platform, probe=_probe, priority=10, tested_on="simulation")
    ]
