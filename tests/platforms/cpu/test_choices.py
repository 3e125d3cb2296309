"""What the platform chooses at start-up: kernels, arithmetic, and NUMA nodes (on a simulated topology)."""

import os
import sys
from pathlib import Path

import pytest
import torch

from hotshoe.plugin import ConfigurationError, ModelTraits, PlatformConfig
from hotshoe_cpu import _host, _numa, _platform, _trials
from hotshoe_cpu._pages import WeightArena
from hotshoe_cpu._platform import CpuPlatform

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize(
    ("newest", "newer", "margin", "expected"),
    [
        ((1.0, 1), (1.0, 2), 1, "newest"),
        ((1.0, 3), (1.0, 2), 1, "newer"),
        ((1.2, 1), (1.0, 2), 1, "newer"),
        ((torch.nan, 1), (1.0, 5), 1, "trusted"),
        ((1.0, 3), (2.0, 1), 1, "newest"),
        ((1.0, 3.7), (1.0, 3.8), 1.15, "trusted"),
    ],
)
def test_untried_kernels_must_agree_and_win(monkeypatch, newest, newer, margin, expected):
    clock = [0.0]
    monkeypatch.setattr(_trials, "perf_counter", lambda: clock[0])

    def trial(result, seconds):
        def run():
            clock[0] += seconds
            return torch.tensor([result])

        return [run]

    trials = {"newest": trial(*newest), "newer": trial(*newer), "trusted": trial(1.0, 4)}
    assert _trials.winner(trials, margin) == expected


@pytest.mark.parametrize(
    ("dtype", "arithmetic", "task", "stored", "integers", "products"),
    [
        ("auto", "auto", "generate", "bfloat16", False, torch.bfloat16),
        ("auto", "auto", "generate", "float16", False, None),
        ("auto", "auto", "embed", "bfloat16", False, None),
        ("auto", "float32", "generate", "bfloat16", False, None),
        ("float32", "auto", "generate", "bfloat16", False, None),
        ("bfloat16", "auto", "generate", "bfloat16", False, None),
        ("auto", "auto", "embed", None, True, torch.float16),
        ("auto", "float32", "generate", None, True, None),
    ],
)
def test_which_models_get_16_bit_arithmetic(monkeypatch, dtype, arithmetic, task, stored, integers, products):
    monkeypatch.setattr(_platform, "best_arithmetic", lambda _: "amx")
    platform = CpuPlatform(PlatformConfig(options={"arithmetic": arithmetic}))
    model = ModelTraits(task=task, stored_dtype=stored, integer_products=integers)
    assert platform.precision_for(dtype, model).products == products


def test_an_unknown_arithmetic_is_refused():
    with pytest.raises(ConfigurationError, match="arithmetic='fp4' cannot run here; choose from: auto, float32"):
        CpuPlatform(PlatformConfig(options={"arithmetic": "fp4"}))


@pytest.fixture
def two_nodes(monkeypatch):
    """Six cores on node 0, and two on node 2."""
    monkeypatch.setattr(_host, "cores_and_nodes", lambda: [([cpu], 2 * (cpu >= 6)) for cpu in range(8)])


@linux_only
@pytest.mark.parametrize("threads", [4, 8])
def test_a_matrix_is_divided_as_its_threads_are(two_nodes, monkeypatch, threads):
    bound = []
    monkeypatch.setattr(_numa, "bind_memory", lambda *arguments: bound.append(arguments))
    arena = WeightArena(_numa.Nodes(threads))
    start, mebibyte = arena.take(16 << 20).data_ptr(), 1 << 20
    arena.take(mebibyte)
    found = [((address - start) // mebibyte, size // mebibyte, nodes) for address, size, _, nodes in bound]
    assert found == ([(0, 64, {0, 2}), (0, 12, {0}), (12, 4, {2})] if threads == 8 else [])


@linux_only
def test_workers_are_bound_to_their_nodes(two_nodes, monkeypatch, make_kernels, make_ops):
    make_ops(make_kernels(8)).dense(torch.ones(512, 512))
    names = {int(task.name): (task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()}
    bound = {}
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, cpus: bound.update({names.get(thread): cpus}))
    _numa.Nodes(8).bind_threads()
    assert (bound["hotshoe-5"], bound["hotshoe-6"]) == (set(range(6)), {6, 7})
    assert names[os.getpid()] not in bound
