"""Real Ray clusters, inside network namespaces. See ray_scenarios.py."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from hotshoe import LLM, ConfigurationError

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def can_isolate():
    wire = [*ISOLATED, "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    return all(map(shutil.which, ("unshare", "nsenter", "ip"))) and not subprocess.run(wire, check=False).returncode


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
@pytest.mark.parametrize("scenario", ["two_nodes", "private_cluster"])
def test_ranks_on_ray(tiny_llama, scenario):
    if not can_isolate():
        pytest.skip("this user cannot make network namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's Unix sockets
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.parallel.ray_scenarios", scenario, tiny_llama],
            cwd=Path(__file__).parents[2],
            env={**environment, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"},
            check=True,
            timeout=500,
        )


def test_without_ray_the_extra_is_named(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigurationError, match=r"pip install 'hotshoe\[ray\]'"):
        LLM(tiny_llama, distributed_executor_backend="ray")
