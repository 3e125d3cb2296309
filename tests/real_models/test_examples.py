import subprocess
import sys
from pathlib import Path

import pytest

EXPECTED = {"generate.py": "The capital of France is Paris", "stream.py": "Rome", "search.py": "3.7 million"}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_prints_the_right_answer_first(path):
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True)
    assert EXPECTED[path.name] in done.stdout.splitlines()[0]
