"""From options to a running engine. Each thing that can be refused is checked before the next, costlier one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hotshoe._discovery import Plugins
from hotshoe._engine_args import EngineArgs
from hotshoe._errors import ConfigurationError, DeviceError, HotshoeError, InvalidRequestError, one_line
from hotshoe._speculative_config import SpeculativeConfig
from hotshoe.engine.executor import Executor
from hotshoe.engine.generation_flow import GenerationFlow
from hotshoe.engine.generation_intake import GenerationIntake
from hotshoe.engine.intake import Context
from hotshoe.engine.loop import Engine, Flow
from hotshoe.engine.memory_plan import MemoryPlan
from hotshoe.engine.pooling_flow import PoolingFlow
from hotshoe.engine.pooling_intake import PoolingIntake
from hotshoe.engine.preparation import Checkpoint, require_dtype
from hotshoe.engine.scheduler import SchedulerConfig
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
    """Run the model in this process."""
    if args.tensor_parallel_size > 1:
        raise ConfigurationError("this runs on one device, so leave out tensor_parallel_size")
    with explaining_failure(args, device):
        require_dtype(args, device, platform)
        checkpoint = Checkpoint(args, plugins)
        tokenizer = checkpoint.tokenizer()
        return start_on(checkpoint.worker(device, platform), device, checkpoint, tokenizer)


def start_on(executor: Executor, device: str, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Runtime:
    args, config, rules, report = checkpoint.args, checkpoint.config, checkpoint.rules, executor.report()
    wanted = checkpoint.wanted_context(report.max_positions, tokenizer)
    plan = executor.load(executor.plan(wanted))
    _logger.info("%s on %s: %s", args.model, device, plan.summary)
    if plan.concession:
        _logger.warning("%s", plan.concession)

    context, vocab_size = Context(wanted, plan.size.context), report.vocab_size
    intake: GenerationIntake | PoolingIntake
    flow: Flow
    if rules:
        intake = PoolingIntake(
            rules,
            tokenizer,
            context,
            vocab_size=vocab_size,
            output_size=report.output_size,
            classifies=config.task == "classify",
            config=config.fields,
        )
        flow = PoolingFlow(plan.step_tokens, plan.size.sequences, report.limits)
    else:
        eos_token_ids = (config.eos_token_ids() | {tokenizer.transformers.eos_token_id}) - {None}
        defaults = config.sampling_defaults()
        intake = GenerationIntake(args, tokenizer, context, vocab_size, eos_token_ids, defaults, report.images)
        scheduling = SchedulerConfig(
            step_tokens=plan.step_tokens,
            sequences=plan.size.sequences,
            blocks=plan.blocks,
            block_size=plan.block_size,
            host_blocks=report.host_blocks,
            prefix_caching=args.enable_prefix_caching,
            limits=report.limits,
        )
        flow = GenerationFlow(scheduling, vocab_size, SpeculativeConfig.parse(args.speculative_config))

    executor.start(plan)
    engine = Engine(flow, executor, overlaps_steps=report.limits.overlaps_steps)
    return Runtime(args.model, config.task, tokenizer, intake, engine, plan)


@contextmanager
def explaining_failure(args: EngineArgs, device: str) -> Iterator[None]:
    try:
        yield
    except HotshoeError:
        raise
    except Exception as error:
        raise DeviceError(f"{args.model} failed to start on {device!r}: {one_line(error)}") from error
