"""Ranks as Ray actors. Ray places and ends them; steps go to them directly, as they do to local ones.

Ray's driver is a child process. In this one it would take over SIGTERM, and allow one cluster for all engines.
"""

import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Client, Connection
from pathlib import Path

from hotshoe._types.errors import ConfigurationError, DeviceError, HotshoeError, one_line
from hotshoe.engine.parallel.child import Child, hang_up
from hotshoe.engine.parallel.messages import LOOPBACK, Placement
from hotshoe.engine.parallel.ray_driver import ClusterStartError, Filled, Order, Placed, drive
from hotshoe.engine.parallel.worker_main import keep_alive

_PATIENCE = 30
_RETRIES = 2
_FOR_THE_HUB = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


def require_ray() -> None:
    if find_spec("ray") is None:
        raise ConfigurationError("distributed_executor_backend='ray' needs Ray: pip install 'hotshoe[ray]'")


def start_on_ray(device: str, resource: str, count: int, all_ranks: int | None = None) -> "RayProcesses":
    """Start the ranks on Ray, trying again if a cluster of our own does not come up.

    Each try has a driver of its own, since only a driver's end clears away a cluster that half started.
    """
    for _ in range(_RETRIES):
        try:
            return RayProcesses(device, resource, count, all_ranks or count)
        except ClusterStartError as error:
            logging.getLogger("hotshoe").warning("trying again, after %s", error)
    return RayProcesses(device, resource, count, all_ranks or count)


class RayReplicas:
    """Replicas on one Ray cluster, each a job of its own. A driver with no actors holds the cluster for them."""

    def __init__(self, device: str, resource: str, ranks: int, replicas: int) -> None:
        self._holder = start_on_ray(device, resource, 0, ranks * replicas)
        self._start = partial(RayProcesses, device, resource, ranks, ranks * replicas, self._holder)

    def start(self, replica: int) -> "RayProcesses":
        return self._start()

    def end(self) -> None:
        self._holder.end()


class RayProcesses:
    """The ranks of one engine, as actors on a Ray cluster: on that of `beside`, if it is given."""

    def __init__(
        self, device: str, resource: str, count: int, all_ranks: int, beside: "RayProcesses | None" = None
    ) -> None:
        key = secrets.token_bytes(32)
        self._folder = tempfile.mkdtemp(prefix="hs", dir="/tmp")  # short, for it may hold Unix sockets
        self._environment: dict[str, str] = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
        self._for_actors: dict[str, str] = {name: os.environ[name] for name in _FOR_THE_HUB if name in os.environ}
        address = beside._filled.address if beside else _running_cluster()
        amount = beside._filled.amount if beside else None
        if beside:
            self._environment = beside._environment
            self._for_actors = beside._for_actors
        elif address is None:
            self._environment |= _private_cluster_environment(Path(self._folder))
            self._for_actors["HOME"] = str(Path.home())
        self._driver = Child(drive, self._environment)
        self.connections: Sequence[Connection] = []
        try:
            order = Order(address, self._folder, resource, count, key, self._for_actors, all_ranks, amount)
            self._driver.connection.send(order)
            self._filled: Filled = self._wait_for_actors(address)
            self._placed = self._filled.actors
            for actor in self._placed:
                self.connections = [*self.connections, _connect(actor, key)]
        except BaseException:
            self.end()
            raise
        one_host = len({actor.host for actor in self._placed}) == 1
        self.placements = tuple(
            Placement(f"{device}:0", LOOPBACK if one_host else actor.host, node=actor.host) for actor in self._placed
        )
        all_here = all(actor.listening_at[0] == LOOPBACK for actor in self._placed)
        self.store_file = str(Path(self._folder, "store")) if all_here else None

    def fate(self, rank: int) -> str:
        actor = self._placed[rank]
        return f"its Ray actor, process {actor.pid} on {actor.host}, has ended or cannot be reached"

    def end(self) -> None:
        hang_up(self._driver.connection)
        if not self._driver.wait(_PATIENCE):
            self._driver.process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _wait_for_actors(self, address: str | None) -> Filled:
        try:
            placed: Filled | HotshoeError = self._driver.connection.recv()
        except (EOFError, OSError):
            raise DeviceError(f"the driver for {address or 'a local Ray cluster'} {self._driver.fate()}") from None
        if isinstance(placed, HotshoeError):
            raise placed
        return placed


def _connect(actor: Placed, key: bytes) -> Connection:
    try:
        return keep_alive(Client(actor.listening_at, authkey=key))
    except (EOFError, OSError) as error:
        host, port = actor.listening_at
        raise DeviceError(f"the Ray actor at {host}, port {port}, cannot be reached: {one_line(error)}") from error


def _running_cluster() -> str | None:
    """Return the address of a running Ray cluster, if there is one.

    It looks where Ray does, because this has to be known before Ray is imported.
    """
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    base = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    left_by_ray_start = Path(base, "ray", "ray_current_cluster")
    return left_by_ray_start.read_text().strip() if left_by_ray_start.is_file() else None


def _private_cluster_environment(folder: Path) -> dict[str, str]:
    # Even with usage reports and the dashboard off, a head node asks three clouds' metadata services where it is,
    # unless it finds this file in its home.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        # Despite its name this works on Linux, where Ray otherwise swaps 127.0.0.1 for the host's own address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_enable_worker_prestart": "0",  # one for every core, where only the ranks are needed
        "RAY_gcs_server_port_wait_time_s": "120",
    }
