"""NVIDIA cards, on the shared Triton kernels."""

from hotshoe.plugin import Availability, PlatformSpec, hookimpl
from hotshoe_triton.probe import probe


def _probe() -> Availability:
    return probe("CUDA", ["CUDA_VISIBLE_DEVICES"], "pip install triton")


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    platform = "hotshoe_cuda._platform:CudaPlatform"
    return [
        PlatformSpec(name="cuda", api_version=1, platform=platform, probe=_probe, priority=10, tested_on="simulation")
    ]
