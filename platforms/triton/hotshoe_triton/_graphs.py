"""The forward pass for decodes, captured once for each bucket of sequences."""

import gc
import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from hotshoe.plugin import Batch, GenerationSetup
from hotshoe_triton._attention import Layout

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class DecodeGraphs:
    """A CUDA graph for each bucket. They share one pool and one set of buffers, so only one may run at a time."""

    def __init__(self, setup: GenerationSetup, largest: Batch, sizes: Iterable[int]) -> None:
        """`largest` becomes the buffers, so its block tables must be as wide as any to come. `sizes` descend."""
        self._buffers = _inputs(largest)
        self._device = largest.token_ids.device
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        with _capturing, torch.cuda.device(self._device):
            gc.collect()  # a dropped engine's graphs must not be freed in the middle of a capture
            self._hidden = torch.empty_like(setup.model(largest))
            # torch's default stream for captures belongs to whichever card captured first.
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            for size in sizes:
                token_ids, positions, *layout = (buffer[:size] for buffer in self._buffers)
                batch = Batch(token_ids, positions, Layout(None, *layout), largest.cache)
                with torch.cuda.stream(stream):
                    setup.model(batch)  # compiling a kernel, or setting up BLAS, cannot be captured
                self._graphs[size] = graph = torch.cuda.CUDAGraph()
                # Other engines' threads may go on using their cards.
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    self._hidden[:size].copy_(setup.model(batch))

    def replay(self, batch: Batch) -> Tensor:
        """Run a batch that is padded to a bucket. The next replay overwrites the result."""
        for buffer, fresh in zip(self._buffers, _inputs(batch), strict=True):
            buffer[tuple(map(slice, fresh.shape))].copy_(fresh)
        size = len(batch.token_ids)
        with torch.cuda.device(self._device):
            self._graphs[size].replay()
        return self._hidden[:size]


def _inputs(batch: Batch) -> tuple[Tensor, ...]:
    """List the tensors of a step of decodes that are new in every step. The cache stays where it is."""
    # Unpacked whole, so that a field which is not handled here is an error.
    token_ids, positions, layout, _cache, token_types = batch
    prompts, *decode_layout = layout
    if prompts is not None or token_types is not None:
        raise ValueError("a graph for decodes has no buffer for prompts or token types")
    return token_ids, positions, *decode_layout
