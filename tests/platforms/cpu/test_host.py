"""Threads and memory follow what the process may use, not what the machine has."""

import logging
import os

import psutil
import pytest
import torch

from hotshoe import LLM, InsufficientMemoryError
from hotshoe.plugin import PlatformConfig
from hotshoe_cpu import _host
from hotshoe_cpu._platform import CpuPlatform

GIB = 1 << 30


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A machine of 64 cores with no NUMA or topology files, plus whatever files the test writes."""
    monkeypatch.setattr(_host, "ROOT", tmp_path / "root")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(files):
        for name, content in files.items():
            path = tmp_path / "root" / (name[1:] if name.startswith("/") else f"sys/fs/cgroup/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"/proc/self/cgroup": "0::/pod/app", "pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ({f"/sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 32}" for i in range(64)}, 32),
    ],
)
def test_cores(system, files, cores):
    system(files)
    assert _host.usable_cores() == cores


def test_cores_stay_within_the_affinity_mask_and_omp_num_threads(system, monkeypatch):
    system({"cpu.max": "800000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert _host.usable_cores() == 5
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {7})
    assert _host.usable_cores() == 1


def test_replicas_get_whole_cores_of_one_numa_node(system):
    # Two sockets whose CPUs are numbered in turns, and CPUs i and i + 32 on one core.
    for cpu in range(64):
        folder = f"/sys/devices/system/cpu/cpu{cpu}"
        system({f"{folder}/topology/thread_siblings_list": cpu % 32, f"{folder}/node{cpu % 2}/cpulist": ""})
    assert [_host.share_of_cpus(index, 2) for index in range(2)] == [set(range(0, 64, 2)), set(range(1, 64, 2))]
    assert _host.share_of_cpus(3, 4) == {*range(17, 32, 2), *range(49, 64, 2)}
    assert [_host.share_of_cpus(index, 64) for index in range(3)] == [{0}, {32}, {2}]
    assert _host.share_of_cpus(99, 100) == {63}


def test_a_replica_is_bound_to_its_share_with_no_more_torch_threads_than_that_has_cores(system, monkeypatch):
    bound = []
    torch_threads = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, cpus: bound.append(cpus), raising=False)
    monkeypatch.setattr(torch, "set_num_threads", torch_threads.append)
    CpuPlatform(PlatformConfig(index=1, host_ranks=4, host_share=1))
    assert (bound[0], torch_threads) == (set(range(16, 32)), [16])


ONE_GIB_HALF_USED = [
    {"memory.max": GIB, "memory.current": 3 * GIB // 4, "memory.stat": f"anon 1\ninactive_file {GIB // 4}"},
    {"memory/memory.limit_in_bytes": GIB, "memory/memory.usage_in_bytes": GIB // 2},
    {"/proc/self/cgroup": "0::/a/b", "a/memory.max": GIB, "a/memory.current": GIB // 2, "a/b/memory.max": "max"},
    {
        "/proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/other",
        "memory/job/memory.limit_in_bytes": GIB,
        "memory/job/memory.usage_in_bytes": GIB,
        "memory/job/memory.stat": f"active_file 0\ntotal_active_file {GIB // 2}",
    },
]


@pytest.mark.parametrize("files", ONE_GIB_HALF_USED)
def test_the_budget_stays_under_a_cgroup_limit_and_is_logged(system, files, tiny_llama, caplog):
    system(files)
    memory = _host.usable_memory()
    assert (memory.total, memory.available) == (GIB, GIB // 2)
    with caplog.at_level(logging.INFO, "hotshoe"):
        llm = LLM(tiny_llama, additional_config={"threads": 2})
    assert "512.00 MiB free of 1.00 GiB cgroup limit" in caplog.text
    cache = llm._factory.runtime.engine._executor._cache
    assert GIB // 4 < sum(layer.nbytes for layer in cache.layers) < GIB // 2
    with pytest.raises(InsufficientMemoryError, match="cgroup limit"):
        LLM(tiny_llama, kv_cache_memory_bytes=GIB)


@pytest.mark.parametrize("files", [{}, {"memory.max": "max"}, {"memory/memory.limit_in_bytes": 2**63 - 4096}])
def test_no_limit_means_the_hosts_memory(system, files):
    system(files)
    assert _host.usable_memory().total == psutil.virtual_memory().total


@pytest.mark.parametrize("kernels", [{}, {"kernels": "portable"}])
def test_cache_memory_is_touched_only_as_it_is_used(tiny_llama, llm, kernels):
    before = psutil.Process().memory_info().rss
    large = LLM(tiny_llama, kv_cache_memory_bytes=GIB, additional_config=kernels)
    large.generate("the cat")
    assert psutil.Process().memory_info().rss - before < GIB // 10
