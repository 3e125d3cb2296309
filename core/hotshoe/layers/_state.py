"""What a recurrent layer remembers of each sequence."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hotshoe.layers._model import ModelContext
from hotshoe.layers._side_buffer import SideBuffer
from hotshoe.plugin import GenerationStep, Step


class RecurrentState(nn.Module):
    """A tensor of `shape` for each sequence, kept in slots that the core plans, allocates and hands out.

    Like a side buffer it has a fixed address, so caches and runners need no code for it.
    """

    slots: Tensor

    def __init__(self, context: ModelContext, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = dtype
        self.routes = SideBuffer(context, _routes, row_shape=(3,))
        self.register_buffer("slots", None, persistent=False)

    def forward(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `states` and `routes` that a recurrent op takes, for as many rows as `like` has."""
        return self.slots, self.routes(like)


def _routes(step: Step) -> NDArray[np.int32]:
    if isinstance(step, GenerationStep) and step.state_routes is not None:
        return step.state_routes
    # In pooling and in blank steps, each sequence starts from nothing and keeps nothing.
    first_rows = np.cumsum(step.query_lens) - step.query_lens
    routes = np.zeros((len(step.token_ids), 3), np.int32)
    routes[:, 1] = np.arange(len(routes)) - np.repeat(first_rows, step.query_lens)
    return routes
