"""The memory behind a model's recurrent states."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.layers import ModelContext, RecurrentState
from hotshoe.plugin import StepSize


class StateStore:
    """Allocates and swaps the slots of all a model's `RecurrentState`s. A slot has the same number in each."""

    def __init__(self, layers: Sequence[RecurrentState], context: ModelContext) -> None:
        self._layers = layers
        self._context = context
        self._host_layers: list[Tensor] = []
        self.slot_bytes = sum(math.prod(layer.shape) * layer.dtype.itemsize for layer in layers)
        for layer in layers[1:]:
            layer.routes = layers[0].routes  # one upload a step serves them all

    def workspace_bytes(self, size: StepSize) -> int:
        shapes = {layer.shape for layer in self._layers}
        return max((self._context.ops.recurrent_workspace_bytes(shape, size.tokens) for shape in shapes), default=0)

    def allocate(self, slots: int, host_slots: int) -> None:
        """Make `slots` and slot 0 on the device. They are left unwritten, so host memory is touched only when used."""
        for layer in self._layers:
            layer.slots = self._context.ops.new_states((1 + slots, *layer.shape), layer.dtype, self._context.device)
        self._host_layers = [
            torch.empty((host_slots, *layer.shape), dtype=layer.dtype, device="cpu") for layer in self._layers
        ]

    def warm_up(self) -> None:
        """Swap the scratch slot, so that a device that compiles does so now, and not under memory pressure."""
        for to_host in (True, False):
            self.swap(Swap(to_host, [0], [0], of_state=True))

    def swap(self, swap: Swap) -> None:
        (slot,) = swap.blocks
        (host_slot,) = swap.host_blocks
        # As a tensor, or a device that compiles would do so again for each slot.
        index = torch.tensor([slot], device="cpu").to(self._context.device)
        for layer, host_layer in zip(self._layers, self._host_layers, strict=True):
            if swap.to_host:
                host_layer[host_slot] = layer.slots.index_select(0, index).cpu()[0]
            else:
                layer.slots.index_copy_(0, index, host_layer[host_slot, None].to(layer.slots.device))
