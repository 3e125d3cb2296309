import pytest
import torch

from hotshoe.plugin import Precision
from hotshoe.portable import PortableOps
from hotshoe_cpu._kernels import Kernels
from hotshoe_cpu._library import instruction_sets, library_path, open_library
from hotshoe_cpu._ops import CpuOps

FLOAT32 = Precision(weights=None, activations=torch.float32, cache=torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=instruction_sets() or ["baseline"])
def library(request):
    folder, path = request.config.getoption("--kernels-folder"), library_path(request.param)
    return open_library(folder / path.name if folder else path)


@pytest.fixture
def kernels(library):
    return Kernels(library, threads=3)


@pytest.fixture
def make_ops():
    # Weights get allocations of their own exact size, which the address sanitizer can fence.
    return lambda kernels: CpuOps(kernels, FLOAT32, lambda size: torch.empty(size, dtype=torch.uint8))


@pytest.fixture
def ops(kernels, make_ops):
    return make_ops(kernels)


@pytest.fixture
def portable():
    return PortableOps(torch.device("cpu"), FLOAT32)
