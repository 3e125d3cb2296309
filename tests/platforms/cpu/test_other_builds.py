"""The kernel tests again, on builds that an install here does not make."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from hotshoe_cpu._library import instruction_sets
from tests.platforms.cpu.emulated import EmulatedLibrary

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs GCC and Linux")]

ROOT = Path(__file__).parents[3]
ARM_COMPILER = "aarch64-linux-gnu-g++"


def run(*command, **variables):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **variables}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()


def build(folder, compiler, *options, **variables):
    run("cmake", "-S", "platforms/cpu", "-B", folder, "-G", "Ninja", *options, CXX=compiler, **variables)
    run("cmake", "--build", folder)


def run_kernel_tests(folder, *options, **variables):
    tests = [
        f"tests/platforms/cpu/test_{name}.py"
        for name in ("op_kernels", "attention_kernel", "quantised_kernels", "expert_kernels", "packed_kernels")
    ]
    command = (sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", f"--kernels-folder={folder}")
    assert " passed" in run(*command, *options, *tests, **variables)


def test_under_the_sanitizers(tmp_path):
    wanted = "" if os.environ.get("HOTSHOE_WHOLE_SUITE") else instruction_sets()[0]
    build(tmp_path, "g++", "-DHOTSHOE_SANITIZE=ON", HOTSHOE_BUILD_KERNELS=wanted)
    assert b"__asan_report" in next(tmp_path.glob("kernels_*.so")).read_bytes()
    # Python is not instrumented, so the runtime must come first; it needs the C++ library to follow exceptions.
    preload = " ".join(run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    run_kernel_tests(tmp_path, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64")), reason=f"needs {ARM_COMPILER} and qemu-user"
)
def test_for_arm_under_an_emulator(tmp_path):
    build(
        tmp_path,
        ARM_COMPILER,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    )
    run(ARM_COMPILER, "tests/platforms/cpu/emulated_host.cpp", "-o", tmp_path / "host", "-ldl")
    for processor, expected in {"cortex-a72": False, "neoverse-n1": True}.items():
        with closing(EmulatedLibrary(tmp_path, "neon", processor, tmp_path / "shared")) as library:
            assert library.has_dot_products == expected
    run_kernel_tests(tmp_path, "--emulate-arm")
