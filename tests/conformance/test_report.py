"""`hotshoe report`, on a device that computes on the host and has a fault of each kind."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from hotshoe.conformance import CheckResult
from hotshoe.conformance._report import models, on_device, run
from hotshoe.conformance._report.isolation import CallError, Child

PLUGIN = """
    import os, signal, time
    from hotshoe.plugin import Availability, Capabilities, DeviceMemory, PlatformSpec, hookimpl

    @hookimpl
    def hotshoe_platforms():
        probe = lambda: Availability(True, "")
        return [PlatformSpec(name="faulty", api_version=1, platform=f"{__name__}:Faulty", probe=probe, priority=-1)]

    def __getattr__(name):
        if name != "Faulty":
            raise AttributeError(name)
        import torch
        from hotshoe.portable import PortableOps, PortablePlatform

        class FaultyOps(PortableOps):
            def add_layer_norm(self, *args):
                os.kill(os.getpid(), signal.SIGSEGV)

            def layer_norm(self, *args):
                return super().layer_norm(*args) + 1

        class Faulty(PortablePlatform):
            device = torch.device("cpu")
            memory = lambda self: DeviceMemory(total=1 << 30, available=1 << 30, default_cache_limit=1 << 20)
            capabilities = lambda self: Capabilities(dtypes=("float32",))
            ops = lambda self, precision: FaultyOps(self.device, precision)

        return Faulty
"""
# What `pip install --no-deps` leaves out, of what neither torch nor transformers brings.
ABSENT = "fastapi gguf llguidance PIL prometheus_client psutil sentencepiece starlette uvicorn accelerate"


@pytest.mark.slow
def test_it_goes_on_after_a_crash_and_times_every_model_without_the_server_packages(install_plugin, tmp_path):
    install_plugin("hotshoe-faulty", PLUGIN)
    hide = f"import sys; sys.modules.update(dict.fromkeys({[*ABSENT.split(), 'hotshoe_cpu._kernels']}))"
    (tmp_path / "site" / "sitecustomize.py").write_text(hide)
    options = ["--device", "faulty", "--only", "ops/*layer_norm/*", "--small", "--models", "fp8,mixture"]
    command = [sys.executable, "-m", "hotshoe", "report", *options, "--minutes", "30"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert not [path for path in tmp_path.glob("hotshoe-*") if path.is_dir()]

    report = json.loads((tmp_path / "hotshoe-report.json").read_text())
    crashed, wrong = (report["checks"][f"ops/{name}/float32"] for name in ("add_layer_norm", "layer_norm"))
    assert (crashed["status"], wrong["status"]) == ("crashed", "failed")
    assert "signal 11" in crashed["detail"]
    assert "is off by" in wrong["detail"]
    # On a busy host, the difference between two short times can be negative, and is then refused.
    timed = [row for row in report["timings"] if row["status"] == "measured" or "times vary" in row["detail"]]
    assert {(row["engine"], row["model"]) for row in timed} == {
        ("hotshoe", "fp8"),
        ("hotshoe", "mixture"),
        ("transformers", "mixture"),
    }
    assert all(row["share"] > 0 for row in timed if row["status"] == "measured")
    assert {row["detail"] for row in report["timings"] if row["engine"] == "vllm"} == {"not installed"}


def test_a_call_that_hangs_is_ended_and_the_next_one_runs():
    child = Child()
    with pytest.raises(CallError, match="no result within") as caught:
        child.call("time:sleep", 600, seconds=0.1)
    assert caught.value.status == "timed out"
    assert child.call("operator:add", 1, 2, seconds=300) == 3
    child.close()


class Card:
    """Stands in for the child processes and the clock. Starting an engine takes `start_seconds`, and all else none."""

    def __init__(self, memory_bytes, start_seconds):
        self.now = 0
        self.started = []
        self._start_seconds = start_seconds
        versions = dict.fromkeys(run.ENGINES, "1")
        self._answers = {
            "describe": {"device": "card", "exclusive": False, "memory_bytes": memory_bytes, "versions": versions},
            "list_checks": ["ops/add"],
            "run_check": CheckResult(name="ops/add", status="passed"),
            "measure_limits": {"bytes_per_second": 1e12, "flops_per_second": 1e14},
            "time_workload": 0.01,
        }

    def call(self, function, *arguments, seconds):
        if not function.endswith(":load"):
            return self._answers.get(function.partition(":")[2])
        self.now += min(seconds, self._start_seconds)
        if seconds < self._start_seconds:
            raise CallError("timed out", "no result")
        self.started.append((arguments[1].name, "kv_cache_memory_bytes" in arguments[-1]))
        return []

    def close(self):
        pass

    def report(self, monkeypatch, folder):
        monkeypatch.setattr(run, "Child", lambda **environment: self)
        monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: self.now))
        names = models.models(small=False)
        reporter = run.Reporter({}, names, folder, small=False, seconds=480, check_seconds=90, say=print)
        reporter.open(None)
        reporter.check("*")
        reporter.time()
        return [row["status"] for row in reporter.findings["timings"]]


@pytest.mark.parametrize(("gib", "rehearsed"), [(80, ["dense", "fp8", "int4", "mixture"]), (16, [])])
def test_a_large_card_compiles_the_timed_models_during_the_checks(monkeypatch, tmp_path, gib, rehearsed):
    card = Card(gib << 30, start_seconds=1)
    assert card.report(monkeypatch, tmp_path).count("measured") == 3 * (4 + 2 + 4)
    assert [name for name, small_cache in card.started if small_cache] == rehearsed


@pytest.mark.parametrize(("start_seconds", "statuses"), [(80, {"measured"}), (10_000, {"timed out"})])
def test_a_slow_card_runs_out_of_time_and_only_a_hang_is_a_fault(monkeypatch, tmp_path, start_seconds, statuses):
    card = Card(16 << 30, start_seconds)
    assert set(card.report(monkeypatch, tmp_path)) == {*statuses, "not run"}
    assert card.now <= 480


def test_no_timed_prompt_is_in_a_prefix_cache(monkeypatch):
    seen = []
    monkeypatch.setattr(on_device, "_generate", lambda prompts, tokens: seen.append(tuple(prompts[0][:4])))
    on_device.time_workload(1, 8, 2, 1000)
    on_device.time_workload(1, 64, 0, 1000)
    assert len(set(seen[:5])) == 1
    assert len(set(seen)) == 1 + len(seen[5:]) == 5


@pytest.mark.parametrize("name", ["dense", "int4"])
def test_a_decode_reads_the_checkpoints_matrices(name, tmp_path):
    model = models.models(small=True)[name]
    with torch.random.fork_rng(devices=[]):
        models.save(model, tmp_path / name)
    tensors = [each for file in (tmp_path / name).glob("*.safetensors") for each in load_file(file).values()]
    assert model.decode_bytes(1, 0) == sum(each.nbytes for each in tensors if each.ndim == 2)
