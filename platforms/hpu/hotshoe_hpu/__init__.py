"""The Intel Gaudi platform. Importing it imports neither torch nor Intel's bridge."""

import importlib.util
import os

from hotshoe.plugin import Availability, PlatformSpec, hookimpl

# The bridge reads these once, when it is imported, and importing torch may import it. The user's own values win.
_ENVIRONMENT = {
    "PT_HPU_LAZY_MODE": "0",  # older bridges default to lazy mode
    "PT_HPU_WEIGHT_SHARING": "0",
    "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true",  # HPU graphs cannot hold collectives without it
}


def _probe() -> Availability:
    if importlib.util.find_spec("habana_frameworks") is None:
        return Availability(False, "habana_frameworks is missing; it comes with Intel's Gaudi software, not from PyPI")
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        from hotshoe_hpu._bridge import hpu
    except (ImportError, AssertionError) as error:  # it insists on the torch release that it was built for
        return Availability(False, f"habana_frameworks cannot be imported: {error}")
    # Neither call takes a card, as asking for its name would.
    if not hpu.is_available():
        return Availability(False, "habana_frameworks finds no Gaudi card or driver")
    return Availability(True, f"{hpu.device_count()} Gaudi card(s)")


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    platform = "hotshoe_hpu._platform:HpuPlatform"
    return [
        PlatformSpec(name="hpu", api_version=1, platform=platform, probe=_probe, priority=50, tested_on="simulation")
    ]
