"""Room for LoRA adapters in a linear layer. The engine adds it; model files know nothing of it."""

import torch
from torch import Tensor, nn

from hotshoe.layers._model import ModelContext
from hotshoe.layers._side_buffer import SideBuffer


class LoraStacks(nn.Module):
    """This rank's share of one layer's matrices in every adapter slot, as `Ops.add_lora` takes them.

    `slots` gives each token's slot. The tensors keep their addresses, so one recording or graph serves all adapters.
    """

    a: Tensor
    b: Tensor
    ranks: Tensor

    def __init__(
        self, context: ModelContext, slots: SideBuffer, count: int, rank: int, inputs: int, outputs: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.outputs = outputs
        self.rows_seen: int | None = None
        """How many rows it had when Python last ran it."""
        self._context = context
        self._slots = (slots,)  # in a tuple, or torch would adopt it as a child
        dtype = context.precision.activations
        self._layouts = {
            "a": (torch.Size((count, len(outputs), rank, inputs)), dtype),
            "b": (torch.Size((count, rank, sum(outputs))), dtype),
            "ranks": (torch.Size((count, len(outputs))), torch.int32),
        }

    @property
    def size(self) -> int:
        """The bytes that it will take on the device."""
        return sum(shape.numel() * dtype.itemsize for shape, dtype in self._layouts.values())

    def allocate(self) -> None:
        for name, (shape, dtype) in self._layouts.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=self._context.device), persistent=False)

    def forward(self, y: Tensor, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self.rows_seen = x.shape[0]
        (slots,) = self._slots
        return self._context.ops.add_lora(y, x, slots(x), self.a, self.b, self.ranks, self.outputs)
