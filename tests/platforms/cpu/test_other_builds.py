"""The kernel tests again, on builds that an install here does not make."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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
    tests = sorted(ROOT.glob("tests/platforms/cpu/test_*_kernel*.py"))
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
    for processor, expected in {"cortex-a72": [0, 0, 0], "neoverse-n1": [1, 0, 0], "max": [1, 1, 1]}.items():
        with closing(EmulatedLibrary(tmp_path, "neon", processor, tmp_path / "shared")) as library:
            assert library.supports == expected
    # The trials are too long for an emulator, and the i8mm build differs in few kernels.
    run_kernel_tests(tmp_path, "--emulate-arm", "-k", "not trial and (not i8mm or integer_products or bfloat16)")


MODELLED_BUILDS = {
    "avx512-vnni": ["-DMODEL_AVX512", "-DMODEL_VNNI", "-DHOTSHOE_BFLOAT16", "-DHOTSHOE_AMX"],
    "avx512": ["-DMODEL_AVX512"],
    "avx2-vnni": ["-DMODEL_VNNI"],
}


def build_modelled(folder, isa):
    model = ["-isystem", "tests/platforms/cpu/modelled", "-DHOTSHOE_INSTRUCTION_MODEL=<instruction_model.h>"]
    flags = ["-std=c++17", "-Og", "-fPIC", "-ffp-contract=off", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", *model]

    def compiled(source):
        run(
            "g++", *flags, *MODELLED_BUILDS[isa], "-fvisibility=hidden", "-c", source, "-o", folder / f"{source.stem}.o"
        )
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, ROOT.glob("platforms/cpu/csrc/*.cpp")))
    run("g++", "-shared", "-pthread", *objects, "-o", folder / f"kernels_{isa}.so")


@pytest.mark.skipif("avx2" not in instruction_sets(), reason="the model runs on AVX2")
@pytest.mark.parametrize("name", MODELLED_BUILDS if os.environ.get("HOTSHOE_WHOLE_SUITE") else ["avx512-vnni"])
def test_against_a_software_model_of_the_instructions(tmp_path, name):
    build_modelled(tmp_path, name)
    run_kernel_tests(tmp_path, "--modelled")
