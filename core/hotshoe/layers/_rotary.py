import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.layers._model import ModelContext
from hotshoe.plugin import ModelLoadError

_logger = logging.getLogger("hotshoe")
_SCALINGS = ("linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


class Rotary(nn.Module):
    """Rotary positions as the config's `rope_parameters` describe them."""

    frequencies: Tensor

    def __init__(self, context: ModelContext, config: Any, head_size: int) -> None:
        super().__init__()
        frequencies, self._scale = _frequencies(config, head_size)
        self.register_buffer("frequencies", frequencies.float().to(context.device))
        self._ops = context.ops
        self.max_positions = self.reach(config.rope_parameters, config.max_position_embeddings)

    @staticmethod
    def reach(parameters: Mapping[str, Any], declared: int) -> int:
        """Return how many positions these `rope_parameters` serve, given the config's `max_position_embeddings`.

        Frequencies that changed with the length of a sequence would make cached keys depend on how its prompt was
        chunked, so "dynamic" and "longrope" end where theirs would first change.
        """
        kind = parameters.get("rope_type", "default")
        original: int = parameters.get("original_max_position_embeddings", declared)
        if kind == "linear":
            return int(declared * parameters["factor"])
        if kind == "yarn":
            return max(declared, int(original * (parameters.get("factor") or 1)))
        if kind == "longrope" and original < declared and parameters["short_factor"] != parameters["long_factor"]:
            _logger.warning(
                "the context is %d tokens, not %d: past that, longrope would switch to its long_factor. "
                "To use that throughout, set short_factor to the same values in hf_overrides",
                original,
                declared,
            )
            return original
        return declared

    def forward(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """Work out a step's angles once, and return the function that rotates queries or keys by them."""
        return partial(self._ops.rotary, angles=self._angles(positions))

    def for_pairs(self, positions: Tensor) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Return a function that rotates queries and keys together, which a device may do in one launch."""
        return partial(self._ops.rotary_pair, angles=self._angles(positions))

    def _angles(self, positions: Tensor) -> Tensor:
        return self._ops.rotary_angles(positions, self.frequencies, self._scale)


def _frequencies(config: Any, head_size: int) -> tuple[Tensor, float]:
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        return 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    if kind not in _SCALINGS:
        raise ModelLoadError(f"the RoPE scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")

    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, float(scale)
