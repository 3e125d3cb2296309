"""What a worker process does for the engine. It imports torch only once its platform has been probed."""

from __future__ import annotations

import gc
import ipaddress
import logging
import os
import socket
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import psutil

from hotshoe._discovery import Plugins
from hotshoe._types.errors import DeviceError
from hotshoe.engine.parallel.messages import LOOPBACK, Rendezvous
from hotshoe.plugin import GenerationResult

if TYPE_CHECKING:
    from collections.abc import Sequence

    from hotshoe._types.engine_args import EngineArgs
    from hotshoe.checkpoint.lora import LoraTargets
    from hotshoe.engine.executor import WorkerReport
    from hotshoe.engine.memory.plan import MemoryPlan
    from hotshoe.engine.scheduling.sequence import Swap
    from hotshoe.plugin import Step, StepHandle


class Rank:
    """One tensor-parallel rank, in a worker process.

    Its methods are the commands, in the order in which they come.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._listener: socket.socket | None = None
        self._handles: dict[int, StepHandle[Any]] = {}
        self._fault: Exception | None = None
        gc.disable()  # until `build` has imported everything

    def reserve_port(self, rank_hosts: Sequence[str]) -> int | None:
        """On the first rank, open the port of the process group's store and return it.

        The store would listen on every interface, unless it is handed a socket.
        """
        if self.index != 0:
            return None
        family = socket.AF_INET6 if ":" in rank_hosts[0] else socket.AF_INET
        self._listener = socket.create_server((rank_hosts[0], 0), family=family, backlog=len(rank_hosts))
        port: int = self._listener.getsockname()[1]
        return port

    def open(self, rendezvous: Rendezvous) -> None:
        logging.getLogger("hotshoe").setLevel(rendezvous.log_level)
        placements = rendezvous.placements
        self._plugins = Plugins()
        own = placements[self.index]
        self._device = own.device
        nodes = [*(placement.node for placement in placements), *rendezvous.other_replicas]
        _, self._platform = self._plugins.open(
            own.device,
            rendezvous.options,
            ranks=len(placements),
            host_ranks=nodes.count(own.node),
            host_share=own.host_share,
        )
        self._rendezvous = rendezvous

    def join(self) -> None:
        from torch import distributed
        from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

        placements = self._rendezvous.placements
        address = self._rendezvous.store
        if len(placements) == 1:
            return
        one_host = all(placement.host == LOOPBACK for placement in placements)
        interface = _interface_with(placements[self.index].host)
        # Left to itself, gloo takes whatever address the host's name resolves to.
        if one_host or "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        self._platform.join_ranks(interface if one_host else None)
        store: Store
        if isinstance(address, str):
            store = FileStore(address, len(placements))
        else:
            descriptor = self._listener.detach() if self._listener else None
            store = TCPStore(
                placements[0].host, address, len(placements), is_master=self.index == 0, master_listen_fd=descriptor
            )
        backend = self._platform.capabilities().collectives
        distributed.init_process_group(backend, store=store, rank=self.index, world_size=len(placements))

    def build(self, args: EngineArgs) -> WorkerReport:
        from hotshoe.engine.startup.model_files import ModelFiles
        from hotshoe.layers import Ranks

        args = replace(args, use_tqdm_on_load=args.use_tqdm_on_load and self.index == 0)
        count = len(self._rendezvous.placements)
        ranks = Ranks(index=self.index, count=count, before_collective=self._platform.before_collective)
        checkpoint = ModelFiles(args, self._plugins)
        # A round of the collector over torch's and transformers' own objects would keep every rank waiting.
        gc.freeze()
        gc.enable()
        self._worker = checkpoint.worker(self._device, self._platform, ranks)
        # A backend may take its buffers at the first collective, and the plan must see them gone.
        self.recover()
        return self._worker.report()

    def plan(self, requested_max_model_len: int) -> MemoryPlan:
        return self._worker.plan(requested_max_model_len)

    def load(self, plan: MemoryPlan) -> MemoryPlan:
        return self._worker.load(plan)

    def start(self, plan: MemoryPlan) -> None:
        self._worker.start(plan)

    def lora_targets(self) -> LoraTargets:
        return self._worker.lora_targets()

    def submit(self, number: int, step: Step, swaps: Sequence[Swap]) -> None:
        # After a fault, a later step's collectives would pair with those that the others are still waiting in.
        if self._fault is None:
            try:
                self._handles[number] = self._worker.submit(step, swaps)
            except Exception as error:
                self._fault = error

    def result(self, number: int) -> Any:
        """Return a step's result from the first rank, and from the others only which logits they found finite."""
        handle = self._handles.get(number)
        self._handles = {later: each for later, each in self._handles.items() if later > number}
        if handle is None:
            raise self._fault or DeviceError(f"step {number} was abandoned")
        try:
            result = handle.result()
        except Exception as error:
            self._fault = error
            raise
        if self.index == 0:
            return result
        return result.finite if isinstance(result, GenerationResult) else None

    def settle(self) -> None:
        """Do nothing: a reply shows that this rank is not waiting in a collective."""

    def recover(self) -> None:
        self._handles = {}
        self._fault = None
        self._worker.recover()


def _interface_with(host: str) -> str:
    host_address = ipaddress.ip_address(host)
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(each.address.partition("%")[0])
                if address == host_address or (address.is_loopback and host_address.is_loopback):
                    return name
    raise DeviceError(f"no network interface of this host has the address {host}")
