"""The process that is Ray's driver, and the actor that it places. Only this file imports Ray."""

import contextlib
import inspect
import logging
import os
import shutil
import signal
import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from typing import Any, NamedTuple

from hotshoe._types.errors import DeviceError, one_line
from hotshoe.engine.parallel.child import end_with_parent
from hotshoe.engine.parallel.messages import LOOPBACK
from hotshoe.engine.parallel.worker_main import keep_alive, serve

_PLACEMENT_SECONDS = 300  # long enough for an autoscaler to bring up a node
_OBJECT_STORE_BYTES = 80 << 20  # nothing goes through it, and the default is 30% of the host's memory


@dataclass(frozen=True)
class Order:
    """What the engine asks of the driver: how many actors, and on which cluster."""

    address: str | None
    """None to start a cluster in `folder`."""
    folder: str
    resource: str
    count: int
    key: bytes
    """What the engine proves itself with, before an actor unpickles anything."""
    environment: Mapping[str, str]
    all_ranks: int
    """Of every replica. They divide the cluster's cores."""
    amount: int | None = None
    """Of the resource for each actor, if an earlier driver has decided that."""


class ClusterStartError(DeviceError):
    """A cluster of our own did not come up. Ray gives a node a fixed 30 s, which a busy host can miss."""


class Placed(NamedTuple):
    """Where an actor runs, and where it listens for the engine."""

    host: str
    pid: int
    listening_at: tuple[str, int]


class Filled(NamedTuple):
    """The driver's answer to an order."""

    address: str
    amount: int
    actors: list[Placed]


class RankActor:
    """The Ray actor that hosts one rank."""

    def listen(self, driver_host: str, order: Order) -> Placed:
        import ray

        os.environ.update(order.environment)
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        own = LOOPBACK if host == driver_host else host
        self._listener = Listener((own, 0), "AF_INET6" if ":" in own else "AF_INET", authkey=order.key)
        return Placed(host, os.getpid(), (own, int(self._listener.address[1])))

    def serve(self, index: int) -> None:
        while True:
            try:
                connection: Any = self._listener.accept()
            except (AuthenticationError, EOFError, ConnectionError):
                continue
            self._listener.close()
            serve(keep_alive(connection), index)


def drive(descriptor: int) -> None:
    """Hold the actors until the engine hangs up or dies. Ray ends whatever belongs to a driver that has left."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    order: Order = connection.recv()

    def leave(*_: object) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise SystemExit

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, leave)
    end_with_parent(signal.SIGUSR1)
    import ray

    try:
        threading.Thread(target=watch, daemon=True).start()
        try:
            _connect(ray, order)
            # A service manager may signal every process at once, and the engine needs its workers while it drains.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            amount = order.amount or _amount_per_rank(ray, order)
            actors, placed = _place(ray, order, amount) if order.count else ([], [])
            _serving = [actor.serve.remote(index) for index, actor in enumerate(actors)]
            connection.send(Filled(ray.get_runtime_context().gcs_address, amount, placed))
        except DeviceError as error:
            connection.send(error)
        except Exception as error:
            where = f"the Ray cluster at {order.address}" if order.address else "a local Ray cluster"
            connection.send(DeviceError(f"workers could not be started on {where}: {one_line(error)}"))
        while True:
            signal.pause()
    finally:
        ray.shutdown()
        shutil.rmtree(order.folder, ignore_errors=True)


def _connect(ray: Any, order: Order) -> None:
    if order.address:
        _require_listener(order.address)
        ray.init(order.address, logging_level=logging.WARNING)
        return
    try:
        ray.init(
            "local",
            logging_level=logging.WARNING,
            include_dashboard=False,
            num_cpus=max(order.all_ranks, os.cpu_count() or 1),
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address=LOOPBACK,
            _temp_dir=order.folder,
        )
    except Exception as error:
        raise ClusterStartError(f"a local Ray cluster could not be started: {one_line(error)}") from error


def _require_listener(address: str) -> None:
    """Refuse an address at which nothing answers, since Ray would keep trying it for many minutes."""
    if "://" in address:
        raise DeviceError(f"the engine must run on a node of the cluster, so RAY_ADDRESS cannot be {address}")
    host, _, port = address.rpartition(":")
    if port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            advice = "set RAY_ADDRESS to a running one, or to 'local' to start one"
            raise DeviceError(f"no Ray cluster answers at {address} ({one_line(error)}); {advice}") from error


def _amount_per_rank(ray: Any, order: Order) -> int:
    total = int(ray.cluster_resources().get(order.resource, 0))
    if order.address is None and total < order.all_ranks:  # no more will come to a cluster of our own
        raise DeviceError(f"{order.all_ranks} ranks need one {order.resource} each, and Ray finds {total} on this host")
    return _cores_per_rank(ray, order.all_ranks) if order.resource == "CPU" else 1


def _place(ray: Any, order: Order, amount: int) -> tuple[list[Any], list[Placed]]:
    """Return the actors in the order of their ranks: the driver's host first, and each host's together."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    resource = order.resource
    count = order.count
    group = ray.util.placement_group([{resource: amount}] * count, strategy="PACK")
    if not group.wait(1):
        free = int(ray.available_resources().get(resource, 0))
        total = int(ray.cluster_resources().get(resource, 0))
        lack = f"{count} ranks need {count * amount} {resource}, and the Ray cluster has {free} free of {total}"
        if free < count * amount:
            logging.getLogger("hotshoe").warning("%s; waiting up to %d s for more", lack, _PLACEMENT_SECONDS)
        if not group.wait(_PLACEMENT_SECONDS):
            raise DeviceError(lack)

    # Ray takes its two built-in resources only by keywords of their own.
    keyword = f"num_{resource.lower()}s"
    claim: dict[str, Any] = {"resources": {resource: amount}}
    if keyword in inspect.signature(ray.init).parameters:
        claim = {keyword: amount}
    actor_class = ray.remote(**{"num_cpus": 0, **claim})(RankActor)
    actors = [
        actor_class.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        for bundle in range(count)
    ]
    here = ray.util.get_node_ip_address()
    placed: list[Placed] = ray.get([actor.listen.remote(here, order) for actor in actors])
    ranking = sorted(range(count), key=lambda each: (placed[each].host != here, placed[each].host))
    return [actors[each] for each in ranking], [placed[each] for each in ranking]


def _cores_per_rank(ray: Any, count: int) -> int:
    """Return the most CPU cores that every rank can have.

    A host is the device, so each rank takes as many as it can. That also spreads them over hosts.
    """
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    most = int(ray.available_resources().get("CPU", 0)) // count
    for cores in range(most, 1, -1):
        if sum(node // cores for node in nodes) >= count:
            return cores
    return 1
