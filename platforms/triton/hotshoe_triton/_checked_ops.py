"""The op table that an engine gets: each kernel is tried on small inputs of the model's own widths before it is used.

Weights are tried as they load, and the other ops when first called, which is in start-up's eager steps.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from hotshoe.plugin import (
    EightBitWeight,
    ExpertsSpec,
    FourBitWeight,
    Matrix,
    PackedWeight,
    Precision,
    RoutingSpec,
    StackedExperts,
)
from hotshoe.portable import PortableOps
from hotshoe_triton._checks import FP8_TOLERANCE, DisagreementError, Inputs, KernelChecks, require_close
from hotshoe_triton._matrices import MOST_FUSED_TOKENS, holds_fp8
from hotshoe_triton._ops import TritonOps
from hotshoe_triton.chip import FEW_ROWS, SOME_ROWS, Chip

HolderT = TypeVar("HolderT")
Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]
Trial = Callable[[Inputs, Callable[..., Any], Callable[..., Any], Sequence[Any]], None]

# Enough rows to reach each tiling.
_ROWS = (1, FEW_ROWS + 1, SOME_ROWS + 1)
# A prompt from nothing that saves a state on its way, a decode in place, and a run from a saved state.
_ROUTES = ((0, 0, 0), (0, 1, 1), (0, 2, 0), (0, 3, 0), (0, 4, 2), (3, 0, 3), (4, 0, 0), (4, 1, 5))
_STATE_SLOTS = 6


def _by_row(count: int, inputs: Inputs, fast: Any, portable: Any, arguments: Sequence[Any]) -> None:
    """Try an op whose first `count` arguments have a row for each token."""
    rows = [inputs.rows_like(each, 5) for each in arguments[:count]]
    actual, expected = (op(*rows, *arguments[count:]) for op in (fast, portable))
    for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        require_close(*pair)


def _recurrent(count: int, inputs: Inputs, fast: Any, portable: Any, arguments: Sequence[Any]) -> None:
    rows = [inputs.rows_like(each, len(_ROUTES)) for each in arguments[:count]]
    routes = inputs.put(torch.tensor(_ROUTES, dtype=torch.int32))
    ours = inputs.rows_like(arguments[-2], _STATE_SLOTS)
    theirs = ours.clone()
    weights = arguments[count:-2]
    require_close(fast(*rows, *weights, ours, routes), portable(*rows, *weights, theirs, routes))
    require_close(ours[1:].to(rows[0].dtype), theirs[1:].to(rows[0].dtype))


def _route(inputs: Inputs, fast: Any, portable: Any, arguments: Sequence[Any]) -> None:
    like, spec, bias = arguments
    assert isinstance(spec, RoutingSpec)
    count = like.shape[1]
    # No two tie, or the ops could both be right and differ.
    logits = inputs.put(
        ((inputs.orders(5, count) - count // 2) / max(4, 1 << count.bit_length() - 1) * 4).to(like.dtype)
    )
    results = [op(logits, spec, bias) for op in (fast, portable)]
    require_close(*(torch.zeros(5, count).scatter_add(1, ids.cpu().long(), shares.cpu()) for ids, shares in results))


def _sample(inputs: Inputs, fast: Any, portable: Any, arguments: Sequence[Any]) -> None:
    size, rows = arguments[0].shape[1], 20
    logits = inputs.normal(rows, size, dtype=torch.float32, scale=4)
    # Temperature, min-p, top-k and top-p.
    cases = [(0, 0, size, 1), (1, 0, size, 1), (2, 0.3, size, 1), (2, 0, min(size, 5), 1), (1.2, 0, size, 0.5)]
    temperature, min_p, top_k, top_p = torch.tensor(cases).repeat(rows // len(cases), 1).T.contiguous()
    uniform = torch.rand(rows, generator=inputs.generator)
    settings = [inputs.put(each) for each in (temperature, min_p, top_k.int(), top_p, uniform)]
    wrong = int((fast(logits, *settings).cpu() != portable(logits, *settings).cpu()).sum())
    if wrong > 1:  # a draw on the boundary between two tokens may round either way
        raise DisagreementError(f"it drew other tokens in {wrong} of {rows} rows")


def _lora(inputs: Inputs, fast: Any, portable: Any, arguments: Sequence[Any]) -> None:
    like_y, like_x, _, like_a, like_b, _, outputs = arguments
    _, parts, rank, width = like_a.shape
    slots = inputs.put(torch.tensor([1, -1, 0, 1], dtype=torch.int32))
    y, x = inputs.rows_like(like_y, 4), inputs.rows_like(like_x, 4)
    a, b = inputs.rows_like(like_a, 2) * width**-0.5, inputs.rows_like(like_b, 2)
    ranks = inputs.put(torch.full((2, parts), rank, dtype=torch.int32))
    require_close(*(op(y.clone(), x, slots, a, b, ranks, outputs) for op in (fast, portable)), products=2)


def _checked(op: str, kernel: str, trial: Trial) -> Any:
    """Make the method that sends `op` to its kernel if that passes `trial`, and otherwise to the portable op."""

    names = list(inspect.signature(getattr(PortableOps, op)).parameters)[1:]

    def method(self: "CheckedOps", *arguments: Any, **named: Any) -> Any:
        if named:
            arguments += tuple(named[name] for name in names[len(arguments) :])
        fast, portable = getattr(self._fast, op), getattr(self._portable, op)
        variant = (op, *map(_form, arguments))
        passes = self._checks.passes(kernel, variant, lambda: trial(Inputs(self.device), fast, portable, arguments))
        return (fast if passes else portable)(*arguments)

    return method


def _form(argument: Any) -> Hashable:
    """Leave out the values and the number of rows, which choose no other kernel."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:]
    form: Hashable = argument
    return form


def _weight_form(weight: Any) -> Hashable:
    if is_dataclass(weight):
        return tuple(_weight_form(getattr(weight, field.name)) for field in fields(weight))
    return (weight.dtype, tuple(weight.shape)) if isinstance(weight, Tensor) else _form(weight)


class CheckedOps(PortableOps):
    def __init__(self, device: torch.device, precision: Precision, chip: Chip, checks: KernelChecks) -> None:
        super().__init__(device, precision)
        self._checks = checks
        self._portable = PortableOps(device, precision)
        self._fast = TritonOps(device, precision, chip, fp8_products=False)
        self._with_fp8: list[tuple[str, TritonOps]] = []
        """Faster tables for fp8 weights, of which each needs the one before."""
        if chip.fp8:
            self._with_fp8.append(("fp8_products", TritonOps(device, precision, chip, scaled_mm=False)))
            self._with_fp8.append(("scaled_mm", TritonOps(device, precision, chip)))

    rms_norm = _checked("rms_norm", "norms", partial(_by_row, 1))
    add_rms_norm = _checked("add_rms_norm", "norms", partial(_by_row, 2))
    layer_norm = _checked("layer_norm", "norms", partial(_by_row, 1))
    add_layer_norm = _checked("add_layer_norm", "norms", partial(_by_row, 2))
    gated_rms_norm = _checked("gated_rms_norm", "norms", partial(_by_row, 2))
    rotary = _checked("rotary", "rotary", partial(_by_row, 2))
    rotary_pair = _checked("rotary_pair", "rotary", partial(_by_row, 3))
    activation = _checked("activation", "activations", partial(_by_row, 1))
    gated_activation = _checked("gated_activation", "activations", partial(_by_row, 1))
    causal_conv = _checked("causal_conv", "recurrence", partial(_recurrent, 1))
    gated_delta_rule = _checked("gated_delta_rule", "recurrence", partial(_recurrent, 5))
    selective_scan = _checked("selective_scan", "recurrence", partial(_recurrent, 4))
    route = _checked("route", "route", _route)
    add_lora = _checked("add_lora", "lora", _lora)
    sample = _checked("sample", "sampling", _sample)

    def eight_bit(self, weight: EightBitWeight) -> Matrix:
        trial = partial(self._try_matrix, weight.values.shape[1])
        faster = self._with_fp8 if holds_fp8(weight) else []
        return self._hold("quantised_products", weight, lambda ops: ops.eight_bit(weight), trial, faster)

    def four_bit(self, weight: FourBitWeight) -> Matrix:
        trial = partial(self._try_matrix, 2 * weight.codes.shape[1])
        return self._hold("quantised_products", weight, lambda ops: ops.four_bit(weight), trial)

    def packed(self, weight: PackedWeight) -> Matrix:
        trial = partial(self._try_matrix, 8 * weight.codes.shape[1] // weight.bits)
        return self._hold("quantised_products", weight, lambda ops: ops.packed(weight), trial)

    def routed_experts(self, spec: ExpertsSpec, weights: StackedExperts) -> Mixture:
        trial = partial(self._try_experts, spec)
        faster = self._with_fp8[:1] if holds_fp8(weights.up) else []
        variant = (spec, _weight_form(weights))
        return self._hold("experts", variant, lambda ops: ops.routed_experts(spec, weights), trial, faster)

    def recurrent_workspace_bytes(self, state_shape: tuple[int, ...], tokens: int) -> int:
        ops = self._fast if self._checks.allows("recurrence") else self._portable
        return ops.recurrent_workspace_bytes(state_shape, tokens)

    def experts_workspace_bytes(self, spec: ExpertsSpec, tokens: int) -> int:
        """Experts that end up on the portable op need more, which the measurement of the largest step then finds."""
        return (self._fast if self._checks.allows("experts") else self._portable).experts_workspace_bytes(spec, tokens)

    def _hold(
        self,
        kernel: str,
        variant: Any,
        take: Callable[[PortableOps], HolderT],
        trial: Callable[[Any, Any, float | None], None],
        faster: Sequence[tuple[str, TritonOps]] = (),
    ) -> HolderT:
        """Give weights to the fastest op table that passes with them. Later layers of that form are not tried."""

        def passes(name: str, ops: PortableOps, tolerance: float | None) -> bool:
            form = _weight_form(variant)
            return self._checks.passes(name, form, lambda: trial(take(ops), take(self._portable), tolerance))

        if not passes(kernel, self._fast, None):
            return take(self._portable)
        fastest = self._fast
        for name, ops in faster:
            if not passes(name, ops, FP8_TOLERANCE):
                break
            fastest = ops
        return take(fastest)

    def _try_matrix(self, width: int, ours: Matrix, theirs: Matrix, tolerance: float | None) -> None:
        inputs = Inputs(self.device)
        x = inputs.normal(MOST_FUSED_TOKENS + 1, width, dtype=self.precision.activations)
        expected = theirs.linear(x[: _ROWS[-1]], None)
        bias = expected[1].contiguous()
        for rows in (*_ROWS, len(x)):
            require_close(ours.linear(x[:rows], None)[: len(expected)], expected[:rows], tolerance=tolerance)
        for rows in (1, len(x)):
            require_close(ours.linear(x[:rows], bias)[:1], expected[:1] + bias, tolerance=tolerance)

    def _try_experts(self, spec: ExpertsSpec, ours: Mixture, theirs: Mixture, tolerance: float | None) -> None:
        inputs = Inputs(self.device)
        for tokens in (1, *(-(-rows * spec.count // spec.chosen) for rows in _ROWS)):
            x = inputs.normal(tokens, spec.size, dtype=self.precision.activations)
            experts = inputs.put(inputs.orders(tokens, spec.count)[:, : spec.chosen].int().contiguous())
            shares = inputs.put(torch.rand(tokens, spec.chosen, generator=inputs.generator))
            require_close(ours(x, experts, shares), theirs(x, experts, shares), products=2, tolerance=tolerance)
