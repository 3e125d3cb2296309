"""The CPU platform: C++ kernels, and a forward pass that is recorded once and replayed natively."""

from hotshoe.plugin import Availability, PlatformSpec, hookimpl
from hotshoe_cpu._library import NO_KERNELS, instruction_sets


def _probe() -> Availability:
    usable = instruction_sets()
    return Availability(True, f"{usable[0]} kernels" if usable else NO_KERNELS)


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    return [
        PlatformSpec(
            name="cpu", api_version=1, platform="hotshoe_cpu._platform:CpuPlatform", probe=_probe, tested_on="hardware"
        )
    ]
