"""A platform written as a stranger would write it, for tests to subclass."""

import torch

from hotshoe.plugin import Availability, DeviceMemory, PlatformSpec, hookimpl
from hotshoe.portable import PortablePlatform

under_test = None


class HostPlatform(PortablePlatform):
    device = torch.device("cpu")

    def memory(self):
        return DeviceMemory(total=1 << 28, available=1 << 28)


@hookimpl
def hotshoe_platforms():
    def probe():
        return Availability(True, "simulated")

    return [PlatformSpec(name="test", api_version=1, platform=f"{__name__}:under_test", probe=probe, priority=-1)]
