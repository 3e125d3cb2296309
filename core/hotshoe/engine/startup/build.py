"""From options to a running engine. Each thing that can be refused is checked before the next, costlier one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, DeviceError, HotshoeError, InvalidRequestError, one_line
from hotshoe.engine.executor import Executor
from hotshoe.engine.generation.inputs import GenerationInputProcessor
from hotshoe.engine.generation.task import GenerationHandler
from hotshoe.engine.loop import BaseEngine, Engine, TaskHandler
from hotshoe.engine.lora.store import AdapterStore
from hotshoe.engine.memory.plan import MemoryPlan
from hotshoe.engine.parallel.replica_group import ReplicaGroup
from hotshoe.engine.pooling.inputs import PoolingInputProcessor
from hotshoe.engine.pooling.task import PoolingHandler
from hotshoe.engine.prompts import LengthLimits
from hotshoe.engine.scheduling.scheduler import SchedulerConfig
from hotshoe.engine.startup.model_files import ModelFiles, require_dtype
from hotshoe.plugin import Platform, Task
from hotshoe.text.tokenizer import Tokenizer

_logger = logging.getLogger("hotshoe")


@dataclass(frozen=True)
class Runtime:
    """A loaded model: the input processor that makes its requests and the engine that runs them."""

    name: str
    device: str
    task: Task
    tokenizer: Tokenizer
    input_processor: GenerationInputProcessor | PoolingInputProcessor
    engine: BaseEngine
    plan: MemoryPlan
    takes_priorities: bool

    adapters: AdapterStore | None = None
    """None without `enable_lora`."""

    def generation(self) -> GenerationInputProcessor:
        if not isinstance(self.input_processor, GenerationInputProcessor):
            raise self.wrong_task("generate")
        return self.input_processor

    def pooling(self, task: str | None) -> PoolingInputProcessor:
        """Return the input processor for a `PoolingTask`, or with None for whichever the model has."""
        if not isinstance(self.input_processor, PoolingInputProcessor) or task not in (None, self.input_processor.task):
            raise self.wrong_task(task or "pool")
        return self.input_processor

    def wrong_task(self, wanted: str) -> InvalidRequestError:
        task = self.input_processor.task if isinstance(self.input_processor, PoolingInputProcessor) else self.task
        advice = ""
        if wanted == "embed":
            advice = "; load it with convert='embed' for that"
        elif task == "token_classify":
            advice = "; it labels each token, through LLM.encode or POST /pooling"
        return InvalidRequestError(f"{self.name} is loaded to {task}, so it cannot {wanted}{advice}", "model")


def start(args: EngineArgs, device: str, platform: Platform, plugins: Plugins) -> Runtime:
    """Run the model in this process."""
    for name in ("tensor_parallel_size", "data_parallel_size"):
        if getattr(args, name) > 1:
            raise ConfigurationError(f"this runs on one device, so leave out {name}")
    with explaining_failure(args, device):
        require_dtype(args, device, platform)
        checkpoint = ModelFiles(args, plugins)
        tokenizer = checkpoint.tokenizer()
        checkpoint.check_draft_vocabulary(tokenizer)
        return start_on(checkpoint.worker(device, platform), device, checkpoint, tokenizer)


def start_on(executor: Executor | ReplicaGroup, device: str, checkpoint: ModelFiles, tokenizer: Tokenizer) -> Runtime:
    """Plan, load and warm up an executor's model, and put an engine in front of it."""
    args = checkpoint.args
    config = checkpoint.config
    rules = checkpoint.rules
    report = executor.report()
    if report.fallback_notice:
        _logger.warning("%s", report.fallback_notice)
    requested_max_model_len = checkpoint.requested_max_model_len(report.max_positions, tokenizer)
    plan = executor.load(executor.plan(requested_max_model_len))
    _logger.info("%s on %s: %s", args.model, device, plan.summary)
    if plan.concession:
        _logger.warning("%s", plan.concession)

    limits = LengthLimits(requested_max_model_len, plan.max_model_len)
    vocab_size = report.vocab_size
    max_loras = args.max_loras if args.enable_lora else 0
    input_processor: GenerationInputProcessor | PoolingInputProcessor
    handler: TaskHandler
    if rules:
        input_processor = PoolingInputProcessor(
            args,
            rules,
            tokenizer,
            limits,
            vocab_size=vocab_size,
            output_size=report.output_size,
            classifies=config.task == "classify",
            config=config.fields,
        )
        handler = PoolingHandler(
            plan.step_tokens, plan.size.sequences, report.limits, per_token=rules.per_token, max_loras=max_loras
        )
    else:
        eos_token_ids = (config.eos_token_ids() | {tokenizer.transformers.eos_token_id}) - {None}
        defaults = config.sampling_defaults() if args.generation_config == "auto" else {}
        chunk_tokens = plan.step_tokens if report.limits.chunked_prefill else plan.max_model_len
        input_processor = GenerationInputProcessor(
            args, tokenizer, limits, vocab_size, eos_token_ids, defaults, report.images, chunk_tokens
        )
        scheduling = SchedulerConfig(
            step_tokens=plan.step_tokens,
            sequences=plan.size.sequences,
            blocks=plan.blocks * (1 + report.windows.groups),
            block_size=plan.block_size,
            host_blocks=report.host_blocks,
            state_slots=plan.state_slots,
            host_state_slots=report.host_state_slots,
            windows=report.windows,
            prefix_caching=args.enable_prefix_caching,
            max_loras=max_loras,
            limits=report.limits,
        )
        handler = GenerationHandler(scheduling, vocab_size, checkpoint.speculation, report.draft)

    executor.start(plan)
    adapters = AdapterStore(args, executor.lora_targets(), checkpoint.own_adapter) if args.enable_lora else None
    if checkpoint.own_adapter:
        _logger.info("the LoRA adapter in %s applies to every request that names no other", args.model)
    engine: BaseEngine
    if isinstance(executor, ReplicaGroup):
        engine = executor.engine(handler)
    else:
        engine = Engine(handler, executor, overlaps_steps=report.limits.overlaps_steps)
    takes_priorities = args.scheduling_policy == "priority"
    return Runtime(
        args.model, device, config.task, tokenizer, input_processor, engine, plan, takes_priorities, adapters
    )


@contextmanager
def explaining_failure(args: EngineArgs, device: str) -> Iterator[None]:
    try:
        yield
    except HotshoeError:
        raise
    except Exception as error:
        raise DeviceError(f"{args.model} failed to start on {device!r}: {one_line(error)}") from error
