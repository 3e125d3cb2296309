"""`Ops.add_lora`, against one token at a time on the host."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hotshoe.conformance._compare import on_host, require, require_close, value_tolerance
from hotshoe.conformance._op_checks import _Inputs
from hotshoe.conformance._subject import Check, Subject

# Tokens, slots, rank, inputs, and the outputs of each part.
_SIZES = ((1, 1, 16, 64, (64,)), (37, 4, 16, 72, (96, 24, 24)), (9, 3, 5, 250, (33, 70)), (20, 2, 40, 128, (48,)))


def lora_checks(subject: Subject) -> Iterator[Check]:
    for dtype in subject.capabilities.dtypes:
        yield Check(f"ops/add_lora/{dtype}", partial(_check_add_lora, subject, dtype))


def _check_add_lora(subject: Subject, dtype: str) -> None:
    make = _Inputs(subject, dtype)
    ops = subject.platform.ops(subject.platform.precision(dtype))
    tolerance = 2 * value_tolerance(*subject.loosest_types(dtype, cached=False))  # one product follows another
    for tokens, count, rank, inputs, outputs in _SIZES:
        a, b, ranks = _random_adapters(count, rank, inputs, outputs, make.dtype)
        stacks = (a.to(make.device), b.to(make.device), ranks.to(make.device))
        slots = (torch.randperm(tokens).int() + 1) % (count + 1) - 1
        x = make.rows(tokens, inputs)
        y = torch.randn(tokens, sum(outputs)).to(make.dtype)
        expected = _token_by_token(y.float(), on_host(x), slots, a.float(), b.float(), outputs)
        what = f"Ops.add_lora of {tokens} rows, {count} slots of rank {rank} and {inputs} inputs to {outputs}"
        actual = ops.add_lora(y.clone().to(make.device), x, slots.to(make.device), *stacks, outputs)
        require(actual.dtype == make.dtype, f"{what} is {actual.dtype}, not {make.dtype}")
        require_close(what, actual, expected, tolerance)
        require(torch.equal(actual.cpu()[slots < 0], y[slots < 0]), f"{what} changed a row that has no adapter")
        if tokens > 1:
            x = torch.cat((x[:1] * torch.nan, x[1:]))
            beside_nan = ops.add_lora(y.clone().to(make.device), x, slots.to(make.device), *stacks, outputs)
            require_close(f"{what}, beside a row of NaN,", beside_nan[1:], expected[1:], tolerance)


def _random_adapters(
    count: int, rank: int, inputs: int, outputs: tuple[int, ...], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The first slot has the full rank. The others have less, and in some parts none."""
    ranks = torch.randint(rank, (count, len(outputs)), dtype=torch.int32)
    ranks[-1, -1] = 0
    ranks[0] = rank
    used = torch.arange(rank) < ranks[..., None]
    a = torch.randn(count, len(outputs), rank, inputs) / inputs**0.5 * used[..., None]
    b = [torch.randn(count, rank, width) / rank**0.5 * used[:, part, :, None] for part, width in enumerate(outputs)]
    return a.to(dtype), torch.cat(b, dim=-1).to(dtype), ranks


def _token_by_token(y: Tensor, x: Tensor, slots: Tensor, a: Tensor, b: Tensor, outputs: tuple[int, ...]) -> Tensor:
    result = y.clone()
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            parts = zip(a[slot], b[slot].split(list(outputs), dim=1), strict=True)
            result[token] += torch.cat([(narrowing @ x[token]) @ widening for narrowing, widening in parts])
    return result
