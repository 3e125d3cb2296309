"""The forward pass, captured once for each size of step."""

import gc
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotshoe.plugin import Batch, DeviceError, RunnerSetup
from hotshoe_triton._layout import Layout, Room, Work, blank

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class StepGraphs:
    """A CUDA graph for each room. They share one pool and one input buffer, so only one may run at a time.

    Kernels read every length from that buffer, so a graph serves any step that its room holds.
    """

    def __init__(
        self,
        setup: RunnerSetup,
        rooms: Sequence[Room],
        cache: Sequence[Any] | None = None,
        spare_slot: int = 0,
        table_entries: int = 0,
    ) -> None:
        """`rooms` are in the order to try them in. Those with `prompts` serve only steps that have some."""
        self._upload = setup.transfer.upload
        self._spare_slot = spare_slot
        self._table_entries = table_entries
        self._buffer = self._upload(blank(max(rooms, key=lambda room: room.length(0)), spare_slot, table_entries))
        self._device = self._buffer.device
        self._rooms = rooms
        self._graphs: dict[Room, torch.cuda.CUDAGraph] = {}
        hidden = None
        with _capturing, torch.cuda.device(self._device):
            gc.collect()  # a dropped engine's graphs must not be freed in the middle of a capture
            # torch's default stream for captures belongs to whichever card captured first.
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            for room in setup.progress("Capturing graphs", sorted(rooms, reverse=True)):
                layout = Layout(*room.sections(self._buffer))
                batch = Batch(layout.token_ids, layout.positions, layout, cache, None if cache else layout.token_types)
                with torch.cuda.stream(stream):
                    self._write(blank(room, spare_slot, 0))
                    output = setup.model(batch)  # compiling a kernel, or setting up BLAS, cannot be captured
                if hidden is None:
                    hidden = torch.empty_like(output)
                self._graphs[room] = graph = torch.cuda.CUDAGraph()
                try:
                    # Other engines' threads may go on using their cards.
                    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                        hidden[: room.tokens].copy_(setup.model(batch))
                except Exception as error:
                    # A broken capture can leave torch's stream and allocator unusable, so going on is not safe.
                    first = error.__context__ or error  # ending the capture raises too
                    raise DeviceError(f"capturing a graph failed ({first}); enforce_eager=True runs without") from error
        assert hidden is not None
        self._hidden = hidden

    def load(self, work: Work) -> Room | None:
        """Put a step in the buffer and return its room, or None if no graph holds it."""
        if len(work.tables) > self._table_entries:
            return None
        needed = work.room
        for room in self._rooms:
            if room.tokens >= needed.tokens and bool(room.prompts) == bool(needed.prompts) and room.holds(needed):
                self._write(work.pack(room, self._spare_slot))
                return room
        return None

    @property
    def token_ids(self) -> Tensor:
        """The buffer, which in every room begins with the step's tokens."""
        return self._buffer

    def replay(self, room: Room) -> Tensor:
        """Run the step that was loaded. The next replay overwrites the result."""
        with torch.cuda.device(self._device):
            self._graphs[room].replay()
        return self._hidden[: room.tokens]

    def _write(self, array: Any) -> None:
        self._buffer[: len(array)].copy_(self._upload(array))
