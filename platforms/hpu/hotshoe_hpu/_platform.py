import importlib
import os

import torch

from hotshoe.plugin import (
    CacheSpec,
    Capabilities,
    ConfigurationError,
    DeviceError,
    DeviceMemory,
    GenerationSetup,
    PlatformConfig,
    PoolingSetup,
    Precision,
)
from hotshoe.portable import BucketedCache, PortablePlatform
from hotshoe_hpu._attention import HpuAttention
from hotshoe_hpu._bridge import hpu, is_lazy, mark_step
from hotshoe_hpu._ops import HpuOps
from hotshoe_hpu._runners import BUCKETS, HpuGenerationRunner, HpuPoolingRunner
from hotshoe_hpu._transfer import HpuTransfer

_CARD_VARIABLE = "HLS_MODULE_ID"
_CARDS_IN_A_SERVER = 8


class HpuPlatform(PortablePlatform):
    option_names = ("graph_memory",)
    needs_own_process = True
    ray_resource = "HPU"

    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        share = config.options.get("graph_memory", 0.1)
        if type(share) not in (int, float) or not 0 <= share < 1:
            raise ConfigurationError(
                f"graph_memory must be a share of the free memory, from 0 to under 1, not {share!r}"
            )
        _bind_card(config.index, config.host_ranks)
        self._is_lazy = is_lazy()
        self._graph_bytes = int(share * self.memory().available)

    @property
    def device(self) -> torch.device:
        return torch.device("hpu")

    def memory(self) -> DeviceMemory:
        free, total = hpu.mem_get_info()
        return DeviceMemory(total=total, available=free, source=f"{hpu.get_device_name()} memory")

    def join_ranks(self, interface: str | None) -> None:
        if interface is not None:
            os.environ["HCCL_SOCKET_IFNAME"] = interface
        importlib.import_module("habana_frameworks.torch.distributed.hccl")  # which registers the backend

    def before_collective(self) -> None:
        if self._is_lazy:
            mark_step()  # the bridge's lazy collectives go wrong with work pending

    def capabilities(self) -> Capabilities:
        return Capabilities(
            dtypes=("bfloat16", "float32"),  # several ops that sampling needs lack float16
            weights=("dense", "int8", "4bit") if hpu.get_device_name() == "GAUDI" else Capabilities().weights,
            block_sizes=(128, 16),  # small blocks work, but slowly
            step_sequences=128,
            collectives="hccl",
        )

    def transfer(self) -> HpuTransfer:
        return HpuTransfer(self.device)

    def ops(self, precision: Precision) -> HpuOps:
        return HpuOps(self.device, precision, hpu.get_device_name())

    def attention(self, precision: Precision) -> HpuAttention:
        return HpuAttention(self.transfer(), BUCKETS)

    def cache_engine(self, spec: CacheSpec) -> BucketedCache:
        return BucketedCache(spec)

    def generation_runner(self, setup: GenerationSetup) -> HpuGenerationRunner:
        return HpuGenerationRunner(setup, self._graph_bytes)

    def pooling_runner(self, setup: PoolingSetup) -> HpuPoolingRunner:
        return HpuPoolingRunner(setup, self._graph_bytes)


def _bind_card(index: int | None, ranks: int) -> None:
    """A process gets one card for good, the first time that it touches the device."""
    if index is None:
        return
    listed = [each.strip() for each in os.environ.get("HABANA_VISIBLE_MODULES", "").split(",") if each.strip()]
    modules = listed or [str(module) for module in range(hpu.device_count())]
    if index >= len(modules):
        raise DeviceError(f"there is no hpu:{index}; {len(modules)} Gaudi card(s) are visible")
    if len(modules) == 1 and not listed:
        return
    if not listed and len(modules) < _CARDS_IN_A_SERVER:
        # A container's cards keep the server's numbers, and for a wrong one the bridge takes any free card.
        if ranks > 1:
            return  # which does for ranks, since each only needs a card of its own
        raise DeviceError(
            f"only {len(modules)} of the server's Gaudi cards are visible, so hpu:{index} could be any of them; "
            "set HABANA_VISIBLE_MODULES to their module ids, which `hl-smi -Q module_id -f csv` lists"
        )
    bound = os.environ.get(_CARD_VARIABLE)
    if bound != modules[index] and (bound is not None or hpu.is_initialized()):
        raise DeviceError(f"this process is bound to another Gaudi card; hpu:{index} needs a process of its own")
    os.environ[_CARD_VARIABLE] = modules[index]
