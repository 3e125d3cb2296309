"""From options to a running engine. Each thing that can be refused is checked before the next, costlier one."""

import logging
from dataclasses import dataclass, replace

from hotshoe._discovery import Plugins
from hotshoe._engine_args import EngineArgs
from hotshoe._errors import ConfigurationError, DeviceError, HotshoeError, InvalidRequestError, one_line
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.pooling_rules import PoolingRules, read_pooling_rules
from hotshoe.checkpoint.source import ModelSource
from hotshoe.engine.generation_flow import GenerationFlow
from hotshoe.engine.generation_intake import GenerationIntake
from hotshoe.engine.intake import Context
from hotshoe.engine.loop import Engine, Flow
from hotshoe.engine.memory_plan import MemoryPlan, plan_memory
from hotshoe.engine.pooling_flow import PoolingFlow
from hotshoe.engine.pooling_intake import PoolingIntake
from hotshoe.engine.scheduler import SchedulerConfig
from hotshoe.engine.worker import Worker
from hotshoe.plugin import Platform, Task
from hotshoe.text.tokenizer import Tokenizer

_logger = logging.getLogger("hotshoe")


@dataclass(frozen=True)
class Runtime:
    """A loaded model: the intake that makes its requests and the engine that runs them."""

    name: str
    task: Task
    tokenizer: Tokenizer
    intake: GenerationIntake | PoolingIntake
    engine: Engine
    plan: MemoryPlan

    def generation(self) -> GenerationIntake:
        if not isinstance(self.intake, GenerationIntake):
            raise self.wrong_task("generate")
        return self.intake

    def pooling(self, task: Task) -> PoolingIntake:
        if not isinstance(self.intake, PoolingIntake) or task != self.task:
            raise self.wrong_task(task)
        return self.intake

    def wrong_task(self, wanted: str) -> InvalidRequestError:
        advice = "; load it with convert='embed' for that" if wanted == "embed" else ""
        return InvalidRequestError(f"{self.name} is loaded to {self.task}, so it cannot {wanted}{advice}", "model")


def start(args: EngineArgs, device: str, platform: Platform, plugins: Plugins) -> Runtime:
    try:
        return _start(args, device, platform, plugins)
    except HotshoeError:
        raise
    except Exception as error:
        raise DeviceError(f"{args.model} failed to start on {device!r}: {one_line(error)}") from error


def _start(args: EngineArgs, device: str, platform: Platform, plugins: Plugins) -> Runtime:
    capabilities = platform.capabilities()
    if args.dtype not in ("auto", *capabilities.dtypes):
        raise ConfigurationError(f"the device {device!r} has no {args.dtype}; it has {', '.join(capabilities.dtypes)}")
    source = _source(args, args.model, args.revision)
    config = ModelConfig(source, args, plugins)
    if config.task not in capabilities.tasks:
        raise DeviceError(f"the device {device!r} cannot {config.task}; it can {', '.join(capabilities.tasks)}")
    if config.task == "generate" and args.pooler_config:
        raise ConfigurationError("pooler_config has no effect on a model that generates; add runner='pooling'")
    rules = None if config.task == "generate" else read_pooling_rules(source, config, args.pooler_config)
    tokenizer = _tokenizer(args, source, config, rules)

    worker = Worker(platform, source, config, args, rules)
    wanted = _wanted_context(args, worker.model.max_positions, tokenizer, rules)
    footprint, memory = worker.footprint(), platform.memory()
    plan = plan_memory(footprint, memory, capabilities, args, wanted)
    worker.load()
    if measured := worker.profile(plan.size):
        plan = plan_memory(measured, memory, capabilities, args, wanted)
    _logger.info("%s on %s: %s", args.model, device, plan.summary)
    if plan.concession:
        _logger.warning("%s", plan.concession)

    context, vocab_size = Context(wanted, plan.size.context), worker.model.vocab_size
    intake: GenerationIntake | PoolingIntake
    flow: Flow
    if rules:
        intake = PoolingIntake(
            rules,
            tokenizer,
            context,
            vocab_size=vocab_size,
            output_size=worker.output_size,
            classifies=config.task == "classify",
            config=config.fields,
        )
        flow = PoolingFlow(plan.step_tokens, plan.size.sequences, worker.limits)
    else:
        eos_token_ids = (config.eos_token_ids() | {tokenizer.transformers.eos_token_id}) - {None}
        intake = GenerationIntake(args, tokenizer, context, vocab_size, eos_token_ids, config.sampling_defaults())
        scheduling = SchedulerConfig(
            step_tokens=plan.step_tokens,
            sequences=plan.size.sequences,
            blocks=plan.blocks,
            block_size=footprint.block_size,
            host_blocks=worker.host_blocks,
            prefix_caching=args.enable_prefix_caching,
            limits=replace(worker.limits, chunked_prefill=footprint.chunks_prompts),
        )
        flow = GenerationFlow(scheduling, vocab_size)

    worker.start(plan)
    engine = Engine(flow, worker, overlaps_steps=worker.limits.overlaps_steps)
    return Runtime(args.model, config.task, tokenizer, intake, engine, plan)


def _source(args: EngineArgs, name: str, revision: str | None) -> ModelSource:
    return ModelSource(name, revision=revision, download_dir=args.download_dir, token=args.hf_token)


def _tokenizer(args: EngineArgs, source: ModelSource, config: ModelConfig, rules: PoolingRules | None) -> Tokenizer:
    if args.tokenizer or args.tokenizer_revision:
        source = _source(args, args.tokenizer or args.model, args.tokenizer_revision)
    return Tokenizer(
        source.folder,
        source.name,
        None if args.tokenizer else config.transformers,
        trust_remote_code=args.trust_remote_code,
        lower_case=bool(rules and rules.lower_case),
    )


def _wanted_context(args: EngineArgs, positions: int, tokenizer: Tokenizer, rules: PoolingRules | None) -> int:
    if args.max_model_len:
        if args.max_model_len > positions:
            raise ConfigurationError(f"max_model_len={args.max_model_len} exceeds the model's {positions} positions")
        return args.max_model_len
    return min(positions, int(rules.max_seq_length or tokenizer.transformers.model_max_length)) if rules else positions
