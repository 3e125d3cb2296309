"""`hotshoe report`, on a device that computes on the host and has a fault of each kind."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from hotshoe.conformance._report import models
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
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")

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


@pytest.mark.parametrize("name", ["dense", "int4"])
def test_a_decode_reads_the_checkpoints_matrices(name, tmp_path):
    model = models.models(small=True)[name]
    with torch.random.fork_rng(devices=[]):
        models.save(model, tmp_path / name)
    tensors = [each for file in (tmp_path / name).glob("*.safetensors") for each in load_file(file).values()]
    assert model.decode_bytes(1, 0) == sum(each.nbytes for each in tensors if each.ndim == 2)
