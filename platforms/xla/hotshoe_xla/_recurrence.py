"""The scans of recurrent layers, as one loop on the device.

The portable ones are traced a tile after another, so the time to compile them would grow with a step's tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor
from torch.nn import functional

from hotshoe.portable import PortableOps
from hotshoe_xla._lowering import custom_op


class ScanningOps(PortableOps):
    def gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        time_steps: Tensor,
        strengths: Tensor,
        step_bias: Tensor,
        decay_rates: Tensor,
        states: Tensor,
        routes: Tensor,
    ) -> Tensor:
        query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query.float(), key.float()))
        decays = (-decay_rates * functional.softplus(time_steps.float() + step_bias)).exp()
        mixed, after = _scan_op(query, key, value.float(), decays, strengths.float().sigmoid(), states, routes)
        states.copy_(after)
        return torch.mul(mixed, key.shape[-1] ** -0.5).to(value.dtype)

    def selective_scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        time_steps: Tensor,
        step_limits: tuple[float, float],
        step_bias: Tensor,
        decay_rates: Tensor,
        skip: Tensor,
        states: Tensor,
        routes: Tensor,
    ) -> Tensor:
        steps = functional.softplus(time_steps.float() + step_bias).clamp(*step_limits)
        decays = (-decay_rates * steps).exp()
        mixed, after = _scan_op(query.float(), key.float(), value * steps[..., None], decays, None, states, routes)
        states.copy_(after)
        return torch.add(mixed, skip[:, None] * value).to(value.dtype)


@jax.jit
def _scan(
    query: Array, key: Array, value: Array, decays: Array, strengths: Array | None, states: Array, routes: Array
) -> tuple[Array, Array]:
    """Run the delta rule, or without `strengths` a plain decaying sum. Return the results and the new `states`."""
    query, key = (jnp.repeat(each, value.shape[1] // key.shape[1], axis=1)[..., None] for each in (query, key))

    def advance(carried: tuple[Array, Array], row: tuple[Any, ...]) -> tuple[tuple[Array, Array], Array]:
        states, state = carried
        query, key, value, decay, strength, (source, offset, target) = row
        state = jnp.where(offset > 0, state, jnp.where(source > 0, states[source], 0)) * decay[:, None, None]
        if strength is not None:
            value = strength[:, None] * (value - (key * state).sum(1))
        state = state + key * value[:, None]
        return (states.at[target].set(state), state), (query * state).sum(1)

    rows = (query, key, value, decays, strengths, routes)
    (states, _), results = lax.scan(advance, (states, jnp.zeros_like(states[0])), rows)
    return results, states


_scan_op = custom_op(
    "scan(Tensor query, Tensor key, Tensor value, Tensor decays, Tensor? strengths, Tensor states, Tensor routes)"
    " -> (Tensor, Tensor)",
    _scan,
    lambda query, key, value, decays, strengths, states, routes: (value.new_empty(value.shape), states.clone()),
)
