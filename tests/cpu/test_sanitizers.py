import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_the_kernel_tests_pass_under_the_sanitizers(tmp_path):
    environment = {**os.environ, "CXX": "g++", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(*command, **variables):
        done = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout.strip()

    run("cmake", "-S", "platforms/cpu", "-B", tmp_path, "-G", "Ninja", "-DHOTSHOE_SANITIZE=ON")
    run("cmake", "--build", tmp_path)
    assert b"__asan_report" in (tmp_path / "kernels_baseline.so").read_bytes()
    # Python is not instrumented, so the runtime must come first; it needs the C++ library to follow exceptions.
    preload = " ".join(run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    tests = (
        "tests/cpu/test_op_kernels.py",
        "tests/cpu/test_attention_kernel.py",
        "tests/cpu/test_quantised_kernels.py",
    )
    command = (sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", f"--kernels-folder={tmp_path}", *tests)
    assert " passed" in run(*command, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")
