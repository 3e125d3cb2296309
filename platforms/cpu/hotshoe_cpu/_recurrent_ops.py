"""The ops of recurrent layers, on the kernels of csrc/recurrent.h."""

import math

import torch
from torch import Tensor

from hotshoe.plugin import ActivationKind
from hotshoe.portable import PortableOps
from hotshoe_cpu._kernels import Argument, Kernel, Kernels, output, rows, vector
from hotshoe_cpu._pages import map_bytes


class CpuRecurrentOps(PortableOps):
    """The part of `CpuOps` that recurrent layers use."""

    _kernels: Kernels

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: ActivationKind | None,
        states: Tensor,
        routes: Tensor,
    ) -> Tensor:
        shape = count, channels = x.shape
        width = weight.shape[0]
        out = output(*shape)
        self._kernels.call(
            Kernel.CAUSAL_CONV,
            *(out, *rows(x, *shape), channels, width),
            vector(weight.flatten(), width * channels),
            None if bias is None else vector(bias, channels),
            activation == "silu",
            *_states(states, (width - 1, channels), routes, count),
        )
        if activation is None or activation == "silu":
            return out
        return self.activation(out, activation)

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
        out = output(*value.shape)
        scan = _scan(query, key, value, time_steps, step_bias, decay_rates, states, routes)
        self._kernels.call(Kernel.DELTA_RULE, out, *scan, *rows(strengths, *value.shape[:2]))
        return out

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
        out = output(*value.shape)
        scan = _scan(query, key, value, time_steps, step_bias, decay_rates, states, routes)
        self._kernels.call(Kernel.SELECTIVE_SCAN, out, *scan, vector(skip, value.shape[1]), *map(float, step_limits))
        return out

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int, gate_first: bool
    ) -> Tensor:
        shape = count, size = x.shape
        if size % group_size:
            raise ValueError(f"{size} features do not fall into groups of {group_size}")
        out = output(*shape)
        inputs = (*rows(x, *shape), *rows(gate, *shape), count, size, group_size, vector(weight, size))
        self._kernels.call(Kernel.GATED_NORM, out, *inputs, float(eps), gate_first)
        return out

    def new_states(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return map_bytes(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def recurrent_workspace_bytes(self, state_shape: tuple[int, ...], tokens: int) -> int:
        """Count a scan's queries and keys once they are normalised. A convolution needs less than that."""
        return 4 * 2 * tokens * math.prod(state_shape[:-1])


def _scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time_steps: Tensor,
    step_bias: Tensor,
    decay_rates: Tensor,
    states: Tensor,
    routes: Tensor,
) -> tuple[Argument, ...]:
    count, heads, value_size = value.shape
    _, key_heads, key_size = key.shape
    if heads % key_heads:
        raise ValueError(f"{heads} heads cannot share {key_heads} keys evenly")
    return (
        *rows(query, count, key_heads, key_size),
        *rows(key, count, key_heads, key_size),
        *rows(value, count, heads, value_size),
        *rows(time_steps, count, heads),
        *(key_heads, heads, key_size, value_size),
        *(vector(step_bias, heads), vector(decay_rates, heads)),
        *_states(states, (heads, key_size, value_size), routes, count),
    )


def _states(states: Tensor, shape: tuple[int, ...], routes: Tensor, count: int) -> tuple[Argument, ...]:
    if states.shape[1:] != shape or states.dtype != torch.float32 or not states.is_contiguous():
        raise ValueError(
            f"a CPU kernel expected float32 states of {list(shape)} but was given {list(states.shape[1:])}"
        )
    return states, states.shape[0], vector(routes.flatten(), 3 * count, torch.int32), count
