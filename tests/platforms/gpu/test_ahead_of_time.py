"""The kernels through Triton's real compiler, which needs no card. Nothing that it builds is run.

Each case is compiled for one chip, or with HOTSHOE_WHOLE_SUITE=1 for all of them.
"""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest
from triton.runtime.jit import JITFunction

from hotshoe_triton import kernels
from tests.platforms.gpu.chips import chip

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# The most shared memory that one program can have, from the makers' specifications.
LIMITS = {"sm75": 64, "sm80": 163, "sm89": 99, "sm90": 227, "sm100": 227, "sm120": 99, "gfx942": 64}
PRODUCTS = ("attend", "matmul", "routed_matmul", "lora_narrow", "lora_widen")


@pytest.fixture(scope="module")
def output():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    chips = "all" if os.environ.get("HOTSHOE_WHOLE_SUITE") else "sample"
    command = [sys.executable, "-m", "tests.platforms.gpu.compile_kernels", chips]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def reports(output):
    return output[1:]


def test_every_kernel_fits_in_shared_memory_and_in_registers(reports):
    modules = [import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)]
    written = {name for module in modules for name, each in vars(module).items() if isinstance(each, JITFunction)}
    helpers = {"activate", "tanh", "to_fp8", "from_fp8", "look_up", "unpack"}
    assert {each["kernel"] for each in reports} == {name for name in written - helpers if not name.startswith("_")}
    assert {each["chip"]: chip(each["chip"]).shared_bytes >> 10 for each in reports} == LIMITS
    assert [each for each in reports if each["shared"] > LIMITS[each["chip"]] << 10 or each["spilled"]] == []


def test_products_use_matrix_units_except_in_float32(reports):
    for each in reports:
        if each["kernel"] in PRODUCTS:
            assert bool(each["products"]) == (each["chip"] != "sm75" and "float32" not in each["case"]), each


def test_fp8_units_are_used_by_the_cards_that_have_them(reports):
    many = [each for each in reports if each["case"] in ("fp8, 64 tokens", "block fp8, a prompt") and each["products"]]
    assert many
    for each in many:
        in_fp8 = any(word in each["products"][0] for word in ("e4m3", "fp8", "f8f6f4"))
        assert in_fp8 == (chip(each["chip"]).fp8 is not None), each


def test_nvidias_cards_load_tiles_ahead(reports):
    for each in reports:
        if each["kernel"] in PRODUCTS[:3] and each["products"] and each["chip"].startswith("sm"):
            assert each["loads_ahead"], each


def test_other_step_sizes_compile_nothing_new(output):
    after_a_few_sizes, after_many = output[0]["variants"]
    assert 0 < after_a_few_sizes == after_many
