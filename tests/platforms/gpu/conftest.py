from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch

from tests.platforms.gpu.chips import properties
from tests.support import checkpoints

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def interpreted(monkeypatch):
    from tests.platforms.gpu import interpreter

    interpreter.install(monkeypatch)
    torch.manual_seed(0)


@pytest.fixture
def vendor_plugins(install_plugin, monkeypatch):
    for name in ("cuda", "rocm"):
        install_plugin(f"hotshoe-{name}", f"from hotshoe_{name} import hotshoe_platforms", name)
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name in ("GPU_PINNED_MIN_XFER_SIZE", "NCCL_RAS_ENABLE"):  # the probe sets them, and this undoes that
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    for name in ("cuda", "hip"):
        monkeypatch.setattr(torch.version, name, None)


@pytest.fixture
def simulate(interpreted, vendor_plugins, monkeypatch):
    """Gives the machine simulated cards, for the real plugins to find."""
    from tests.platforms.gpu.simulated_cuda import SimulatedCuda

    with ExitStack() as stack:
        yield lambda name, count=1: stack.enter_context(SimulatedCuda(monkeypatch, properties(name), count))


@pytest.fixture(scope="session")
def shallow_llama(tmp_path_factory):
    """For what does not depend on depth, since the interpreter is slow."""
    return checkpoints.save_llama(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)
