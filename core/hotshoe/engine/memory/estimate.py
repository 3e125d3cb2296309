"""Sizes a model without downloading or loading it, with the worker and the planner that an engine uses."""

import fnmatch
import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import torch

from hotshoe._types.errors import ConfigurationError
from hotshoe.checkpoint.loader import wanted_tensors
from hotshoe.checkpoint.tensors import list_headers
from hotshoe.engine.memory.plan import Footprint, MemoryPlan, plan_memory
from hotshoe.engine.startup.model_files import ModelFiles
from hotshoe.engine.worker import Worker
from hotshoe.layers import Attention, Linear, Ranks, RoutedExperts
from hotshoe.plugin import AttentionSpec, DeviceMemory, Platform, PlatformConfig, Precision, StepSize
from hotshoe.portable import PortableAttention, PortablePlatform

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "llm_int8_skip_modules")
_SCALE_BITS = 0.5  # a weight's share of a float32 scale for every 64


class _FusedAttention(PortableAttention):
    """Stands in for a fused attention kernel when its workspace is estimated."""

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        """A fused kernel keeps its scores on the chip, and needs room only for its result."""
        return 4 * size.tokens * spec.heads * spec.head_size


class AnyAccelerator(PortablePlatform):
    """Stands in for a device that is not here: 16-bit weights and cache, fused attention, and no graphs."""

    def __init__(self) -> None:
        super().__init__(PlatformConfig())

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def memory(self) -> DeviceMemory:
        return DeviceMemory(total=0, available=0)

    def attention(self, precision: Precision) -> _FusedAttention:
        return _FusedAttention(self.transfer())


class MemoryEstimator:
    """Estimates what one rank needs, for any `tensor_parallel_size`."""

    def __init__(self, checkpoint: ModelFiles, device: str, platform: Platform) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._platform = platform
        dummy = checkpoint.args.load_format == "dummy"
        self._headers = None if dummy else list_headers(checkpoint.source)
        self.is_estimate = not dummy and self._headers is None
        """Whether the weights had to be sized from the config alone."""
        draft = checkpoint.draft
        self._draft_headers = list_headers(draft.source) if draft and not dummy else None
        self.draft_is_estimate = bool(draft) and not dummy and self._draft_headers is None
        self._workers: dict[int, Worker] = {}

    def requested_max_model_len(self, ranks: int) -> int:
        return self._checkpoint.requested_max_model_len(self._worker(ranks).model.max_positions)

    def footprint(self, ranks: int) -> Footprint:
        worker = self._worker(ranks)
        checkpoint = self._checkpoint
        footprint = worker.footprint()
        if isinstance(self._platform, AnyAccelerator):
            footprint = replace(footprint, swap=0)
        if self.is_estimate and (checkpoint.config.weight_format or not checkpoint.args.quantization):
            footprint = replace(footprint, weights=self._estimate_weights(worker) + worker.adapter_bytes)
        return footprint

    def plan(self, ranks: int, memory: DeviceMemory) -> MemoryPlan:
        args = replace(self._checkpoint.args, tensor_parallel_size=ranks)
        footprint = self.footprint(ranks)
        capabilities = self._platform.capabilities()
        return plan_memory(footprint, memory, capabilities, args, self.requested_max_model_len(ranks))

    def require_even_split(self, ranks: int) -> None:
        try:
            self._worker(ranks)
        except ConfigurationError as error:
            sizes = ", ".join(map(str, self.even_splits()))
            raise ConfigurationError(f"{error}. The sizes that work for this model: {sizes}") from None

    def even_splits(self, least: int = 1) -> Iterator[int]:
        """Yield every number of ranks that the model, in its weight format, can be shared among."""
        layers = (each for each in self._worker(1).model.modules() if isinstance(each, Attention))
        heads = math.gcd(*(layer.spec.heads for layer in layers))
        return (ranks for ranks in range(least, max(heads, 1) + 1) if heads % ranks == 0 and self._splits(ranks))

    def _splits(self, ranks: int) -> bool:
        try:
            self._worker(ranks)
        except ConfigurationError:
            return False
        return True

    def _worker(self, ranks: int) -> Worker:
        if ranks not in self._workers:
            checkpoint = copy(self._checkpoint)
            if self.is_estimate:
                checkpoint.args = replace(checkpoint.args, load_format="dummy")
            if checkpoint.draft and self.draft_is_estimate:
                checkpoint.draft = copy(checkpoint.draft)
                checkpoint.draft.args = replace(checkpoint.draft.args, load_format="dummy")
            self._workers[ranks] = checkpoint.worker(
                self._device, self._platform, Ranks(count=ranks), self._headers, self._draft_headers
            )
        return self._workers[ranks]

    def _estimate_weights(self, worker: Worker) -> int:
        """Take the config's word for how the weights are stored, which the loader never does."""
        config = self._checkpoint.config
        precision = worker.precision
        stored_dtype = str(config.fields.get("dtype") or config.fields.get("torch_dtype") or "float32")
        stored_bytes = 4 if "float32" in stored_dtype else 2
        dense_bytes = precision.weights.itemsize if precision.weights else stored_bytes
        quantised_bits: float = config.stated_bits
        if quantised_bits < 8:
            quantised_bits += _SCALE_BITS
        settings = config.fields.get("quantization_config") or {}
        skipped = [str(name) for key in _SKIP_LISTS for name in settings.get(key) or ()]
        total = 0.0
        model = worker.model
        for layer, spec, parts in wanted_tensors(model, model.names):
            share = 1.0 if spec.required else 0.0
            cut = spec.cut
            if cut:
                share *= sum(map(len, cut.ranges)) / sum(shape[cut.axis] for shape in spec.shapes)
            for part in parts:
                path = f".{model.names.base}.{part.name}"
                is_skipped = any(_names_module(name, path) for name in skipped)
                width: float = dense_bytes if spec.is_matrix else precision.activations.itemsize
                if settings and spec.is_matrix and isinstance(layer, Linear | RoutedExperts) and not is_skipped:
                    width = quantised_bits / 8
                total += math.prod(part.shape) * share * width
        return round(total)


def require_even_split(checkpoint: ModelFiles) -> None:
    """Refuse a `tensor_parallel_size` before any process starts or any device is opened."""
    ranks = checkpoint.args.tensor_parallel_size
    if ranks > 1:
        checkpoint = copy(checkpoint)
        checkpoint.args = replace(checkpoint.args, block_size=None)  # only the real device can judge that
        MemoryEstimator(checkpoint, "any", AnyAccelerator()).require_even_split(ranks)


def _names_module(name: str, path: str) -> bool:
    if f".{name}." in path:
        return True
    # A config may list hundreds of plain names, more than fnmatch keeps compiled on Python 3.10.
    is_pattern = "*" in name or "?" in name or "[" in name
    return is_pattern and fnmatch.fnmatchcase(path, f".{name}.*")
