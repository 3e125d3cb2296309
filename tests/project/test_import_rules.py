"""The import-linter contracts catch what they are meant to: forbidden imports are planted in a copy of the source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="import-linter 2.18 needs Python 3.11")

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "core/hotshoe", ROOT / "models/hotshoe_models", *ROOT.glob("platforms/*/hotshoe_*")]

# A package, and a module that it must not import.
FORBIDDEN = [
    ("hotshoe.engine", "hotshoe_cpu"),
    ("hotshoe.checkpoint", "hotshoe_models"),
    ("hotshoe.portable", "hotshoe_triton"),
    ("hotshoe_models", "hotshoe"),
    ("hotshoe_models", "hotshoe.engine.loop"),
    ("hotshoe_cpu", "hotshoe.plugin._runner"),
    ("hotshoe_models", "hotshoe_cpu"),
    ("hotshoe_cuda", "hotshoe_rocm"),
    ("hotshoe_models", "hotshoe_triton"),
    ("hotshoe_cpu", "hotshoe_triton"),
    ("hotshoe_hpu", "hotshoe_triton"),
    ("hotshoe_triton", "hotshoe_cpu"),
    ("hotshoe_triton", "hotshoe_cuda"),
    ("hotshoe.server", "hotshoe.cli"),
    ("hotshoe._api", "hotshoe.server"),
    ("hotshoe.engine.scheduling", "hotshoe._api.llm"),
    ("hotshoe.engine.scheduling", "hotshoe"),
    ("hotshoe.text", "hotshoe.checkpoint"),
    ("hotshoe.layers", "hotshoe._discovery"),
    ("hotshoe.plugin", "hotshoe.portable"),
    ("hotshoe._types", "hotshoe.engine"),
    ("hotshoe._util", "hotshoe.plugin"),
]
ALLOWED = [("hotshoe_cuda", "hotshoe_triton"), ("hotshoe_models", "hotshoe.layers"), ("hotshoe.server", "hotshoe._api")]
STYLES = {
    "at_the_top": "import {}\n",
    "in_a_function": "def late():\n    import {}\n",
    "for_typing": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import {}\n",
}


def planted_module(package, imported, style):
    return f"{package}.imports_{imported.replace('.', '_')}_{style}"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The words that import-linter prints about the copy."""
    copy = tmp_path_factory.mktemp("planted")
    for package in PACKAGES:
        shutil.copytree(package, copy / package.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for package, imported in FORBIDDEN + ALLOWED:
        for style, source in STYLES.items():
            path = copy.joinpath(*planted_module(package, imported, style).split("."))
            path.with_suffix(".py").write_text(source.format(imported))
    (copy / "hotshoe/unplaced").mkdir()
    (copy / "hotshoe/unplaced/__init__.py").touch()

    # -S leaves out the editable install's import hook, which would find the real source first.
    program = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = (sys.executable, "-S", "-c", program, "--no-cache", "--config", ROOT / "pyproject.toml")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(copy), *sys.path]), "COLUMNS": "500"}
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    assert "Broken contracts" in done.stdout, done.stdout + done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize(("package", "imported"), FORBIDDEN)
def test_a_forbidden_import_is_caught_however_it_is_written(report, package, imported):
    assert [style for style in STYLES if planted_module(package, imported, style) not in report] == []


@pytest.mark.parametrize(("package", "imported"), ALLOWED)
def test_an_allowed_import_is_not_reported(report, package, imported):
    assert planted_module(package, imported, "at_the_top") not in report


def test_a_new_folder_of_the_core_must_be_given_a_layer(report):
    assert "hotshoe.unplaced" in report
