"""How many cores and how much memory this process may really use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from hotshoe.plugin import DeviceMemory

ROOT = Path("/")

# The cache fills as prefixes are kept, and the machine's other programs need room too.
_DEFAULT_CACHE_LIMIT = 4 << 30


def usable_cores(sharers: int = 1) -> int:
    """Count one sharer's physical cores within the affinity mask and the cgroup quota, up to OMP_NUM_THREADS."""
    limits = [_physical_cores()]
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            # Rounded down: spinning threads would use up a fraction at once, and then all be throttled.
            limits.append(int(quota[0]) // int(quota[1]))
    limits = [limit // sharers for limit in limits]
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit():
        limits.append(int(requested))
    return max(1, min(limits))


def share_of_cpus(index: int, sharers: int) -> set[int]:
    """Return one of `sharers` even shares of the allowed CPUs. A share keeps to whole cores and few NUMA nodes."""
    cores = _cores()
    if len(cores) < sharers:
        cores = [[cpu] for core in cores for cpu in core]
    first = index * len(cores) // sharers
    end = max(first + 1, (index + 1) * len(cores) // sharers)
    return {cpu for core in cores[first:end] for cpu in core}


def bind_to_share(index: int, sharers: int, threads: int) -> None:
    """Keep this process to its share of the CPUs. Linux then takes the memory that it touches from their node."""
    if not hasattr(os, "sched_setaffinity"):
        return
    cpus = share_of_cpus(index, sharers)
    if threads > len(cpus):  # the user asked for more, and they would spin against each other
        return
    for thread in psutil.Process().threads():
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            os.sched_setaffinity(thread.id, cpus)


def usable_memory(sharers: int = 1) -> DeviceMemory:
    host = psutil.virtual_memory()
    total = host.total
    available = host.available
    source = "host memory"
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = _number(group / name)
            if limit is not None:
                available = min(available, max(0, limit - _unreclaimable(group)))
                if limit < total:
                    total = limit
                    source = "cgroup limit"
    return DeviceMemory(
        total=total // sharers,
        available=available // sharers,
        source=source if sharers == 1 else f"{source} (1/{sharers} of it)",
        default_cache_limit=_DEFAULT_CACHE_LIMIT // sharers,
    )


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    return len(_cores())


def _cores() -> list[list[int]]:
    return [cpus for cpus, _ in cores_and_nodes()]


def cores_and_nodes() -> list[tuple[list[int], int]]:
    """Return the allowed CPUs and the node of each physical core, with the cores of a NUMA node together."""
    cores: dict[tuple[str, ...], list[int]] = {}
    nodes = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = ROOT / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = tuple(_words(folder / "topology/thread_siblings_list")) or (str(cpu),)
        cores.setdefault(siblings, []).append(cpu)
        nodes[cpu] = min((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), default=0)
    return sorted(((core, nodes[core[0]]) for core in cores.values()), key=lambda each: each[1])


def _unreclaimable(group: Path) -> int:
    """Return the bytes that a cgroup uses and the kernel cannot take back.

    A group's usage counts cached files, the checkpoint among them, which the kernel drops when it must.
    """
    used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
    words = _words(group / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=False))
    files = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))
    return max(0, used - files)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's group and its ancestors, in versions 1 and 2. A container may see only the root."""
    mount = ROOT / "sys/fs/cgroup"
    paths = {mount: Path(), mount / controller: Path()}
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            base = mount / controller if controllers else mount
            paths[base] = Path(path.lstrip("/"))
    for base, own in paths.items():
        yield from (base / group for group in (own, *own.parents))


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
