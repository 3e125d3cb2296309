"""Start-up trials. Kernels that have never run on hardware are used only if they agree and win.

So is any bfloat16 arithmetic, since some processors have the instructions but run them slowly.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from hotshoe.plugin import (
    AttentionSpec,
    EightBitWeight,
    ExpertsSpec,
    FourBitWeight,
    PackedWeight,
    Precision,
    RoutingSpec,
    StackedExperts,
)
from hotshoe_cpu._attention import CpuAttention, step_layout
from hotshoe_cpu._kernels import Kernels
from hotshoe_cpu._library import bfloat16_arithmetics, library_path, open_library
from hotshoe_cpu._ops import CpuOps

_logger = logging.getLogger("hotshoe.cpu")

_RUN_ON_HARDWARE = ("avx512-vnni", "avx512", "avx2-vnni", "avx2", "baseline")
_ROWS, _SIZE = 48, 512
_REPEATS = 5
# As a share of the largest value. Builds round activations differently, but a wrong lane errs by far more.
_TOLERANCE = 0.03
# bfloat16 changes results, so it must not come and go with the noise of a timing.
_BFLOAT16_MARGIN = 1.15

Trial = Sequence[Callable[[], Tensor]]


@cache
def best_instruction_set(fastest_first: tuple[str, ...]) -> str:
    if fastest_first[0] in _RUN_ON_HARDWARE or len(fastest_first) == 1:
        return fastest_first[0]
    trusted = next((isa for isa in fastest_first if isa in _RUN_ON_HARDWARE), fastest_first[-1])
    names = fastest_first[: fastest_first.index(trusted) + 1]
    return winner({isa: every_kernel(Kernels(open_library(library_path(isa)), 1)) for isa in names})


@cache
def best_arithmetic(isa: str) -> str:
    """Return the name of the bfloat16 arithmetic to use with a build, or "float32"."""
    names = [*bfloat16_arithmetics(isa), "float32"]
    if len(names) == 1:
        return names[0]
    library = open_library(library_path(isa))
    return winner({name: products_and_attention(Kernels(library, 1), name) for name in names}, _BFLOAT16_MARGIN)


def winner(trials: dict[str, Trial], margin: float = 1) -> str:
    """Return the first that agrees with the last, and is `margin` times as fast as the next that does."""
    *candidates, trusted = trials
    expected = [run() for run in trials[trusted]]
    agreeing = []
    for name in candidates:
        if all(_is_close(run(), result) for run, result in zip(trials[name], expected, strict=True)):
            agreeing.append(name)
        else:
            _logger.warning(
                "the %s kernels disagree with the %s ones and are not used; please report it", name, trusted
            )
    for name, rival in zip(agreeing, [*agreeing, trusted][1:], strict=True):
        ours, theirs = _seconds(trials[name], trials[rival])
        if ours * margin <= theirs:
            return name
        _logger.info("the %s kernels are no faster here than the %s ones", name, rival)
    return trusted


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _seconds(*trials: Trial) -> list[float]:
    """Add up each call's least time. The trials take turns, so that whatever else runs disturbs them alike."""
    seconds = np.empty((_REPEATS, len(trials), len(trials[0])))
    for repeat, trial, call in np.ndindex(seconds.shape):
        start = perf_counter()
        trials[trial][call]()
        seconds[repeat, trial, call] = perf_counter() - start
    least: list[float] = seconds.min(0).sum(-1).tolist()
    return least


class _Inputs:
    """The same numbers for every trial, without touching torch's own generator."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.random(shape, np.float32) - 0.5)

    def codes(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.integers(256, size=shape, dtype=np.uint8))


def _ops(kernels: Kernels, products: torch.dtype | None) -> CpuOps:
    precision = Precision(weights=None, activations=torch.float32, cache=torch.float16, products=products)
    return CpuOps(kernels, precision, partial(torch.empty, dtype=torch.uint8, device="cpu"))


def _attention(kernels: Kernels, products: torch.dtype | None, make: _Inputs) -> Callable[[], Tensor]:
    spec = AttentionSpec(heads=4, kv_heads=1, head_size=64, scale=1.0)
    tokens = np.array([127], np.int32)
    layout = step_layout(tokens, tokens, np.arange(8, dtype=np.int32)[None])
    pages = torch.zeros(8, 1, 1, 128, 16, dtype=torch.float16, device="cpu")
    query, key, value = (make.floats(127, heads, 64) for heads in (4, 1, 1))
    return partial(CpuAttention(kernels, products).paged, query, key, value, pages, layout, spec)


def products_and_attention(kernels: Kernels, arithmetic: str) -> Trial:
    products = None if arithmetic == "float32" else torch.bfloat16
    kernels.arithmetic = arithmetic
    make = _Inputs()
    matrix = _ops(kernels, products).dense(make.floats(_SIZE - 1, _SIZE).bfloat16())
    x = make.floats(4 * _ROWS, _SIZE)
    bias = make.floats(_SIZE - 1)
    return [*(partial(matrix.linear, x[:rows], bias) for rows in (1, 17, len(x))), _attention(kernels, products, make)]


def every_kernel(kernels: Kernels) -> Trial:
    """Return calls of the kernels whose code differs most between instruction sets."""
    ops = _ops(kernels, None)
    make = _Inputs()
    x = make.floats(_ROWS, _SIZE)
    codes = make.codes(_SIZE, _SIZE)
    nibbles = make.codes(_SIZE, _SIZE // 2)
    scales = make.floats(_SIZE, _SIZE // 32).bfloat16()
    integers = {"scales": scales.float(), "integer_products": True}
    matrices = [
        ops.eight_bit(EightBitWeight(values=codes.view(torch.int8), block=(1, 32), **integers)),  # type: ignore[arg-type]
        ops.four_bit(FourBitWeight(codes=nibbles, group_size=32, table=torch.arange(-8.0, 8), **integers)),  # type: ignore[arg-type]
        ops.four_bit(FourBitWeight(codes=nibbles, scales=scales.float(), group_size=32, table=make.floats(16))),
        ops.packed(
            PackedWeight(
                codes=codes, bits=8, zero=128, scales=scales, block_size=32, group_size=32, integer_products=True
            )
        ),
        ops.packed(
            PackedWeight(
                codes=nibbles,
                bits=4,
                scales=scales[:, :2].contiguous(),
                block_size=256,
                group_size=32,
                group_scales=(make.codes(*scales.shape) // 4).view(torch.int8),
                integer_products=True,
            )
        ),
    ]
    calls: list[Callable[[], Tensor]] = [
        partial(each.linear, x[:rows], None) for each in matrices for rows in (1, _ROWS)
    ]

    spec = ExpertsSpec(count=4, chosen=2, size=_SIZE, inner_size=32, activation="silu")
    mix = ops.routed_experts(spec, StackedExperts(up=make.floats(4 * 64, _SIZE), down=make.floats(4 * _SIZE, 32)))
    calls.append(lambda: mix(x, *ops.route(x[:, :4], RoutingSpec(chosen=2, renormalize=True), None)))

    routes = torch.tensor([(0, row, row == _ROWS - 1) for row in range(_ROWS)], dtype=torch.int32, device="cpu")
    heads = (make.floats(_ROWS, 2, 40), make.floats(_ROWS, 2, 40), make.floats(_ROWS, 2, 40), make.floats(_ROWS, 2))
    rates = (make.floats(2), make.floats(2) + 1)
    states = make.floats(2, 2, 40, 40)
    return [
        *calls,
        partial(ops.causal_conv, x, make.floats(4, _SIZE), None, "silu", make.floats(2, 3, _SIZE), routes),
        partial(ops.gated_delta_rule, *heads, make.floats(_ROWS, 2), *rates, states, routes),
        partial(ops.selective_scan, *heads, (0.0, 9.0), *rates, make.floats(2), states, routes),
        _attention(kernels, torch.float16, make),
        *products_and_attention(kernels, "float32"),
    ]
