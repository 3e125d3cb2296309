import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import torch
from torch import Tensor

from hotshoe.plugin import Capabilities, ConfigurationError, DeviceError, DeviceMemory, PlatformConfig, Precision
from hotshoe.portable import Buckets, CompilerPlatform, StepBuckets, TracedGraph
from hotshoe_xla._attention import XlaAttention
from hotshoe_xla._lowering import DTYPES, LOWERINGS, run_graph
from hotshoe_xla._ops import XlaOps

_HOST_CACHE_BYTES = 1 << 30


class XlaPlatform(CompilerPlatform):
    """One of JAX's local devices."""

    option_names = ("bucket_growth",)
    kept_ops = LOWERINGS.keys()

    def __init__(self, config: PlatformConfig) -> None:
        super().__init__(config)
        devices = jax.local_devices()
        if (config.index or 0) >= len(devices):
            raise DeviceError(
                f"there is no xla:{config.index}; JAX sees {len(devices)} {devices[0].platform} device(s)"
            )
        self._chip = devices[config.index or 0]
        self._on_host = self._chip.platform == "cpu"
        growth = config.options.get("bucket_growth", 4 if self._on_host else 2)
        if type(growth) is not int or growth < 2:
            raise ConfigurationError(f"bucket_growth must be a whole number from 2 up, not {growth!r}")
        self.buckets = StepBuckets(
            tokens=Buckets(32, 1 << 24, growth=growth, also=(256, 384)),  # most steps of prompts are about this long
            sequences=Buckets(1, 1 << 16, growth=growth),
            keys=Buckets(256, 1 << 27, growth=growth),
            decode_keys=1 << (14 if self._on_host else 18),
        )
        _keep_programs_on_disk()

    def memory(self) -> DeviceMemory:
        if self._on_host:
            host = psutil.virtual_memory()
            return DeviceMemory(
                total=host.total, available=host.available, source="host memory", default_cache_limit=_HOST_CACHE_BYTES
            )
        stats = self._chip.memory_stats()
        total = stats["bytes_limit"]
        return DeviceMemory(total=total, available=total - stats["bytes_in_use"], source=self._chip.device_kind)

    def capabilities(self) -> Capabilities:
        # On a CPU, XLA widens a whole bfloat16 tensor to write one slot of it.
        dtypes = ("float32", "bfloat16") if self._on_host else ("bfloat16", "float32")
        return replace(super().capabilities(), dtypes=dtypes, block_sizes=(16, 128), shares_host_memory=self._on_host)

    def ops(self, precision: Precision) -> XlaOps:
        return XlaOps(self.device, precision)

    def attention(self, precision: Precision) -> XlaAttention:
        return XlaAttention(self.transfer(), self.buckets, tile=64 if self._on_host else 256)

    def upload(self, tensor: Tensor) -> Any:
        if tensor.dtype == torch.int64:  # JAX keeps to 32 bits, and so do all of Hotshoe's integers
            tensor = tensor.int()
        if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn):  # which torch cannot hand to numpy
            values = tensor.reshape(-1).view(torch.uint8).numpy().view(DTYPES[tensor.dtype]).reshape(tensor.shape)
        else:
            values = tensor.numpy()
        return jax.device_put(values, self._chip)

    def download(self, array: Any) -> Tensor:
        is_float = jax.numpy.issubdtype(array.dtype, jax.numpy.floating)
        return torch.from_numpy(np.asarray(array).astype(np.float32 if is_float else array.dtype))

    def compile(self, graph: TracedGraph) -> Callable[..., Sequence[Any]]:
        sharding = jax.sharding.SingleDeviceSharding(self._chip)
        inputs = [node.meta["val"] for node in graph.module.graph.find_nodes(op="placeholder")]
        shapes = [jax.ShapeDtypeStruct(each.shape, DTYPES[each.dtype], sharding=sharding) for each in inputs]
        program: Callable[..., Sequence[Any]] = (
            jax.jit(partial(run_graph, graph.module), donate_argnums=graph.updated).lower(*shapes).compile()
        )
        return program


def _keep_programs_on_disk() -> None:
    """Turn on JAX's compilation cache, unless the user has set it up."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", str(Path(home, "hotshoe", "xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
