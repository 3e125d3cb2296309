"""The recurrent ops, on kernels whose grids follow from the number of tokens alone, so that graphs can hold them."""

import torch
from torch import Tensor

from hotshoe.plugin import ActivationKind
from hotshoe.portable import PortableOps
from hotshoe_triton._launch import launch, packed_rows
from hotshoe_triton.chip import power_of_two
from hotshoe_triton.kernels import recurrence

_CHANNELS_AT_ONCE = 1024
_STATE_CELLS_AT_ONCE = 4096


class RecurrentKernels(PortableOps):
    """Part of `TritonOps`. States are laid out as the portable ops lay them out."""

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: ActivationKind | None,
        states: Tensor,
        routes: Tensor,
    ) -> Tensor:
        x, routes = packed_rows(x), routes.contiguous()
        (tokens, channels), kept = x.shape, states.shape[1]
        result, windows = x.new_empty(x.shape), states.new_empty((tokens, kept, channels))
        columns = min(_CHANNELS_AT_ONCE, power_of_two(channels))
        launch(
            recurrence.convolve,
            (tokens, -(-channels // columns)),
            *(result, windows, x, weight.contiguous(), bias, states, routes, x.stride(0)),
            ACTIVATION=activation,
            CHANNELS=channels,
            KEPT=kept,
            COLUMNS=columns,
        )
        size = kept * channels
        columns = min(4 * _CHANNELS_AT_ONCE, power_of_two(size))
        launch(
            recurrence.keep_windows, (tokens, -(-size // columns)), states, windows, routes, SIZE=size, COLUMNS=columns
        )
        return result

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
        rows = (query, key, value, time_steps, strengths)
        return _scan(rows, (step_bias, decay_rates, None), (0, torch.inf), states, routes)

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
        return _scan((query, key, value, time_steps, None), (step_bias, decay_rates, skip), step_limits, states, routes)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int, gate_first: bool
    ) -> Tensor:
        x, gate = packed_rows(x), packed_rows(gate)
        result = x.new_empty(x.shape)
        launch(
            recurrence.gated_norm,
            (len(x), x.shape[1] // group_size),
            *(result, x, gate, weight.expand(x.shape[1]).contiguous(), x.stride(0), gate.stride(0), float(eps)),
            GATE_FIRST=gate_first,
            GROUP=group_size,
            COLUMNS=power_of_two(group_size),
            num_warps=1 if group_size <= 256 else 8,
        )
        return result

    def recurrent_workspace_bytes(self, state_shape: tuple[int, ...], tokens: int) -> int:
        if len(state_shape) == 2:
            kept, channels = state_shape
            return 4 * tokens * (kept + 1) * channels
        heads, _, value_size = state_shape
        return 4 * tokens * heads * value_size


def _scan(
    rows: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
    weights: tuple[Tensor | None, ...],
    step_limits: tuple[float, float],
    states: Tensor,
    routes: Tensor,
) -> Tensor:
    _, key, value, _, _ = rows
    tokens, heads, value_size = value.shape
    packed = [None if each is None else packed_rows(each) for each in rows]
    depth = power_of_two(key.shape[2])
    columns = min(power_of_two(value_size), max(1, _STATE_CELLS_AT_ONCE // depth))
    result = value.new_empty(value.shape)
    launch(
        recurrence.scan,
        (tokens, heads, -(-value_size // columns)),
        result,
        *(*packed, *weights, states, routes.contiguous()),
        *(0 if each is None else each.stride(0) for each in packed),
        *(*map(float, step_limits), tokens),
        HEADS=heads,
        SHARING=heads // key.shape[1],
        KEY_SIZE=key.shape[2],
        VALUE_SIZE=value_size,
        DEPTH=depth,
        COLUMNS=columns,
    )
    return result
