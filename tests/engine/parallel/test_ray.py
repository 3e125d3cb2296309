"""Real Ray clusters, inside network namespaces. See ray_scenarios.py."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path

import pytest

from hotshoe import LLM, ConfigurationError, DeviceError
from hotshoe.engine.parallel import ray_cluster
from hotshoe.engine.parallel.ray_driver import ClusterStartError

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def can_isolate():
    wire = [*ISOLATED, "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    return all(map(shutil.which, ("unshare", "nsenter", "ip"))) and not subprocess.run(wire, check=False).returncode


def run_isolated(scenario, model):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's Unix sockets
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        return subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.engine.parallel.ray_scenarios", scenario, model],
            cwd=Path(__file__).parents[3],
            env={**environment, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"},
            check=False,
            timeout=500,
        ).returncode


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
@pytest.mark.parametrize("scenario", ["two_nodes", "private_cluster", "replicas"])
def test_ranks_on_ray(tiny_llama, scenario):
    if not can_isolate():
        pytest.skip("this user cannot make network namespaces")
    # `ray start` gives a node a fixed 30 s, which a busy host can miss. No other failure is tried again.
    statuses = (run_isolated(scenario, tiny_llama) for _ in range(3))
    assert next((status for status in statuses if status != os.EX_TEMPFAIL), "`ray start` kept failing") == 0


@pytest.mark.parametrize(
    ("errors", "last"),
    [([ClusterStartError, DeviceError], "try 2"), ([ClusterStartError] * 3, "try 3"), ([DeviceError], "try 1")],
)
def test_only_a_private_cluster_that_fails_to_start_is_tried_again(monkeypatch, errors, last):
    drivers = []

    class Driver:
        def __init__(self, main, environment):
            assert all(driver.ended for driver in drivers)
            (self.connection, self.far_end), self.ended = Pipe(), False
            self.far_end.send(errors[len(drivers)](f"try {len(drivers) + 1}"))
            drivers.append(self)

        def wait(self, seconds):
            self.ended = True
            return True

    monkeypatch.setattr(ray_cluster, "Child", Driver)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(DeviceError, match=last):
        ray_cluster.start_on_ray("cpu", "CPU", 2)


def test_without_ray_the_extra_is_named(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigurationError, match=r"pip install 'hotshoe\[ray\]'"):
        LLM(tiny_llama, distributed_executor_backend="ray")
