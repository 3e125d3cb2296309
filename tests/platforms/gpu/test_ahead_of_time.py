"""The kernels through Triton's real compiler, which needs no card. Nothing that it builds is run."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.platforms.gpu.chips import chip

# The most shared memory that one program can have, from the makers' specifications.
LIMITS = {"sm75": 64 << 10, "sm80": 163 << 10, "sm90": 227 << 10, "gfx942": 64 << 10}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", LIMITS)]


@pytest.fixture(scope="module")
def reports():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}

    def compile_for(name):
        command = [sys.executable, "-m", "tests.platforms.gpu.compile_kernels", name]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor(2) as pool:
        futures = {name: pool.submit(compile_for, name) for name in LIMITS}
    return lambda name: futures[name].result()


def test_every_kernel_fits_in_shared_memory(reports, name):
    _, *kernels = reports(name)
    names = {"attend", "merge", "write_cache", "norm", "rotary", "activation", "matmul"}
    assert {each["kernel"] for each in kernels} == names
    assert chip(name).shared_bytes <= LIMITS[name]
    assert [each for each in kernels if each["shared"] > chip(name).shared_bytes] == []


def test_products_use_matrix_units_except_in_float32(reports, name):
    for each in reports(name)[1:]:
        found = set(each["instructions"])
        assert not found & {"tf32", "xf32"}, each
        if each["kernel"] in ("attend", "matmul") and each["dtype"] != "torch.float32":
            assert bool(found & {"mma", "mfma"}) == (name != "sm75"), each


def test_fp8_is_converted_by_the_hardware_that_can(reports, name):
    fp8 = [each for each in reports(name)[1:] if "e4m3" in each["options"].get("KIND", "")]
    assert {bool({"e4m3", "_fp8"} & set(each["instructions"])) for each in fp8} == {name in ("sm90", "gfx942")}


def test_other_step_sizes_compile_nothing_new(reports, name):
    after_two_sizes, after_many = reports(name)[0]["variants"]
    assert 0 < after_two_sizes == after_many
