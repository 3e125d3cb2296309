"""The recurrent ops, against their definitions worked out token by token. States are judged by what they give later."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.conformance._compare import on_host, require, require_close, value_tolerance
from hotshoe.conformance._subject import Check, Subject

_SLOTS = 9
_LIMITS = (0.3, 1.5)


class _Run(NamedTuple):
    source: int
    rows: int
    targets: dict[int, int]
    """Slots, by the offset of the row that stores there."""
    poisoned: bool = False


_PADDING = _Run(0, 1, {})
_STEPS = (
    # Prompts, one of which saves a state on its way. One has NaN for inputs.
    (_Run(0, 1, {0: 1}), _Run(0, 3, {2: 5}, poisoned=True), _Run(0, 70, {32: 2, 69: 3}), _Run(0, 2, {1: 4}), _PADDING),
    # A decode in place, two runs from one saved state, and a decode whose drafts each keep a state.
    (_Run(1, 1, {0: 1}), _Run(2, 37, {36: 5}), _Run(2, 1, {0: 6}), _Run(3, 3, {0: 3, 1: 7, 2: 8})),
    (*(_Run(slot, 1, {0: slot}) for slot in range(1, _SLOTS)), _PADDING, _PADDING),
)


class _Case(NamedTuple):
    """One op at one size."""

    state_shape: tuple[int, ...]
    state_type: torch.dtype
    row_shapes: list[tuple[int, ...]]
    """Of the leading arguments, which have a row for each token."""
    weights: tuple[Any, ...]
    advance: Callable[..., tuple[Tensor, Tensor]]
    """Maps a state, one token's rows and the weights to the token's result and the next state."""


def recurrent_checks(subject: Subject) -> Iterator[Check]:
    for dtype in subject.capabilities.dtypes:
        for op in _CASES:
            yield Check(f"ops/{op}/{dtype}", partial(_check, subject, dtype, op))


def _convolve(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Any:
    window = torch.cat((state, x[None]))
    result = (window * weight).sum(0) + (0 if bias is None else bias)
    return getattr(functional, activation)(result) if activation else result, window[1:]


def _delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor, strength: Tensor, *weights: Tensor
) -> Any:
    step_bias, rates = weights
    query, key = (_for_each_head(x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt(), value) for x in (query, key))
    state = state * (-rates * functional.softplus(step + step_bias)).exp()[:, None, None]
    change = strength.sigmoid()[:, None] * (value - (key * state).sum(1))
    state = state + key * change[:, None]
    return (query * state).sum(1) / state.shape[1] ** 0.5, state


def _selective_scan(state: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor, *weights: Any) -> Any:
    limits, step_bias, rates, skip = weights
    step = functional.softplus(step + step_bias).clamp(*limits)[:, None, None]
    state = state * (-rates[:, None, None] * step).exp() + _for_each_head(key, value) * step * value[:, None]
    return (_for_each_head(query, value) * state).sum(1) + skip[:, None] * value, state


def _for_each_head(shared: Tensor, value: Tensor) -> Tensor:
    return shared.repeat_interleave(len(value) // len(shared), dim=0)[..., None]


def _conv_cases(dtype: torch.dtype) -> Iterator[_Case]:
    for width, channels, activation in ((4, 1061, "silu"), (3, 16, None), (2, 5, "relu")):
        bias = torch.randn(channels).to(dtype) if activation else None
        weights = (torch.randn(width, channels).to(dtype), bias, activation)
        yield _Case((width - 1, channels), dtype, [(channels,)], weights, _convolve)


def _scan_cases(dtype: torch.dtype, *, delta_rule: bool) -> Iterator[_Case]:
    for key_heads, heads, key_size, value_size in ((2, 2, 32, 64), (2, 6, 11, 37)):
        shape = (heads, key_size, value_size)
        rows = [(key_heads, key_size), (key_heads, key_size), (heads, value_size), (heads,)]
        weights = (torch.randn(heads), torch.logspace(-2, 1, heads))  # some heads remember, and some forget at once
        if delta_rule:
            yield _Case(shape, torch.float32, [*rows, (heads,)], weights, _delta_rule)
        else:
            yield _Case(shape, torch.float32, rows, (_LIMITS, *weights, torch.randn(heads)), _selective_scan)


_CASES: dict[str, Callable[[torch.dtype], Iterator[_Case]]] = {
    "causal_conv": _conv_cases,
    "gated_delta_rule": partial(_scan_cases, delta_rule=True),
    "selective_scan": partial(_scan_cases, delta_rule=False),
}


def _check(subject: Subject, dtype: str, op: str) -> None:
    precision = subject.platform.precision(dtype)
    device = subject.platform.device
    run_op = getattr(subject.platform.ops(precision), op)
    tolerance = value_tolerance(*subject.loosest_types(dtype, cached=False))
    for case in _CASES[op](precision.activations):
        states = torch.full((_SLOTS, *case.state_shape), torch.nan, dtype=case.state_type).to(device)
        weights = [each.to(device) if isinstance(each, Tensor) else each for each in case.weights]
        expected_states = {0: torch.zeros(case.state_shape)}
        for number, runs in enumerate(_STEPS):
            routes = [(run.source, row, run.targets.get(row, 0)) for run in runs for row in range(run.rows)]
            poisoned = torch.tensor([run.poisoned for run in runs for _ in range(run.rows)])
            # Slices of wider tensors, as fused layers give.
            wider = [torch.randn(len(routes), size + 3, *rest) for size, *rest in case.row_shapes]
            for each in wider:
                each[poisoned] = torch.nan
            inputs = [each.to(precision.activations).to(device)[:, 3:] for each in wider]
            actual = run_op(*inputs, *weights, states, torch.tensor(routes, dtype=torch.int32).to(device))
            expected = _expected(case, [on_host(each) for each in inputs], routes, expected_states)
            what = f"Ops.{op} with states of {list(case.state_shape)}, in step {number + 1} of {len(_STEPS)},"
            require(actual.dtype == precision.activations, f"{what} is {actual.dtype}, not {precision.activations}")
            require_close(what, on_host(actual)[~poisoned], expected[~poisoned], tolerance)


def _expected(
    case: _Case, inputs: list[Tensor], routes: list[tuple[int, int, int]], states: dict[int, Tensor]
) -> Tensor:
    weights = [each.float() if isinstance(each, Tensor) else each for each in case.weights]
    results = []
    for row, (source, offset, target) in enumerate(routes):
        if offset == 0:
            state = states[source]
        result, state = case.advance(state, *(each[row] for each in inputs), *weights)
        results.append(result)
        if target:
            states[target] = state
    return torch.stack(results)
