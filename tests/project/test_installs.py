"""The package runs the main job outside the checkout, however it was installed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture(autouse=True)
def few_builds(monkeypatch):
    """Setting up has compiled every instruction set already."""
    if not os.environ.get("HOTSHOE_WHOLE_SUITE"):
        monkeypatch.setenv("HOTSHOE_BUILD_KERNELS", "baseline")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *arguments, cwd=folder)
    return folder


def install_and_run(requirement, folder, **variables):
    """Returns the CPU's line of `hotshoe devices`, and what generating wrote to stderr."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/python", "-m", "pip", "install", "--no-deps", requirement, cwd=folder, **variables)
    # Dependencies are borrowed. Python does not read that folder's .pth files, so its editable Hotshoe stays out.
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    located = run("venv/bin/python", "-c", "import hotshoe_cpu; print(hotshoe_cpu.__file__)", cwd=folder)
    assert located.stdout.startswith(str(site))

    arguments = ("The capital of France is", "--temperature", "0", "--max-tokens", "8", "--dtype", "float32")
    generated = run("venv/bin/hotshoe", "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", *arguments, cwd=folder)
    assert generated.stdout == " Paris. Paris is the largest city in\n"
    embedded = run("venv/bin/hotshoe", "embed", "sentence-transformers/all-MiniLM-L6-v2", "Hello", cwd=folder)
    assert sum(value**2 for value in json.loads(embedded.stdout)) == pytest.approx(1)
    return run("venv/bin/hotshoe", "devices", cwd=folder).stdout.splitlines()[1], generated.stderr


def test_a_wheel_built_from_the_source_distribution(repository, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("hotshoe-*-py3-none-*.whl")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert top_level == {"hotshoe", "hotshoe_accelerator", "hotshoe_cpu", "hotshoe_models", "hotshoe_triton"}
    device, _ = install_and_run(wheel, tmp_path)
    assert device.endswith(" kernels")
    assert "portable" not in device


def test_an_install_from_git_with_no_compiler_works_and_says_so(repository, tmp_path):
    device, warnings = install_and_run(f"git+file://{repository}", tmp_path, CC="/absent/cc", CXX="/absent/c++")
    assert "portable ops only" in device
    assert "portable ops only" in warnings
