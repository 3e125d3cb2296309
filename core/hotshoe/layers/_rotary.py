from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.layers._model import ModelContext
from hotshoe.plugin import ModelLoadError

# These have fixed frequencies up to max_position_embeddings. One that changed them with the length of the
# sequence would make cached keys depend on how a prompt was chunked.
_FIXED_SCALINGS = ("linear", "dynamic", "llama3", "yarn")


class Rotary(nn.Module):
    """Rotary positions as the config's `rope_parameters` describe them."""

    frequencies: Tensor

    def __init__(self, context: ModelContext, config: Any, head_size: int) -> None:
        super().__init__()
        frequencies, self._scale = _frequencies(config, head_size)
        self.register_buffer("frequencies", frequencies.float().to(context.device))
        self._ops = context.ops

    def forward(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """Work out a step's angles once, and return the function that rotates queries or keys by them."""
        return partial(self._ops.rotary, angles=self._ops.rotary_angles(positions, self.frequencies, self._scale))


def _frequencies(config: Any, head_size: int) -> tuple[Tensor, float]:
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        return 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    if kind not in _FIXED_SCALINGS:
        raise ModelLoadError(f"the RoPE scaling {kind!r} is not supported; these are: {', '.join(_FIXED_SCALINGS)}")

    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, float(scale)
