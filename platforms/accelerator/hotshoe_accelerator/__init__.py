"""Any device that `torch.accelerator` reports, on the portable parts. Importing this does not import torch.

The core turns to it for a device that is asked for by torch's name for it, such as "mps", if no plugin has that name.
"""

from hotshoe.plugin import Availability, PlatformSpec, hookimpl


def _probe() -> Availability:
    import torch

    device = torch.accelerator.current_accelerator()
    if device is None:
        return Availability(False, f"torch {torch.__version__} was built for no accelerator")
    if not torch.get_device_module(device).is_available():
        return Availability(False, f"torch finds no {device.type} device")
    return Availability(True, f"torch's {device.type} device, on portable ops")


@hookimpl
def hotshoe_platforms() -> list[PlatformSpec]:
    platform = "hotshoe_accelerator._platform:AcceleratorPlatform"
    return [
        PlatformSpec(
            name="accelerator", api_version=1, platform=platform, probe=_probe, priority=-1, tested_on="simulation"
        )
    ]
