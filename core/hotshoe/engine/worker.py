"""A model on one device: everything between a step and its result."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from hotshoe._engine_args import EngineArgs
from hotshoe._errors import ConfigurationError
from hotshoe._progress import progress_bar
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.loader import WeightLoader
from hotshoe.checkpoint.pooling_head import PoolingHead
from hotshoe.checkpoint.pooling_rules import PoolingRules
from hotshoe.checkpoint.source import ModelSource
from hotshoe.checkpoint.tensors import list_tensors
from hotshoe.engine.memory_plan import Footprint, MemoryPlan
from hotshoe.engine.sequence import Swap
from hotshoe.layers import Attention, Linear, ModelContext
from hotshoe.plugin import (
    CacheEngine,
    CacheSpec,
    GenerationSetup,
    ModelRunner,
    Ops,
    Platform,
    PoolingSetup,
    Step,
    StepHandle,
    StepSize,
)
from hotshoe.portable import Pooler, PortableAttention, PortableOps, Sampler

_logger = logging.getLogger("hotshoe")

# Beside a layer's widest product, and a copy of it: the residual, its norm, queries, keys and their rotations.
_HIDDEN_STATES_ALIVE = 8


class Worker:
    """Constructing one checks the checkpoint's headers and allocates nothing; `start` does the rest."""

    def __init__(
        self, platform: Platform, source: ModelSource, config: ModelConfig, args: EngineArgs, rules: PoolingRules | None
    ) -> None:
        self._args = args
        precision = platform.precision(args.dtype)
        self._context = context = ModelContext(
            task=config.task,
            ops=platform.ops(precision),
            attention=platform.attention(precision),
            device=platform.device,
            precision=precision,
        )
        self.model = model = config.build(context)
        self._loaders = [WeightLoader(model, model.names, list_tensors(source), source.name)]
        layers = sorted((each for each in model.modules() if isinstance(each, Attention)), key=lambda each: each.index)
        self._attention_specs = tuple(layer.spec for layer in layers)
        widest = max(
            (each.inputs + sum(each.outputs) for each in model.modules() if isinstance(each, Linear)), default=0
        )
        self._bytes_per_token = (2 * widest + _HIDDEN_STATES_ALIVE * model.hidden_size) * precision.activations.itemsize

        self._cache: CacheEngine | None = None
        self._sampler: Sampler | None = None
        self.output_size = model.vocab_size
        """The width of the model's logits or embeddings."""
        self._runner = (
            self._pooling_runner(platform, source, config, rules) if rules else self._generation_runner(platform)
        )
        self.limits = self._runner.limits()

    @property
    def host_blocks(self) -> int:
        return int(self._args.swap_space * 2**30) // self._cache.block_bytes if self._cache else 0

    def footprint(self) -> Footprint:
        cache = self._cache
        return Footprint(
            weights=sum(loader.size for loader in self._loaders),
            activations=self._activation_bytes,
            graphs=self._runner.reserved_bytes,
            block_bytes=cache.block_bytes if cache else 0,
            block_size=cache.spec.block_size if cache else 1,
            spare_blocks=cache.spare_blocks if cache else 0,
            swap=self.host_blocks * cache.block_bytes if cache and self._context.device.type == "cpu" else 0,
            chunks_prompts=cache is not None and self.limits.chunked_prefill and self._args.enable_chunked_prefill,
        )

    @torch.inference_mode()
    def start(self, plan: MemoryPlan) -> None:
        _logger.info("running on portable code: %s", ", ".join(self._portable_parts()) or "nothing")
        total = sum(loader.size for loader in self._loaders)
        with progress_bar("Loading weights", total, enabled=self._args.use_tqdm_on_load) as advance:
            while self._loaders:  # a loader keeps its files mapped, so each is dropped when done
                self._loaders.pop(0).load(advance)
        if self._cache:
            self._cache.allocate(plan.blocks, self.host_blocks)
        self._runner.warm_up(plan.size)

    def submit(self, step: Step, swaps: Sequence[Swap]) -> StepHandle[Any]:
        with torch.inference_mode():
            for swap in swaps:
                assert self._cache is not None
                if swap.to_host:
                    self._cache.swap_out(swap.blocks, swap.host_blocks)
                else:
                    self._cache.swap_in(swap.host_blocks, swap.blocks)
            return self._runner.submit(step)

    def _runner_setup(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "attention": self._context.attention,
            "device": self._context.device,
            "activation_bytes_per_token": self._bytes_per_token,
            "enforce_eager": self._args.enforce_eager,
        }

    def _generation_runner(self, platform: Platform) -> ModelRunner[Any, Any]:
        context, block_sizes = self._context, platform.capabilities().block_sizes
        block_size = self._args.block_size or block_sizes[0]
        if block_size not in block_sizes:
            raise ConfigurationError(
                f"block_size must be one of {sorted(block_sizes)} on this device, not {block_size}"
            )
        self._cache = platform.cache_engine(
            CacheSpec(
                layers=self._attention_specs,
                block_size=block_size,
                dtype=context.precision.cache,
                device=context.device,
            )
        )
        self._sampler = Sampler(self.model.logits, self.model.vocab_size, context.ops, context.device)
        return platform.generation_runner(
            GenerationSetup(**self._runner_setup(), cache=self._cache, sampler=self._sampler)
        )

    def _pooling_runner(
        self, platform: Platform, source: ModelSource, config: ModelConfig, rules: PoolingRules
    ) -> ModelRunner[Any, Any]:
        context, modes = self._context, rules.modes or (self.model.pooling_mode,)
        if context.task == "classify":
            pooler, self.output_size = Pooler(modes, self.model.logits, context.device), config.transformers.num_labels
        else:
            head = PoolingHead(context, source, rules.stages, len(modes) * self.model.hidden_size)
            self._loaders += head.loaders
            head.loaders = []
            pooler, self.output_size = Pooler(modes, head, context.device), head.outputs
        return platform.pooling_runner(PoolingSetup(**self._runner_setup(), pooler=pooler))

    def _activation_bytes(self, size: StepSize) -> int:
        attention = (self._context.attention.workspace_bytes(spec, size) for spec in set(self._attention_specs))
        sampling = self._sampler.workspace_bytes(size) if self._sampler else 0
        return size.tokens * self._bytes_per_token + max(attention, default=0) + sampling

    def _portable_parts(self) -> list[str]:
        ops = type(self._context.ops)
        parts = [name for name in sorted(Ops.__abstractmethods__) if getattr(ops, name) is getattr(PortableOps, name)]
        return parts + ["attention"] * (type(self._context.attention) is PortableAttention)
