from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from hotshoe.plugin import Precision
from hotshoe.portable import PortableOps
from hotshoe_cpu._kernels import Kernels
from hotshoe_cpu._library import BFLOAT16_STORAGES, bfloat16_arithmetics, instruction_sets, library_path, open_library
from hotshoe_cpu._ops import CpuOps
from tests.platforms.cpu.emulated import EmulatedKernels, EmulatedLibrary

ARM_PROCESSORS = {"neon": "cortex-a72", "neon-dot": "neoverse-n1", "neon-i8mm": "max"}
FLOAT32 = Precision(weights=None, activations=torch.float32, cache=torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        names = list(ARM_PROCESSORS) if metafunc.config.getoption("--emulate-arm") else instruction_sets()
        if metafunc.config.getoption("--modelled"):
            names = ["avx512-vnni", "avx512", "avx2-vnni"]
        if folder := metafunc.config.getoption("--kernels-folder"):
            names = [name for name in names if (folder / f"kernels_{name}.so").exists()]
        metafunc.parametrize("isa", names or ["baseline"], scope="session")


@pytest.fixture(scope="session")
def make_kernels(request, isa):
    """Takes a number of threads."""
    folder = request.config.getoption("--kernels-folder")
    if request.config.getoption("--emulate-arm"):
        with closing(EmulatedLibrary(folder, isa, ARM_PROCESSORS[isa], folder / f"shared-{isa}")) as library:
            yield partial(EmulatedKernels, library)
    else:
        yield partial(Kernels, open_library(folder / library_path(isa).name if folder else library_path(isa)))


@pytest.fixture
def kernels(make_kernels):
    return make_kernels(3)


@pytest.fixture(params=BFLOAT16_STORAGES)
def bfloat16_kernels(request, isa, kernels):
    if request.config.getoption("--kernels-folder") and not kernels.has_arithmetic(BFLOAT16_STORAGES[request.param]):
        usable = []
    elif request.config.getoption("--emulate-arm"):
        usable = ["neon-bf16"]
    else:
        usable = ["amx", "avx512-bf16"] if request.config.getoption("--modelled") else bfloat16_arithmetics(isa)
    if request.param not in usable:
        pytest.skip("this build or this processor lacks the instructions")
    kernels.arithmetic = request.param
    return kernels


@pytest.fixture
def make_ops():
    def allocate(kernels, size):
        # Weights get allocations of their own exact size, which the address sanitizer can fence.
        memory = torch.empty(size, dtype=torch.uint8)
        if isinstance(kernels, EmulatedKernels):
            kernels.weights.append(memory)
        return memory

    return lambda kernels, products=None: CpuOps(
        kernels, replace(FLOAT32, products=products), partial(allocate, kernels)
    )


@pytest.fixture
def ops(kernels, make_ops):
    return make_ops(kernels)


@pytest.fixture
def portable():
    return PortableOps(torch.device("cpu"), FLOAT32)
