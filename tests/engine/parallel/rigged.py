"""A simulated device whose ranks go wrong on cue. Worker processes import it as a plugin."""

import os
import time
from dataclasses import replace

import numpy as np

from hotshoe.plugin import Availability, DeviceError, DeviceMemory, PlatformSpec, SchedulingLimits, hookimpl
from hotshoe.portable import PortableGenerationRunner, PortableOps
from tests.support.platforms import HostPlatform

ALL_THROW, ONE_THROWS_LATE, ONE_THROWS_EARLY, ONE_HANGS, ONE_SEES_NAN = range(250, 255)
MEMORY = (64 << 20, 48 << 20)


class _Later:
    def __init__(self, result):
        self.result = result


def _throw():
    raise RuntimeError("bad kernel launch")


class _Runner(PortableGenerationRunner):
    def __init__(self, setup, is_odd_one):
        super().__init__(setup)
        self._is_odd_one = is_odd_one

    def limits(self):
        return SchedulingLimits(overlaps_steps=True)

    def submit(self, step):
        cues = set(step.token_ids.tolist()) & ({ALL_THROW} | (set(range(250, 255)) if self._is_odd_one else set()))
        if cues & {ALL_THROW, ONE_THROWS_EARLY}:
            _throw()
        if ONE_HANGS in cues:
            time.sleep(3600)
        handle = super().submit(step)
        if ONE_SEES_NAN in cues:
            return _Later(lambda: replace(handle.result(), finite=np.zeros(len(step.sampling.rows), bool)))
        return _Later(_throw) if ONE_THROWS_LATE in cues else handle


class _ContraryOps(PortableOps):
    def argmax(self, logits):
        return super().argmax(-logits)


class Rigged(HostPlatform):
    """Device 1 has less memory than the others, samples other tokens, and obeys the cues. Steps overlap."""

    def memory(self):
        size = MEMORY[self.config.index == 1]
        return DeviceMemory(total=size, available=size)

    def ops(self, precision):
        return (_ContraryOps if self.config.index == 1 else PortableOps)(self.device, precision)

    def generation_runner(self, setup):
        return _Runner(setup, self.config.index == 1)


class Bound(HostPlatform):
    """Like a card that a process is tied to by a variable. Device N has N + 16 MiB."""

    needs_own_process = True

    def __init__(self, config):
        super().__init__(config)
        if os.environ.setdefault("BOUND_TO", str(config.index)) != str(config.index):
            raise DeviceError("this process is bound to another card")

    def memory(self):
        size = (self.config.index + 16) << 20
        return DeviceMemory(total=size, available=size)


@hookimpl
def hotshoe_platforms():
    def probe():
        return Availability(True, "simulated")

    return [
        PlatformSpec(name=name.lower(), api_version=1, platform=f"{__name__}:{name}", probe=probe, priority=-1)
        for name in ("Rigged", "Bound")
    ]
