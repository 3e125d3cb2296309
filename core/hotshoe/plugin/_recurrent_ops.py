"""The ops of recurrent layers. They are part of `Ops`, and their defaults are in `_recurrence`, which imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hotshoe.plugin._ops import ActivationKind


class RecurrentOps:
    """Ops that carry a state from each token of a sequence to the next, and the norm that follows them.

    `states` is [slots, ...], and is the one argument that an op changes. A step's rows fall into runs, each of which
    continues one sequence. `routes` is int32 [tokens, 3], and gives for each row:

    0. the slot that its run starts from,
    1. how many rows of its run precede it,
    2. the slot that receives the state after this row.

    Only the op reads a slot, so it may arrange the values within one as it likes.

    Slot 0 stands for none: a run that starts there starts from zeros, and a row that targets it stores nothing. An op
    may use it as scratch. A run may target its own source; no other run of the step then reads that slot. Padding rows
    are (0, 0, 0). Unused slots hold leftovers, and one run's NaN must not reach another.
    """

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: ActivationKind | None,
        states: Tensor,
        routes: Tensor,
    ) -> Tensor:
        """Convolve each channel of [tokens, channels] with its latest values, add the bias, and activate.

        `weight` is [width, channels], and its last row multiplies the token itself. A state is the last `width - 1`
        inputs, oldest first.
        """
        from hotshoe.plugin import _recurrence

        mixed = _recurrence.causal_conv(x, weight, bias, states, routes)
        return self.activation(mixed, activation) if activation else mixed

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
        """Run Gated DeltaNet's recurrence. A state S is float32 [heads, key size, value size].

        Queries and keys are [tokens, key heads, key size], each shared by consecutive heads. They are first divided by
        `sqrt(sum of squares + 1e-6)`, and queries by `sqrt(key size)` too. Values and the result are
        [tokens, heads, value size], `time_steps` and `strengths` [tokens, heads], and the two weights float32 [heads].
        For each token and head:

            S *= exp(-decay_rate * softplus(time_step + step_bias))
            S += outer(key, sigmoid(strength) * (value - key @ S))
            result = query @ S
        """
        from hotshoe.plugin import _recurrence

        return _recurrence.gated_delta_rule(
            query, key, value, time_steps, strengths, step_bias, decay_rates, states, routes
        )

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
        """Run Mamba 2's recurrence, whose C, B and x are the query, key and value. Shapes are `gated_delta_rule`'s.

        With `step = clamp(softplus(time_step + step_bias), *step_limits)`, for each token and head:

            S = S * exp(-decay_rate * step) + outer(key, step * value)
            result = query @ S + skip * value
        """
        from hotshoe.plugin import _recurrence

        return _recurrence.selective_scan(
            query, key, value, time_steps, step_limits, step_bias, decay_rates, skip, states, routes
        )

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int, gate_first: bool
    ) -> Tensor:
        """Normalise each `group_size` features apart, and scale them. Multiply by `silu(gate)` first, or else last."""
        from hotshoe.plugin import _recurrence

        return _recurrence.gated_rms_norm(x, gate, weight, eps, group_size, gate_first)

    def new_states(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocate a layer's `states`. They may be left unwritten."""
        import torch

        return torch.empty(shape, dtype=dtype, device=device)

    def recurrent_workspace_bytes(self, state_shape: tuple[int, ...], tokens: int) -> int:
        """Bound the temporary memory of one call of the op whose states have this shape, for the memory plan."""
        from hotshoe.plugin import _recurrence

        return _recurrence.workspace_bytes(state_shape, tokens)

    if TYPE_CHECKING:

        def activation(self, x: Tensor, kind: ActivationKind) -> Tensor: ...
