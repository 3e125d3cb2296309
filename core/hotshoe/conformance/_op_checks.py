"""Every op and every kind of weight, against the portable op on the host."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast, get_args

import torch
from torch import Tensor

from hotshoe.checkpoint.quantised import KINDS_OF_EVERY_DEVICE, kind_of
from hotshoe.conformance._compare import (
    FP8_TOLERANCE,
    INTEGER_TOLERANCE,
    on_host,
    require,
    require_close,
    value_tolerance,
)
from hotshoe.conformance._packed_weights import PACKED_LAYOUTS, random_packed
from hotshoe.conformance._subject import Check, Subject
from hotshoe.plugin import (
    ActivationKind,
    EightBitWeight,
    ExpertWeights,
    FourBitWeight,
    Matrix,
    Ops,
    PackedWeight,
    WeightKind,
)
from hotshoe.portable import PortableMatrix

_SHAPES = ((1, 64), (5, 72), (37, 250))
_MATRIX_OPS = {"dense": "dense", "int8": "eight_bit", "fp8": "eight_bit", "4bit": "four_bit", "packed": "packed"}
_EPS = 0.05  # large enough to be missed if it is dropped


def op_checks(subject: Subject) -> Iterator[Check]:
    for dtype in subject.capabilities.dtypes:
        for op in _CASES:
            yield Check(f"ops/{op}/{dtype}", partial(_check_op, subject, dtype, op))
        for kind in get_args(WeightKind):
            name = f"weights/{kind}/{dtype}"
            if kind in (*KINDS_OF_EVERY_DEVICE, *subject.capabilities.weights):
                yield Check(name, partial(_check_weights, subject, dtype, kind))
                yield Check(f"ops/experts/{kind}/{dtype}", partial(_check_experts, subject, dtype, kind))
            else:
                yield Check(name, None, "the platform does not declare this kind of weight")
    yield Check("ops/argmax", partial(_check_argmax, subject))
    yield Check("ops/sample", partial(_check_sample, subject))
    yield Check("ops/log_softmax", partial(_check_log_softmax, subject))


class _Inputs:
    """Makes random arguments on the device."""

    def __init__(self, subject: Subject, dtype: str) -> None:
        self.device = subject.platform.device
        self.dtype = subject.platform.precision(dtype).activations

    def rows(self, *shape: int, mean: float = 0) -> Tensor:
        """A slice of a wider tensor, as fused layers give."""
        wider = torch.randn(shape[0], shape[1] + 8, *shape[2:]) + mean
        return wider.to(self.dtype).to(self.device)[:, 8:]

    def vector(self, size: int) -> Tensor:
        return torch.randn(size).to(self.dtype).to(self.device)

    def angles(self, rows: int, pairs: int) -> Tensor:
        angles = torch.rand(rows, pairs) * 6
        return torch.cat((angles.cos(), angles.sin()), dim=-1).to(self.device)


_CASES: dict[str, Callable[[_Inputs, int, int], list[tuple[Any, ...]]]] = {
    "add": lambda make, n, size: [(make.rows(n, size), make.rows(n, size))],
    "concat": lambda make, n, size: [(make.rows(n, 3, size)[..., 1::2], make.rows(n, 3, 10)[..., :7])],
    "rms_norm": lambda make, n, size: [(make.rows(n, size) / 4, make.vector(size), _EPS)],
    "add_rms_norm": lambda make, n, size: [(make.rows(n, size) / 4, make.rows(n, size) / 4, make.vector(size), _EPS)],
    "layer_norm": lambda make, n, size: [(make.rows(n, size, mean=1) / 4, make.vector(size), make.vector(size), _EPS)],
    "add_layer_norm": lambda make, n, size: [
        (make.rows(n, size, mean=1) / 4, make.rows(n, size) / 4, make.vector(size), make.vector(size), _EPS)
    ],
    "gated_rms_norm": lambda make, n, size: [
        (make.rows(n, size) / 4, make.rows(n, size), make.vector(size), _EPS, group_size, gate_first)
        for group_size, gate_first in ((size, True), (size // 2, True), (size // 2, False))
    ],
    "rotary_angles": lambda make, n, size: [
        (torch.randint(8192, (n,)).int().to(make.device), torch.rand(size // 8).to(make.device), 1.3)
    ],
    "rotary": lambda make, n, size: [(make.rows(n, 3, size), make.angles(n, pairs)) for pairs in (size // 2, 10)],
    "rotary_pair": lambda make, n, size: [(make.rows(n, 3, size), make.rows(n, 1, size), make.angles(n, size // 2))],
    "activation": lambda make, n, size: [(make.rows(n, size), kind) for kind in get_args(ActivationKind)],
    "gated_activation": lambda make, n, size: [(make.rows(n, 2 * size), kind) for kind in get_args(ActivationKind)],
}


def _check_op(subject: Subject, dtype: str, op: str) -> None:
    precision, make = subject.platform.precision(dtype), _Inputs(subject, dtype)
    ops, reference = subject.platform.ops(precision), subject.reference.ops(subject.reference.precision(dtype))
    result_type = torch.float32 if op == "rotary_angles" else precision.activations
    # Devices differ in how they reduce a large angle, by about its last bit.
    tolerance = 2e-3 if op == "rotary_angles" else value_tolerance(*subject.loosest_types(dtype, cached=False))
    for arguments in (case for shape in _SHAPES for case in _CASES[op](make, *shape)):
        before = [on_host(each).clone() if isinstance(each, Tensor) else each for each in arguments]
        what = f"Ops.{op}({', '.join(str(list(each.shape) if isinstance(each, Tensor) else each) for each in before)})"
        actual, expected = (
            _as_tuple(result) for result in (getattr(ops, op)(*arguments), getattr(reference, op)(*before))
        )
        for ours, theirs in zip(actual, expected, strict=True):
            require(ours.dtype == result_type, f"{what} is {ours.dtype}, not {result_type}")
            require_close(what, ours, theirs, tolerance)
        unchanged = (
            torch.equal(on_host(a), b) for a, b in zip(arguments, before, strict=True) if isinstance(a, Tensor)
        )
        require(all(unchanged), f"{what} changed one of its arguments")


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _weights(kind: WeightKind, shape: tuple[int, int], stored: torch.dtype | None) -> Iterator[tuple[str, Any]]:
    """Yield a description and a weight, for each layout of a kind."""
    outputs, inputs = shape
    if kind == "dense":
        for dtype in (stored,) if stored else (torch.float32, torch.float16, torch.bfloat16):
            yield str(dtype), (torch.randn(shape) / inputs**0.5).to(dtype)
    elif kind == "packed":
        for name, described in PACKED_LAYOUTS.items():
            packed = random_packed(described, shape, math.gcd(inputs, 256))
            if described.has_offsets and described.bits == 4:
                yield name, packed
            yield f"{name}, with integer products", replace(packed, integer_products=True)
    elif kind == "4bit":
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        for group, layout in ((inputs // 4, "zeros"), (8, "a table"), (inputs, "zeros and a permutation")):
            groups = (outputs, inputs // group)
            four = FourBitWeight(
                codes=codes,
                scales=(torch.rand(groups) + 0.2) / 50,
                group_size=group,
                zeros=torch.randint(16, groups, dtype=torch.uint8) if "zeros" in layout else None,
                table=torch.randn(16) if "table" in layout else None,
                permutation=torch.randperm(inputs).int() if "permutation" in layout else None,
            )
            yield f"groups of {group} with {layout}", four
        if inputs % 32 == 0:
            table, scales = torch.randint(-127, 128, (16,)).float(), _rounded_scales(outputs, inputs // 32)
            four = FourBitWeight(codes=codes, scales=scales, group_size=32, table=table, integer_products=True)
            yield "groups of 32 with integer products", four
    else:
        # The whole range, since chips disagree on what lies at its ends. 0x7F and 0xFF are fp8's NaN.
        bits = torch.randint(256, shape, dtype=torch.uint8)
        values = (
            bits.view(torch.int8)
            if kind == "int8"
            else bits.masked_fill(bits & 0x7F == 0x7F, 0x80).view(torch.float8_e4m3fn)
        )
        for block in ((1, inputs), (128, 128), (1, 32), (8, 24)):
            scales = (torch.rand(-(-outputs // block[0]), -(-inputs // block[1])) + 0.2) / 1000
            yield f"{kind} in blocks of {block}", EightBitWeight(values=values, scales=scales, block=block)
        if kind == "int8" and inputs % 32 == 0:
            scales = _rounded_scales(outputs, inputs // 32)
            eight = EightBitWeight(values=values, scales=scales, block=(1, 32), integer_products=True)
            yield "int8 in groups of 32 with integer products", eight


def _rounded_scales(outputs: int, groups: int) -> Tensor:
    """Like those of a model that is quantised as it loads: of either sign, and exact in bfloat16."""
    signs = torch.randint(2, (outputs, groups)) * 2 - 1
    return ((torch.rand(outputs, groups) + 0.2) * signs / 1000).bfloat16().float()


def _matrix(ops: Ops, weight: Any, make: _Inputs | None = None) -> Matrix:
    """Hand a weight to an op table. `make` is needed unless that is the reference."""
    if isinstance(weight, PackedWeight):
        matrix = ops.packed(weight)
        if matrix is not None:
            return matrix
        assert make is not None
        return PortableMatrix(weight, make.device, make.dtype)
    if isinstance(weight, Tensor):
        return ops.dense(weight)
    return ops.eight_bit(weight) if isinstance(weight, EightBitWeight) else ops.four_bit(weight)


def _product_tolerance(subject: Subject, dtype: str, weight: Any) -> float:
    exact = value_tolerance(*subject.loosest_types(dtype, cached=False))
    if getattr(weight, "integer_products", False):
        return exact + INTEGER_TOLERANCE
    return FP8_TOLERANCE if kind_of(weight) == "fp8" and dtype != "float32" else exact


def _check_weights(subject: Subject, dtype: str, kind: WeightKind) -> None:
    precision, make = subject.platform.precision(dtype), _Inputs(subject, dtype)
    ops, reference = subject.platform.ops(precision), subject.reference.ops(subject.reference.precision(dtype))
    exact = value_tolerance(*subject.loosest_types(dtype, cached=False))
    shapes = [(50, 512)] if kind == "packed" else [(48, 128), (150, 168)]
    for outputs, inputs in shapes:
        for layout, weight in _weights(kind, (outputs, inputs), precision.weights):
            theirs, ours = _matrix(reference, weight), _matrix(ops, weight, make)
            what = f"Ops.{_MATRIX_OPS[kind]}({layout}, {[outputs, inputs]})"
            tolerance = _product_tolerance(subject, dtype, weight)
            for x, bias in ((make.rows(1, inputs), None), (make.rows(37, inputs), make.vector(outputs))):
                expected = theirs.linear(on_host(x), None if bias is None else on_host(bias))
                require_close(f"{what}.linear of {len(x)} rows", ours.linear(x, bias), expected, tolerance)
            ids = torch.tensor([outputs - 1, 0, 17, 17], dtype=torch.int32)
            require_close(f"{what}.rows", ours.rows(ids.to(make.device)), theirs.rows(ids), exact)


def _check_experts(subject: Subject, dtype: str, kind: WeightKind) -> None:
    precision, make = subject.platform.precision(dtype), _Inputs(subject, dtype)
    ops, reference = subject.platform.ops(precision), subject.reference.ops(subject.reference.precision(dtype))
    count, size, inner = 4, 64, 96
    ups, downs = (
        [list(_weights(kind, shape, precision.weights)) for _ in range(count)]
        for shape in ((2 * inner, size), (size, inner))
    )
    for layout, activation, chosen, renormalize, tokens in ((0, "silu", 2, True, 19), (-1, "gelu", 3, False, 1)):
        ours, theirs = (
            table.experts(
                ExpertWeights(
                    gate_up=tuple(_matrix(table, each[layout][1], make) for each in ups),
                    down=tuple(_matrix(table, each[layout][1], make) for each in downs),
                    activation=cast(ActivationKind, activation),
                    chosen=chosen,
                    renormalize=renormalize,
                )
            )
            for table in (ops, reference)
        )
        # No two logits tie, and the first expert is never chosen.
        ranks = torch.cat((torch.zeros(tokens, 1), torch.rand(tokens, count - 1).argsort() + 1), dim=1)
        x, logits = make.rows(tokens, size), (ranks / 2).to(make.dtype).to(make.device)
        description, weight = ups[0][layout]
        what = f"Ops.experts({description}, {chosen} of {count}, renormalize={renormalize}) of {tokens} rows"
        actual = ours(x, logits)
        require(actual.dtype == make.dtype, f"{what} is {actual.dtype}, not {make.dtype}")
        tolerance = 2 * _product_tolerance(subject, dtype, weight)  # one product follows another
        require_close(what, actual, theirs(on_host(x), on_host(logits)), tolerance)


def _sampling_ops(subject: Subject) -> tuple[Any, Any]:
    return tuple(each.ops(each.precision("auto")) for each in (subject.platform, subject.reference))  # type: ignore[return-value]


def _check_log_softmax(subject: Subject) -> None:
    ops, reference = _sampling_ops(subject)
    logits = torch.randn(5, 1003) * 5 + 200
    require_close(
        "Ops.log_softmax", ops.log_softmax(logits.to(subject.platform.device)), reference.log_softmax(logits), 1e-5
    )


def _check_argmax(subject: Subject) -> None:
    ops, reference = _sampling_ops(subject)
    logits = (torch.randn(9, 1003) - 9).round()
    logits[0, -1] = 0
    actual = ops.argmax(logits.to(subject.platform.device)).cpu()
    require(
        torch.equal(actual, reference.argmax(logits)), "Ops.argmax is not the first index of each maximum, as int32"
    )


def _check_sample(subject: Subject) -> None:
    ops, reference = _sampling_ops(subject)
    rows, size, device = 64, 301, subject.platform.device
    logits = torch.randn(rows, size) * 2
    logits[::2, ::3] = -torch.inf
    neutral = {"temperature": 1.0, "min_p": 0.0, "top_k": size, "top_p": 1.0}
    for change in ({}, {"temperature": 0.0}, {"temperature": 0.4}, {"min_p": 0.2}, {"top_k": 5}, {"top_p": 0.6}):
        settings = [torch.full((rows,), value) for value in (neutral | change).values()]
        settings = [*(each if each.is_floating_point() else each.int() for each in settings), torch.rand(rows)]
        actual = ops.sample(logits.to(device), *(each.to(device) for each in settings)).cpu()
        # A draw that falls on the boundary between two tokens may round either way.
        wrong = int((actual != reference.sample(logits, *settings)).sum())
        require(wrong <= 1, f"Ops.sample with {change or 'no limits'} drew another token in {wrong} of {rows} rows")
    logits[:] = torch.nan
    actual = ops.sample(logits.to(device), *(each.to(device) for each in settings)).cpu()
    require(bool(((actual >= 0) & (actual < size)).all()), "Ops.sample gave an index out of range for NaN logits")
