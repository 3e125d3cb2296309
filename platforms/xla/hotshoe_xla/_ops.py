"""Sampling, which branches on the device, and so sorts nothing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from hotshoe_xla._lowering import custom_op
from hotshoe_xla._recurrence import ScanningOps

_ONE_AS_BITS = 0x3F800000
_RUN = 256


class XlaOps(ScanningOps):
    def sample(
        self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor
    ) -> Tensor:
        token_ids: Tensor = _sample_op(logits, temperature, min_p, top_k, top_p, uniform)
        return token_ids


def _sample(logits: Array, temperature: Array, min_p: Array, top_k: Array, top_p: Array, uniform: Array) -> Array:
    greedy = temperature == 0
    best = jnp.argmax(logits, -1)

    def draw() -> Array:
        # Unnormalised probabilities: the likeliest token weighs exactly 1.
        weights = jnp.exp((logits - logits.max(-1, keepdims=True)) / jnp.where(greedy, 1, temperature)[:, None])

        def mass(cut: Array) -> Array:
            return jnp.where(weights >= cut[:, None], weights, 0).sum(-1)

        uses_top_k = ~greedy & (top_k < logits.shape[1])
        cut = _raised_cut(min_p, uses_top_k, lambda trial: (weights >= trial[:, None]).sum(-1) >= top_k)
        needed = top_p * mass(cut)
        cut = _raised_cut(cut, ~greedy & (top_p < 1), lambda trial: mass(trial) >= needed)
        drawn = _first_past(jnp.where(weights >= cut[:, None], weights, 0), uniform)
        return jnp.where(greedy, best, jnp.minimum(drawn, logits.shape[1] - 1))

    token_ids: Array = lax.cond(greedy.all(), lambda: best, draw)
    return token_ids


def _raised_cut(floor: Array, applies: Array, keeps_enough: Callable[[Array], Array]) -> Array:
    """Bisect for the largest cut, from `floor` up to 1, that keeps enough. Positive floats sort like their bits."""

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = high - (high - low) // 2
        enough = keeps_enough(middle.view(jnp.float32))
        return jnp.where(enough, middle, low), jnp.where(enough, high, jnp.maximum(low, middle - 1))

    low = floor.view(jnp.int32)
    low, _ = lax.while_loop(
        lambda bounds: (bounds[0] < bounds[1]).any(), halve, (low, jnp.where(applies, _ONE_AS_BITS, low))
    )
    cut: Array = low.view(jnp.float32)
    return cut


def _first_past(weights: Array, uniform: Array) -> Array:
    """Find where the running total passes `uniform` of the whole: first among runs of tokens, then within one."""
    runs = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % _RUN))).reshape(len(weights), -1, _RUN)
    masses = runs.sum(-1)
    run, left = jax.vmap(_locate)(masses, uniform * masses.sum(-1))
    offset, _ = jax.vmap(_locate)(runs[jnp.arange(len(runs)), run], left)
    return run * _RUN + offset


def _locate(weights: Array, target: Array) -> tuple[Array, Array]:
    """Should rounding leave something over, the last weight above zero takes it."""
    ends = jnp.cumsum(weights)
    reached = (ends > target) & (weights > 0)
    last = len(weights) - 1 - jnp.argmax(weights[::-1] > 0)
    index = jnp.where(reached.any(), jnp.argmax(reached), last)
    return index, target - (ends[index] - weights[index])


_sample_op = custom_op(
    "sample(Tensor logits, Tensor temperature, Tensor min_p, Tensor top_k, Tensor top_p, Tensor uniform) -> Tensor",
    _sample,
    lambda logits, *_: logits.new_empty(len(logits), dtype=torch.int32),
)
