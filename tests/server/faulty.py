"""A simulated device that goes wrong when it meets certain prompts, and that a test can hold at a gate."""

import os
import time
from pathlib import Path

from hotshoe.portable import PortableGenerationRunner, PortableTransfer
from tests.support.platforms import HostPlatform

THROWS, LOSES_THE_DEVICE, STALLS, COMPILES = ([token, 3] * 4 for token in (4, 5, 6, 7))
STEP_TIMEOUT = 3


def wait_at(gate):
    while (Path(os.environ["GATES"]) / gate).exists():
        time.sleep(0.01)


def compile(seconds):
    time.sleep(seconds)


class Transfer(PortableTransfer):
    lost = False

    def upload(self, array):
        if self.lost:
            raise RuntimeError("the card fell off the bus")
        return super().upload(array)


class Runner(PortableGenerationRunner):
    def warm_up(self, size):
        wait_at("hold-loading")

    def submit(self, step):
        time.sleep(0.005)  # so that a long request is still running when a test comes to disturb it
        wait_at("hold-steps")
        tokens = step.token_ids.tolist()

        def holds(prompt):
            return any(tokens[i : i + len(prompt)] == prompt for i in range(len(tokens)))

        if holds(THROWS):
            raise RuntimeError("bad kernel launch")
        if holds(STALLS):
            time.sleep(1e6)
        if holds(COMPILES):
            compile(STEP_TIMEOUT + 2)
        self.setup.transfer.lost |= holds(LOSES_THE_DEVICE)
        return super().submit(step)


class Faulty(HostPlatform):
    def transfer(self):
        return Transfer(self.device)

    def generation_runner(self, setup):
        return Runner(setup)
