"""Feeders put a step's extra data on the device, just ahead of the step. It is the one way in beside `Batch`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from hotshoe.layers import SideBuffer
from hotshoe.plugin import ModelRunner, Step, StepSize, Transfer


class Feeder(ABC):
    """Keeps tensors that the forward pass reads up to date. It writes them in place, through `ModelRunner.run`.

    The data comes in an optional field of the step, so it reaches every rank, and retries need no care.
    """

    @abstractmethod
    def workspace_bytes(self, size: StepSize) -> int:
        """Bound its tensors and its temporary memory, for the memory plan."""

    @abstractmethod
    def allocate(self, size: StepSize) -> None:
        """Make its tensors, in place of any earlier ones. The last call comes before the runner warms up."""

    @abstractmethod
    def feed(self, step: Step) -> None:
        """Write what this step will read."""

    def warm_up(self) -> None:
        """Compile its own work, after the runner has warmed up."""
        return

    def forget(self) -> None:
        """Drop what it remembers of earlier steps, because one has failed."""
        return


class SideBufferFeeder(Feeder):
    """Fills a model's `SideBuffer`s."""

    def __init__(self, buffers: Sequence[SideBuffer], runner: ModelRunner[Any, Any], transfer: Transfer) -> None:
        self._buffers = buffers
        self._runner = runner
        self._transfer = transfer

    def workspace_bytes(self, size: StepSize) -> int:
        return sum(buffer._bytes(size.tokens) for buffer in self._buffers)

    def allocate(self, size: StepSize) -> None:
        for buffer in self._buffers:
            buffer._allocate(size.tokens)

    def warm_up(self) -> None:
        """Copy once, since a device with static shapes compiles that too."""
        self._runner.run(self._clear)

    def feed(self, step: Step) -> None:
        self._runner.run(partial(self._write, step))

    def _clear(self) -> None:
        for buffer in self._buffers:
            buffer._clear(self._transfer.upload)

    def _write(self, step: Step) -> None:
        for buffer in self._buffers:
            buffer._write(step, self._transfer.upload)
