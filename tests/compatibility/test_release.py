"""What was written against 0.1.0 (commit baf5fd3), or by it, still works.

`frozen/` holds that release's examples/acme and pickles. If a test here fails, fix the core and leave them as they are.
"""

import hashlib
import inspect
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from hotshoe import LLM
from tests.compatibility import pickled
from tests.support.reference import assert_matches_reference, greedy, random_prompts
from tests.support.released import FROZEN


def test_the_frozen_files_are_unchanged():
    found = {
        str(path.relative_to(FROZEN)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in FROZEN.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    recorded = [line.split() for line in FROZEN.with_suffix(".sha256").read_text().splitlines()]
    assert found == {name: digest for digest, name in recorded}


def test_the_released_platform_runs_todays_models(released_device, tiny_llama):
    with LLM(tiny_llama, device=released_device, max_model_len=64, max_num_seqs=4) as llm:
        for result in llm.generate(random_prompts(20, 1, 7), greedy()):
            assert_matches_reference(tiny_llama, result)
    assert FROZEN in Path(inspect.getfile(sys.modules["hotshoe_acme.platform"])).parents


@pytest.mark.slow
def test_the_released_plugin_passes_its_own_tests_and_todays_conformance_suite(released_device):
    command = (sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider")
    done = subprocess.run(command, cwd=FROZEN / "acme", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert "test_conformance[models/BioGpt/generate/float32] PASSED" in done.stdout


def test_pickled_options_outputs_and_errors_load():
    loaded = pickle.loads((FROZEN / "objects.pickle").read_bytes())
    assert loaded["values"] == pickled.values()
    for old, new in zip(loaded["errors"], pickled.errors(), strict=True):
        assert (type(old), str(old)) == (type(new), str(new))
        assert {name: getattr(old, name) for name in vars(new)} == vars(new)


def test_every_public_class_and_function_is_found_where_a_pickle_says():
    loaded = pickle.loads((FROZEN / "names.pickle").read_bytes())
    assert len(loaded) > 100
    assert loaded == {name: pkgutil.resolve_name(name) for name in loaded}


def test_a_pickle_loads_in_a_program_that_has_not_imported_hotshoe():
    program = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run((sys.executable, "-c", program), input=(FROZEN / "objects.pickle").read_bytes(), check=True)
