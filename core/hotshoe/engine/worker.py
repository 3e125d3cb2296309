"""A model on one device: everything between a step and its result."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, DeviceError, EngineDeadError, one_line
from hotshoe._util.progress import progress_bar, with_progress
from hotshoe.checkpoint.auto_dtype import resolve_dtype
from hotshoe.checkpoint.cache_scales import warn_of_saturation
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.loader import WeightLoader
from hotshoe.checkpoint.lora import LoraTargets
from hotshoe.checkpoint.pooling_head import PoolingHead
from hotshoe.checkpoint.pooling_rules import PoolingRules
from hotshoe.checkpoint.quantizer import quantizer_for, traits_of
from hotshoe.checkpoint.random_weights import random_tensors
from hotshoe.checkpoint.source import ModelSource
from hotshoe.checkpoint.tensors import StoredTensor, list_tensors
from hotshoe.engine.executor import WorkerReport
from hotshoe.engine.features import choose_parts, has_feature
from hotshoe.engine.feeders import Feeder, SideBufferFeeder
from hotshoe.engine.generation.images import image_options
from hotshoe.engine.image_feeder import ImageFeeder, WholeImageFeeder
from hotshoe.engine.lora.feeder import LoraFeeder, LoraLayers
from hotshoe.engine.memory.cache_groups import group_layers
from hotshoe.engine.memory.plan import Footprint, MemoryPlan, plan_memory
from hotshoe.engine.memory.states import StateStore
from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.engine.scheduling.window_blocks import NO_WINDOWS, WindowGroups
from hotshoe.layers import (
    Attention,
    ImageEncoder,
    Linear,
    ModelContext,
    Ranks,
    RecurrentState,
    RoutedExperts,
    SideBuffer,
    WholeImageEncoder,
)
from hotshoe.plugin import (
    AttentionSpec,
    CacheEngine,
    CacheSpec,
    GenerationSetup,
    ModelRunner,
    Ops,
    Platform,
    PoolingSetup,
    Precision,
    Step,
    StepHandle,
    StepSize,
)
from hotshoe.portable import (
    CompilerPlatform,
    Pooler,
    PortableAttention,
    PortableOps,
    Sampler,
    blank_generation_step,
    blank_pooling_step,
)
from hotshoe.portable._penalties import TokenCounts

_logger = logging.getLogger("hotshoe")

# Beside a layer's widest product, and a copy of it: the residual, its norm, queries, keys and their rotations.
_HIDDEN_STATES_ALIVE = 8
# The cache of a model that never attends has this one layer, so that no plugin meets a cache of none.
_UNUSED_LAYER = AttentionSpec(heads=1, kv_heads=1, head_size=64, scale=1.0)


class Worker:
    """One rank, or alone the `Executor` in this process. Constructing one checks headers and allocates nothing.

    `tensors` stands in for the list of the checkpoint's own, which would download them.
    """

    def __init__(
        self,
        platform: Platform,
        source: ModelSource,
        config: ModelConfig,
        args: EngineArgs,
        rules: PoolingRules | None,
        ranks: Ranks | None = None,
        tensors: Mapping[str, StoredTensor] | None = None,
    ) -> None:
        self._args = args
        self._failure: str | None = None
        self._platform = platform
        self._transfer = platform.transfer()
        precision = self._choose_precision(config)
        self._context = context = ModelContext(
            task=config.task,
            ops=platform.ops(precision),
            attention=platform.attention(precision),
            device=platform.device,
            precision=precision,
            ranks=ranks or Ranks(),
            folder=source.folder,
            image_options=image_options(args, config.task),
        )
        kinds = platform.capabilities().weights
        quantizer = quantizer_for(args, config, platform.capabilities(), context.ops)
        model = config.build(context)
        self.parts = choose_parts(platform, model, context, args)
        if self.parts.platform is not platform:
            platform = self.parts.platform
            self._context = context = replace(context, attention=platform.attention(precision))
            model = config.build(context)
        if args.load_format == "dummy":
            loader = WeightLoader(model, model.names, random_tensors(model), source.name, quantizer=quantizer)
        else:
            tensors = tensors or list_tensors(source, safetensors_only=args.load_format == "safetensors")
            if config.reconcile_biases(tensors):
                model = config.build(context)
            if args.kv_cache_dtype != "auto" and not context.ranks.index:
                warn_of_saturation(tensors, source.name)
            exact = args.dtype == "float32"
            loader = WeightLoader(
                model, model.names, tensors, source.name, config.weight_format, kinds, quantizer, exact=exact
            )
        self.model = model
        self.precision = precision
        self._loaders = [loader]
        self._states = StateStore([each for each in model.modules() if isinstance(each, RecurrentState)], context)
        encoder = next((each for each in model.modules() if isinstance(each, ImageEncoder)), None)
        of_encoder = set(encoder.modules() if encoder else ())
        self._lora = LoraLayers(model, context, args, of_encoder) if args.enable_lora else None
        self.adapter_bytes = self._lora.size if self._lora else 0
        layers = [each for each in model.modules() if each not in of_encoder]
        attention_layers = [each for each in layers if isinstance(each, Attention)]
        self.windows = NO_WINDOWS if rules else self._form_cache_groups(attention_layers)
        self._attention_specs = tuple(each.spec for each in attention_layers)
        self._experts_specs = {each.spec for each in layers if isinstance(each, RoutedExperts)}
        widest = max((_width_on_rank(each) for each in layers if isinstance(each, Linear)), default=0)
        # Latent attention widens each head to the latent size, with no `Linear` to show for it.
        widest = max([widest, *(each.heads * 2 * each.head_size for each in self._attention_specs if each.latent)])
        self._bytes_per_token = (2 * widest + _HIDDEN_STATES_ALIVE * model.hidden_size) * precision.activations.itemsize

        self._cache: CacheEngine | None = None
        self._sampler: Sampler | None = None
        self.output_size = model.vocab_size
        if rules:
            self._runner = self._pooling_runner(platform, source, config, rules)
        else:
            self._runner = self._generation_runner(platform)
        self.limits = self._runner.limits()
        self._image_processor = encoder.processor if encoder else None
        self._feeders: list[Feeder] = []
        if isinstance(encoder, WholeImageEncoder):
            self._feeders.append(WholeImageFeeder(encoder, self._runner, self._transfer))
        elif args.mm_processor_kwargs and context.image_options is not None:
            raise ConfigurationError(f"{args.model} has no transformers image processor to take mm_processor_kwargs")
        elif encoder:
            self._feeders.append(ImageFeeder(encoder, self._runner, self._transfer))
        if self._lora:
            self._feeders.append(LoraFeeder(self._lora, self._runner, self._transfer))
        if buffers := [each for each in layers if isinstance(each, SideBuffer)]:
            self._feeders.append(SideBufferFeeder(buffers, self._runner, self._transfer))
        self._weight_bytes = sum(loader.size for loader in self._loaders)

    @property
    def host_blocks(self) -> int:
        if self._cache is None:
            return 0
        swap_bytes = int(self._args.swap_space * 2**30) - self._host_state_slots * self._states.slot_bytes
        return swap_bytes // self._cache.block_bytes

    @property
    def _host_state_slots(self) -> int:
        """Recurrent states get up to half the swap space."""
        if self._cache is None or not self._states.slot_bytes:
            return 0
        sequences = self._args.max_num_seqs or self._platform.capabilities().step_sequences
        return min(sequences, int(self._args.swap_space * 2**29) // self._states.slot_bytes)

    def report(self) -> WorkerReport:
        precision = self.precision
        cache_dtype = self._cache.spec.dtype if self._cache else precision.cache
        return WorkerReport(
            vocab_size=self.model.vocab_size,
            max_positions=self.model.max_positions,
            output_size=self.output_size,
            host_blocks=self.host_blocks,
            host_state_slots=self._host_state_slots,
            windows=self.windows,
            limits=replace(
                self.limits,
                chunked_prefill=self.footprint().chunks_prompts,
                prompt_buckets=() if self.limits.packs_prompts else self.limits.prompt_buckets,
            ),
            number_types=f"{precision.activations} activations and a {cache_dtype} cache",
            images=self._image_processor,
            fallback_notice=self.parts.fallback_notice,
        )

    def footprint(self) -> Footprint:
        cache = self._cache
        swap = 0
        if cache and self._platform._shares_host_memory:
            swap = self.host_blocks * cache.block_bytes + self._host_state_slots * self._states.slot_bytes
        return Footprint(
            weights=self._weight_bytes + self.adapter_bytes,
            activations=self._activation_bytes,
            graphs=self._runner.reserved_bytes,
            block_bytes=cache.block_bytes * (1 + self.windows.groups) if cache else 0,
            windows=self.windows,
            block_size=cache.spec.block_size if cache else 1,
            spare_blocks=cache.spare_blocks if cache else 0,
            state_bytes=self._states.slot_bytes,
            swap=swap,
            chunks_prompts=cache is not None and self.limits.chunked_prefill and self._args.enable_chunked_prefill,
        )

    def plan(self, requested_max_model_len: int) -> MemoryPlan:
        # The one reading of memory, which a corrected plan uses too.
        memory, capabilities = self._platform.memory(), self._platform.capabilities()
        self._plan_for = partial(
            plan_memory,
            memory=memory,
            capabilities=capabilities,
            args=self._args,
            requested_max_model_len=requested_max_model_len,
        )
        return self._plan_for(self.footprint())

    @torch.no_grad()
    def load(self, plan: MemoryPlan) -> MemoryPlan:
        _logger.info("running on portable code: %s", ", ".join(self._portable_parts()) or "nothing")
        self._load_weights("Loading weights")
        if self._lora:
            self._lora.allocate()
        measured = self._platform.peak_bytes(partial(self._run_largest_step, plan.size))
        estimated = self._activation_bytes(plan.size)
        if measured is None or measured <= estimated:
            return plan
        return self._plan_for(
            replace(self.footprint(), activations=lambda size: self._activation_bytes(size) * measured // estimated)
        )

    @torch.no_grad()
    def start(self, plan: MemoryPlan) -> None:
        if self._cache:
            self._allocate_cache(plan.blocks * (1 + self.windows.groups), self.host_blocks)
        if self._sampler and self.limits.penalties_on_device:
            self._sampler._allocate(plan.size, self._context.device)
        self._states.allocate(plan.state_slots, self._host_state_slots)
        for feeder in self._feeders:
            feeder.allocate(plan.size)
        self._runner.warm_up(plan.size)
        if self._host_state_slots and not self._args.enforce_eager:
            self._runner.run(self._states.warm_up)
        for feeder in self._feeders:
            feeder.warm_up()

    def lora_targets(self) -> LoraTargets:
        assert self._lora is not None
        if not self._lora.have_run:  # an eager runner does not warm up
            block_size = self._cache and self._cache.spec.block_size
            step = blank_generation_step([1], [1], block_size) if block_size else blank_pooling_step([1])
            self.submit(step, ()).result()
        return self._lora.targets()

    def submit(self, step: Step, swaps: Sequence[Swap]) -> StepHandle[Any]:
        if self._failure:
            raise EngineDeadError(self._failure)
        with torch.no_grad():
            for swap in swaps:
                assert self._cache is not None
                if swap.of_state:
                    self._runner.run(partial(self._states.swap, swap))
                elif swap.to_host:
                    self._cache.swap_out(swap.blocks, swap.host_blocks)
                else:
                    self._cache.swap_in(swap.host_blocks, swap.blocks)
            for feeder in self._feeders:
                feeder.feed(step)
            return self._runner.submit(step)

    def recover(self) -> None:
        """Test the device after a failed step. If it can add two numbers, the step was at fault; if not, it is lost."""
        for feeder in self._feeders:
            feeder.forget()
        try:
            one = self._transfer.upload(np.ones(1, np.float32))
            (total,) = self._transfer.download([self._context.ranks.sum(one + one)])()
            if total[0] != 2 * self._context.ranks.count:
                raise DeviceError(f"it added up to {total[0]}, not {2 * self._context.ranks.count}")
        except Exception as error:
            self._failure = f"the device is lost: {one_line(error)}"
            raise EngineDeadError(self._failure) from error

    def failure(self) -> str | None:
        return self._failure

    def close(self) -> None:
        """There is no process to end, and the memory goes with the last reference."""
        self._runner.abandon()

    def _load_weights(self, title: str) -> None:
        with progress_bar(title, self._weight_bytes, enabled=self._args.use_tqdm_on_load) as advance:
            while self._loaders:  # a loader keeps its files mapped, so each is dropped when done
                self._loaders.pop(0).load(advance)

    def _new_cache(self, platform: Platform, spec: CacheSpec) -> CacheEngine:
        return platform.cache_engine(spec)

    def _allocate_cache(self, blocks: int, host_blocks: int) -> None:
        assert self._cache is not None
        _allocate(self._cache, blocks, host_blocks)

    def _form_cache_groups(self, layers: Sequence[Attention]) -> WindowGroups:
        """Let the layers that have a window hold only that, if it pays and the platform's parts can."""
        found = group_layers([each.spec for each in layers], self._args.max_model_len or self.model.max_positions)
        if found is None or not has_feature(self.parts.platform, self.model, self._context, "cache_groups"):
            return NO_WINDOWS
        specs, windows = found
        for layer, spec in zip(layers, specs, strict=True):
            layer.spec = spec
        return windows

    def _run_largest_step(self, size: StepSize) -> None:
        for feeder in self._feeders:
            feeder.allocate(size)
        self._states.allocate(0, 0)
        count = min(size.sequences, self.limits.prompts_per_step or size.sequences)
        lengths = [min(size.context, size.tokens // count)] * count
        lengths[0] = min(size.context, size.tokens - sum(lengths[1:]))
        if self._cache is None:
            self.submit(blank_pooling_step(lengths), ()).result()
            return
        self._allocate_cache(1, 0)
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

    def _choose_precision(self, config: ModelConfig) -> Precision:
        dtype = resolve_dtype(self._args.dtype, config, self._platform.capabilities())
        return self._platform.precision_for(dtype, traits_of(self._args, config))

    def _generation_runner(self, platform: Platform) -> ModelRunner[Any, Any]:
        context = self._context
        block_sizes = platform.capabilities().block_sizes
        block_size = self._args.block_size or block_sizes[0]
        if block_size not in block_sizes:
            raise ConfigurationError(
                f"block_size must be one of {sorted(block_sizes)} on this device, not {block_size}"
            )
        self._cache = self._new_cache(
            platform,
            CacheSpec(
                layers=self._attention_specs or (_UNUSED_LAYER,),
                block_size=block_size,
                dtype=context.precision.cache if self._args.kv_cache_dtype == "auto" else torch.float8_e4m3fn,
                device=context.device,
            ),
        )
        parts = (self.model.logits, self.model.vocab_size, context.ops, self._transfer)
        self._sampler = Sampler(*parts) if context.ranks.count == 1 else _SharedSampler(context.ranks, *parts)
        return platform.generation_runner(
            GenerationSetup(**self._runner_setup(), cache=self._cache, sampler=self._sampler)
        )

    def _pooling_runner(
        self, platform: Platform, source: ModelSource, config: ModelConfig, rules: PoolingRules
    ) -> ModelRunner[Any, Any]:
        context = self._context
        modes = rules.modes or (self.model.pooling_mode,)
        if context.task == "classify":
            pooler = Pooler(modes, self.model.logits, self._transfer)
            self.output_size = config.transformers.num_labels
        else:
            head = PoolingHead(context, source, rules.stages, len(modes) * self.model.hidden_size)
            self._loaders += head.loaders
            head.loaders = []
            pooler = Pooler(modes, head, self._transfer)
            self.output_size = head.outputs
        return platform.pooling_runner(PoolingSetup(**self._runner_setup(), pooler=pooler))

    def _activation_bytes(self, size: StepSize) -> int:
        attention = (self._context.attention.workspace_bytes(spec, size) for spec in set(self._attention_specs))
        experts = (self._context.ops.experts_workspace_bytes(spec, size.tokens) for spec in self._experts_specs)
        layers = max([*attention, self._states.workspace_bytes(size)]) + max(experts, default=0)
        sampling = self._sampler.workspace_bytes(size) if self._sampler else 0
        if self._sampler and self.limits.penalties_on_device:
            sampling += TokenCounts.bytes_for(size, self.model.vocab_size)
        feeders = sum(feeder.workspace_bytes(size) for feeder in self._feeders)
        return size.tokens * self._bytes_per_token + layers + sampling + feeders

    def _portable_parts(self) -> list[str]:
        if isinstance(self._platform, CompilerPlatform):
            return []  # its compiler takes every op
        ops = type(self._context.ops)
        names = sorted({*Ops.__abstractmethods__, "route", "routed_experts"})
        parts = [name for name in names if getattr(ops, name, None) is getattr(PortableOps, name)]
        if type(self._context.attention) is PortableAttention:
            parts.append("attention")
        return parts


class _SharedSampler(Sampler):
    """A sampler whose ranks all take the first's tokens, which feed the next step, even if their chips differ."""

    def __init__(self, ranks: Ranks, *parts: Any) -> None:
        super().__init__(*parts)
        self._ranks = ranks

    def finish(self, *arguments: Any, **options: Any) -> Any:
        samples = super().finish(*arguments, **options)
        self._ranks.before_collective()
        torch.distributed.broadcast(samples.token_ids, 0, group=self._ranks.group)
        return samples


def _allocate(cache: CacheEngine, blocks: int, host_blocks: int) -> None:
    cache.allocate(blocks, host_blocks)
    if getattr(cache, "blocks", None) != blocks:  # the plugin has forgotten to, and padding would go to a live block
        cache.blocks = blocks


def _width_on_rank(layer: Linear) -> int:
    """Count the features that go into and come out of this rank's share of a layer."""
    cut = layer.weight_specs()[0].cut
    if cut is None:
        return layer.inputs + sum(layer.outputs)
    if cut.axis:
        return len(cut.ranges[0]) + sum(layer.outputs)
    return layer.inputs + sum(map(len, cut.ranges))
