"""Per-step data that `Batch` does not carry."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hotshoe.layers._model import ModelContext
from hotshoe.plugin import DeviceError, Step

# A recording needs one path through `forward` for all the small sizes that it tries, however small the step budget.
_FEWEST_ROWS = 64


class SideBuffer(nn.Module):
    """A tensor on the device with a row for each token, which the core fills before every step.

    Its address never changes after start-up, so a recording, a graph or a compiled bucket reads it as it reads a
    weight, and runners need no code for it. Hold it anywhere in the model; several layers may share one.

    `fill` runs on the host. It gets each step before any padding, start-up's blank steps included, and returns
    [tokens, *row_shape] values. It may return fewer rows, such as one for each sequence. All other rows hold `padding`.
    """

    def __init__(
        self,
        context: ModelContext,
        fill: Callable[[Step], NDArray[Any]],
        *,
        row_shape: tuple[int, ...] = (),
        dtype: torch.dtype = torch.int32,
        padding: float = 0,
    ) -> None:
        super().__init__()
        self._device = context.device
        self._fill = fill
        self._row_shape = row_shape
        self._dtype = dtype
        self._padding = padding
        self._step_tokens = 0
        self._values: Tensor
        self.register_buffer("_values", None, persistent=False)

    def forward(self, like: Tensor) -> Tensor:
        """Return a row for each row of `like`, such as `batch.token_ids`. The result must not be written to."""
        rows = like.shape[0]
        if not torch.compiler.is_compiling() and rows < self._step_tokens:
            raise DeviceError(
                f"a side buffer holds a step of {self._step_tokens} tokens, but was read for {rows}; "
                "the runner must run a step whole, and may only pad it at the end"
            )
        extra = rows - self._values.shape[0]
        if extra <= 0:
            return self._values[:rows]
        # The runner's bucket is larger than any step.
        return torch.cat((self._values, self._values.new_full((extra, *self._row_shape), self._padding)))

    # The rest is for the engine's feeder.

    def _shape(self, tokens: int) -> torch.Size:
        return torch.Size((max(tokens, _FEWEST_ROWS), *self._row_shape))

    def _bytes(self, tokens: int) -> int:
        """Count the buffer, and the upload that is copied into it."""
        return self._shape(tokens).numel() * (self._dtype.itemsize + max(self._dtype.itemsize, 4))

    def _allocate(self, tokens: int) -> None:
        self._values = torch.full(self._shape(tokens), self._padding, dtype=self._dtype, device=self._device)
        host_type = torch.float32 if self._dtype.is_floating_point else self._dtype  # numpy has no bfloat16
        self._blank = torch.full(self._shape(tokens), self._padding, dtype=host_type, device="cpu").numpy()
        self._step_tokens = 0

    def _clear(self, upload: Callable[[NDArray[Any]], Tensor]) -> None:
        self._values.copy_(upload(self._blank))
        self._step_tokens = 0

    def _write(self, step: Step, upload: Callable[[NDArray[Any]], Tensor]) -> None:
        """Overwrite all of it: the copy then has one shape, and padding never sees an earlier step's rows."""
        rows = np.asarray(self._fill(step))
        tokens = len(step.token_ids)
        if rows.shape[1:] != self._row_shape or len(rows) > tokens:
            raise ValueError(
                f"a side buffer takes up to {tokens} rows of shape {self._row_shape}, but its fill gave {rows.shape}"
            )
        values = self._blank.copy()
        values[: len(rows)] = rows
        self._values.copy_(upload(values))
        self._step_tokens = tokens
