"""Plugins build as wheels of their own and install beside the core."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, site, status=0):
    """Run with `site` as the only addition to the development environment."""
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        (sys.executable, "-m", *arguments), cwd=site.parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def install(site, *folders):
    wheels = site.with_name("wheels")
    python("pip", "wheel", "--no-deps", "--wheel-dir", wheels, *folders, site=site)
    python("pip", "install", "--no-deps", "--target", site, *wheels.glob("*-py3-none-any.whl"), site=site)


@pytest.mark.slow
def test_the_vendor_packages_say_why_they_cannot_run_and_the_cpu_still_does(tmp_path, tiny_llama):
    site = tmp_path / "site"
    install(site, *(ROOT / "platforms" / name for name in ("cuda", "hpu", "rocm")))
    assert {path.name for path in site.iterdir() if not path.suffix} == {"hotshoe_cuda", "hotshoe_hpu", "hotshoe_rocm"}
    listing = python("hotshoe", "devices", "--json", site=site)
    devices = {each["name"]: each for each in json.loads(listing.stdout)["devices"]}
    assert listing.stderr == ""
    assert (devices["cpu"]["chosen"], devices["cpu"]["tested_on"]) == (True, "hardware")
    for name, reason in {"hpu": "habana_frameworks is missing", "cuda": "torch", "rocm": "torch"}.items():
        assert (devices[name]["usable"], devices[name]["tested_on"]) == (False, "simulation")
        assert reason in devices[name]["detail"]
        assert (
            devices[name]["detail"]
            in python("hotshoe", "embed", "any", "a", "--device", name, site=site, status=1).stderr
        )
    assert json.loads(python("hotshoe", "generate", tiny_llama, "the", "--json", site=site).stdout)["token_ids"]


@pytest.mark.slow
def test_a_new_plugin_installs_and_conforms_at_once(hotshoe, tmp_path):
    site, folder = tmp_path / "site", tmp_path / "new"
    assert hotshoe("new-plugin", "my-chip2", "--path", folder).status == 0
    assert sum(len(path.read_text().splitlines()) for path in folder.glob("hotshoe_my_chip2/*.py")) < 50
    python("ruff", "check", "--no-cache", folder, site=site)
    install(site, folder)
    assert " passed" in python("pytest", "-q", "-p", "no:cacheprovider", folder, site=site).stdout


@pytest.mark.slow
def test_a_new_compiler_plugin_runs_models_at_once(hotshoe, tmp_path, install_plugin, monkeypatch):
    assert hotshoe("new-plugin", "graphs", "--kind", "compiler", "--path", tmp_path / "new").status == 0
    python("ruff", "check", "--no-cache", tmp_path / "new", site=tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "new")
    install_plugin("hotshoe-graphs", "from hotshoe_graphs import hotshoe_platforms")
    outcome = hotshoe("conformance", "--device", "graphs", "--only", "models/Llama/*", "--only", "ops/rms_norm/*")
    assert "graphs was checked in part: 4 passed, 0 failed" in outcome.out


@pytest.mark.slow
def test_the_example_plugin_installs_and_passes_its_own_tests(tmp_path):
    site = tmp_path / "site"
    install(site, ROOT / "examples/acme")
    passed = python("pytest", "-v", "-p", "no:cacheprovider", ROOT / "examples/acme", site=site).stdout
    assert "test_conformance[models/BioGpt/generate/float32] PASSED" in passed


@pytest.mark.parametrize(
    ("name", "message"), [("My Chip", "no device name"), ("cpu", "is taken"), ("acme", "exists already")]
)
def test_new_plugin_refuses_a_bad_name_and_overwrites_nothing(hotshoe, tmp_path, name, message):
    (tmp_path / "README.md").write_text("mine")
    outcome = hotshoe("new-plugin", name, "--path", tmp_path)
    assert outcome.status == 1
    assert message in outcome.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
