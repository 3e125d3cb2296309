"""Start-up's checks pass right kernels, in the interpreter, and replace each one that is made wrong."""

import pytest
import torch

from hotshoe.conformance._packed_weights import PACKED_LAYOUTS, random_packed
from hotshoe.plugin import ExpertsSpec, Precision, RoutingSpec, StackedExperts
from hotshoe.portable import PortableOps
from hotshoe_triton._checked_ops import CheckedOps
from hotshoe_triton._checks import KernelChecks
from tests.platforms.gpu import interpreter
from tests.platforms.gpu.chips import chip
from tests.platforms.gpu.compile_kernels import launches_of
from tests.platforms.gpu.test_triton_ops import HOST, fp8_weight, int4_weight

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreted")]

PRECISION = Precision(weights=torch.float16, activations=torch.float16, cache=torch.float16)


def half(*shape):
    return torch.randn(shape).half()


def mix(ops):
    spec = ExpertsSpec(count=2, chosen=2, size=16, inner_size=16)
    weights = StackedExperts(up=half(64, 16) / 4, down=half(32, 16) / 4)
    return ops.routed_experts(spec, weights)(half(1, 16), torch.tensor([[1, 0]]).int(), torch.rand(1, 2))


def scan(ops):
    rows, routes = (
        (half(1, 1, 8), half(1, 1, 8), half(1, 1, 8), half(1, 1), half(1, 1)),
        torch.tensor([[0, 0, 1]]).int(),
    )
    return ops.gated_delta_rule(*rows, torch.rand(1), torch.rand(1), torch.zeros(2, 1, 8, 8), routes)


def convolve(ops):
    return ops.causal_conv(half(1, 8), half(4, 8), None, "silu", half(2, 3, 8), torch.tensor([[1, 0, 1]]).int())


def adapt(ops):
    stacks = (half(1, 2, 4, 8), half(1, 4, 8), torch.tensor([[4, 4]]).int())
    return ops.add_lora(half(1, 8), half(1, 8), torch.zeros(1).int(), *stacks, (5, 3))


def sample(ops):
    one = torch.ones(1)
    return ops.sample(torch.randn(1, 30), one, one * 0, one.int() * 30, one, one / 2)


def unpack(ops):
    return ops.packed(random_packed(PACKED_LAYOUTS["5 bits"], (4, 32))).linear(half(1, 32), None)


# The name of a check, the kernel to spoil, and a use of the op.
USES = [
    ("quantised_products", "widen", lambda ops: ops.four_bit(int4_weight(4, 128)).linear(half(513, 128), None)),
    ("quantised_products", "matmul", unpack),
    ("fp8_products", "quantise", lambda ops: ops.eight_bit(fp8_weight(32, 128, (1, 128))).linear(half(17, 128), None)),
    ("experts", "routed_matmul", mix),
    ("route", "route", lambda ops: ops.route(half(1, 8), RoutingSpec(chosen=1), None)[0]),
    ("recurrence", "scan", scan),
    ("recurrence", "keep_windows", convolve),
    ("lora", "lora_narrow", adapt),
    ("sampling", "sample", sample),
]


def seeded(use, ops):
    torch.manual_seed(0)
    return use(ops).float()


@pytest.mark.parametrize(("name", "kernel", "use"), USES, ids=[kernel for _, kernel, _ in USES])
def test_a_kernel_is_replaced_only_if_it_is_wrong(monkeypatch, caplog, name, kernel, use):
    def spoiling(launched, result, *args, **options):
        if launched.__name__ == kernel:
            result.zero_()
        else:
            interpreter.run(launched, result, *args, **options)

    seeded(use, CheckedOps(HOST, PRECISION, chip("sm90"), KernelChecks()))
    assert not caplog.text
    monkeypatch.setattr(interpreter.JITFunction, "run", spoiling)
    actual = seeded(use, CheckedOps(HOST, PRECISION, chip("sm90"), KernelChecks()))
    assert f"the kernel for {name} failed" in caplog.text
    torch.testing.assert_close(actual, seeded(use, PortableOps(HOST, PRECISION)), rtol=0.01, atol=0.01)


def test_a_torch_without_the_scaled_product_leaves_fp8_prompts_to_our_kernel(monkeypatch, caplog):
    def refuse(*args, **options):
        raise RuntimeError("not on this card")

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", refuse)
    precision = Precision(weights=torch.bfloat16, activations=torch.bfloat16, cache=torch.bfloat16)
    matrix = CheckedOps(HOST, precision, chip("sm90"), KernelChecks()).eight_bit(fp8_weight(16, 16, (1, 16)))
    assert "the kernel for scaled_mm failed" in caplog.text
    launches = launches_of(lambda: matrix.linear(half(513, 16).bfloat16(), None))
    assert [kernel.__name__ for kernel, _, _ in launches] == ["quantise", "matmul"]
