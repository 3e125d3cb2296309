"""Offers the simulated accelerator as the device `sim`."""

from hotshoe.plugin import Availability, PlatformSpec, hookimpl


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    return [
        PlatformSpec(
            name="sim",
            api_version=1,
            platform="hotshoe.conformance._platforms:SimulatedPlatform",
            probe=lambda: Availability(True, "a simulated accelerator for tests, used only by name"),
            priority=-1,
            tested_on="simulation",
        )
    ]
