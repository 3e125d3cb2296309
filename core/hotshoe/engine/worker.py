"""A model on one device: everything between a step and its result."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hotshoe._engine_args import EngineArgs
from hotshoe._errors import ConfigurationError
from hotshoe._progress import progress_bar, with_progress
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.loader import WeightLoader
from hotshoe.checkpoint.pooling_head import PoolingHead
from hotshoe.checkpoint.pooling_rules import PoolingRules
from hotshoe.checkpoint.random_weights import random_tensors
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
from hotshoe.portable import Pooler, PortableAttention, PortableOps, Sampler, blank_generation_step, blank_pooling_step

_logger = logging.getLogger("hotshoe")

# Beside a layer's widest product, and a copy of it: the residual, its norm, queries, keys and their rotations.
_HIDDEN_STATES_ALIVE = 8


class Worker:
    """Constructing one checks the checkpoint's headers and allocates nothing. Then come `load` and `start`."""

    def __init__(
        self, platform: Platform, source: ModelSource, config: ModelConfig, args: EngineArgs, rules: PoolingRules | None
    ) -> None:
        self._args = args
        self._platform = platform
        self._transfer = platform.transfer()
        precision = platform.precision(args.dtype)
        self._context = context = ModelContext(
            task=config.task,
            ops=platform.ops(precision),
            attention=platform.attention(precision),
            device=platform.device,
            precision=precision,
        )
        self.model = model = config.build(context)
        if args.load_format == "dummy":
            loader = WeightLoader(model, model.names, random_tensors(model), source.name)
        else:
            kinds = platform.capabilities().weights
            tensors = list_tensors(source, safetensors_only=args.load_format == "safetensors")
            loader = WeightLoader(model, model.names, tensors, source.name, config.weight_format, kinds)
        self._loaders = [loader]
        self._attention_specs = tuple(each.spec for each in model.modules() if isinstance(each, Attention))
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
        self._weight_bytes = sum(loader.size for loader in self._loaders)

    @property
    def host_blocks(self) -> int:
        return int(self._args.swap_space * 2**30) // self._cache.block_bytes if self._cache else 0

    def footprint(self) -> Footprint:
        cache = self._cache
        return Footprint(
            weights=self._weight_bytes,
            activations=self._activation_bytes,
            graphs=self._runner.reserved_bytes,
            block_bytes=cache.block_bytes if cache else 0,
            block_size=cache.spec.block_size if cache else 1,
            spare_blocks=cache.spare_blocks if cache else 0,
            swap=self.host_blocks * cache.block_bytes if cache and self._context.device.type == "cpu" else 0,
            chunks_prompts=cache is not None and self.limits.chunked_prefill and self._args.enable_chunked_prefill,
        )

    @torch.no_grad()
    def load(self) -> None:
        _logger.info("running on portable code: %s", ", ".join(self._portable_parts()) or "nothing")
        with progress_bar("Loading weights", self._weight_bytes, enabled=self._args.use_tqdm_on_load) as advance:
            while self._loaders:  # a loader keeps its files mapped, so each is dropped when done
                self._loaders.pop(0).load(advance)

    def profile(self, size: StepSize) -> Footprint | None:
        """Have the platform measure the largest step. Return a corrected footprint if the estimate was too low."""
        measured = self._platform.peak_bytes(partial(self._run_largest_step, size))
        estimated = self._activation_bytes(size)
        if measured is None or measured <= estimated:
            return None
        return replace(
            self.footprint(), activations=lambda other: self._activation_bytes(other) * measured // estimated
        )

    @torch.no_grad()
    def start(self, plan: MemoryPlan) -> None:
        if self._cache:
            self._cache.allocate(plan.blocks, self.host_blocks)
        self._runner.warm_up(plan.size)

    def submit(self, step: Step, swaps: Sequence[Swap]) -> StepHandle[Any]:
        with torch.no_grad():
            for swap in swaps:
                assert self._cache is not None
                if swap.to_host:
                    self._cache.swap_out(swap.blocks, swap.host_blocks)
                else:
                    self._cache.swap_in(swap.host_blocks, swap.blocks)
            return self._runner.submit(step)

    def _run_largest_step(self, size: StepSize) -> None:
        count = min(size.sequences, self.limits.prompts_per_step or size.sequences)
        lengths = [min(size.context, size.tokens // count)] * count
        lengths[0] = min(size.context, size.tokens - sum(lengths[1:]))
        if self._cache is None:
            self.submit(blank_pooling_step(lengths), ()).result()
            return
        self._cache.allocate(1, 0)
        step = blank_generation_step(lengths, [size.context, *lengths[1:]], self._cache.spec.block_size)
        self.submit(
            replace(step, sampling=replace(step.sampling, temperature=step.sampling.top_p, logprobs=1)), ()
        ).result()

    def _runner_setup(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "attention": self._context.attention,
            "transfer": self._transfer,
            "progress": partial(with_progress, enabled=self._args.use_tqdm_on_load),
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
        self._sampler = Sampler(self.model.logits, self.model.vocab_size, context.ops, self._transfer)
        return platform.generation_runner(
            GenerationSetup(**self._runner_setup(), cache=self._cache, sampler=self._sampler)
        )

    def _pooling_runner(
        self, platform: Platform, source: ModelSource, config: ModelConfig, rules: PoolingRules
    ) -> ModelRunner[Any, Any]:
        context, modes = self._context, rules.modes or (self.model.pooling_mode,)
        if context.task == "classify":
            pooler, self.output_size = Pooler(modes, self.model.logits, self._transfer), config.transformers.num_labels
        else:
            head = PoolingHead(context, source, rules.stages, len(modes) * self.model.hidden_size)
            self._loaders += head.loaders
            head.loaders = []
            pooler, self.output_size = Pooler(modes, head, self._transfer), head.outputs
        return platform.pooling_runner(PoolingSetup(**self._runner_setup(), pooler=pooler))

    def _activation_bytes(self, size: StepSize) -> int:
        attention = (self._context.attention.workspace_bytes(spec, size) for spec in set(self._attention_specs))
        sampling = self._sampler.workspace_bytes(size) if self._sampler else 0
        return size.tokens * self._bytes_per_token + max(attention, default=0) + sampling

    def _portable_parts(self) -> list[str]:
        ops = type(self._context.ops)
        parts = [
            name for name in sorted(Ops.__abstractmethods__) if getattr(ops, name, None) is getattr(PortableOps, name)
        ]
        return parts + ["attention"] * (type(self._context.attention) is PortableAttention)
