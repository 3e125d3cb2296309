"""Flags that several commands share. Each sets the `EngineArgs` or `SamplingParams` field of its name."""

import functools
import inspect
import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import typer

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.engine_args import EngineArgs

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model on the Hugging Face hub, or a folder.")]
InputFile = Annotated[
    str | None,
    typer.Option("--input", metavar="FILE", help="Text lines or JSON Lines; - for stdin. Writes JSON Lines."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON.")]
Command = Callable[..., None]


class Flag(NamedTuple):
    kind: Any
    help: str
    parser: Callable[[str], Any] | None = None
    metavar: str | None = None
    aliases: tuple[str, ...] = ()


def parse_size(text: str) -> int:
    """As in vLLM, k, m and g are powers of 1000 and K, M and G of 1024; KB and KiB mean what they say."""
    match = re.fullmatch(r"(-?\d{1,18}(?:\.\d+)?)\s*(?:([kmg])(i?b)?)?", text.strip(), re.IGNORECASE)
    if not match or (not match[2] and "." in match[1]):
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 4K or 256MiB")
    number, prefix, suffix = match.groups()
    if not prefix:
        return int(number)
    base = 1024 if (len(suffix) == 2 if suffix else prefix.isupper()) else 1000
    return int(float(number) * base ** ("kmg".index(prefix.lower()) + 1))


def _parse_length(text: str) -> int:
    return -1 if text == "auto" else parse_size(text)


def _parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise typer.BadParameter('it must be a JSON object, such as {"name": 1}')
    return value


def size_flag(description: str) -> Flag:
    return Flag(int, description, parse_size, "SIZE")


def object_flag(description: str, *aliases: str) -> Flag:
    return Flag(object, description, _parse_object, "JSON", aliases)


ENGINE_FLAGS = {
    "device": Flag(str, "NAME or NAME:INDEX. Default: HOTSHOE_DEVICE, else the best one usable."),
    "dtype": Flag(str, "auto, float32, float16 or bfloat16."),
    "quantization": Flag(str, "The weights' format. Default: the checkpoint's own.", aliases=("-q",)),
    "tensor_parallel_size": Flag(int, "Split the model over this many devices.", aliases=("-tp",)),
    "distributed_executor_backend": Flag(str, "Where the workers run: uni, mp or ray."),
    "pipeline_parallel_size": Flag(int, "Only 1.", aliases=("-pp",)),
    "step_timeout": Flag(float, "Seconds after which a step counts as stalled. Default: 300."),
    "max_model_len": Flag(int, "The longest sequence. Default: auto, the model's or what fits.", _parse_length, "SIZE"),
    "max_num_seqs": Flag(int, "How many sequences run at once."),
    "max_num_batched_tokens": size_flag("The token budget of a step."),
    "gpu_memory_utilization": Flag(
        float, "The share of the device's memory to use.", aliases=("--device-memory-utilization",)
    ),
    "enforce_eager": Flag(bool, "Compile, capture and replay nothing."),
    "additional_config": object_flag("The platform's own options."),
    "revision": Flag(str, "A branch, tag or commit on the hub."),
    "tokenizer": Flag(str, "Take the tokenizer from another model or folder."),
    "tokenizer_revision": Flag(str, "The tokenizer's branch, tag or commit."),
    "hf_token": Flag(str, "A token for the hub. Default: HF_TOKEN, or the one that is logged in."),
    "download_dir": Flag(str, "Where to keep downloads."),
    "load_format": Flag(str, "auto, or dummy for random weights."),
    "hf_overrides": object_flag("Fields that replace those of config.json."),
    "trust_remote_code": Flag(bool, "Allow a checkpoint's own tokenizer code to run."),
    "verbose": Flag(bool, "Log what start-up decides, and the tracebacks of errors."),
}
GENERATION_FLAGS = {
    "kv_cache_memory_bytes": size_flag("The size of the cache."),
    "num_gpu_blocks_override": Flag(int, "The size of the cache, in blocks."),
    "max_logprobs": Flag(int, "The most logprobs that may be asked for; -1 for no limit. Default: 20."),
    "block_size": Flag(int, "Tokens per cache block."),
    "swap_space": Flag(float, "GiB of host memory for preempted sequences."),
    "enable_prefix_caching": Flag(bool, "Reuse the cache between prompts that start alike. Default: on."),
    "enable_chunked_prefill": Flag(bool, "Split long prompts over steps. Default: on."),
    "speculative_config": object_flag("Guess tokens ahead and check them in one step."),
    "limit_mm_per_prompt": object_flag('The most images in a prompt, as in {"image": 4}.'),
    "chat_template": Flag(str, "A Jinja template, or a file that holds one."),
    "generation_config": Flag(str, "auto for the model's sampling defaults, vllm to ignore them."),
}
POOLING_FLAGS = {
    "pooler_config": object_flag("Overrides pooling_type, use_activation or dimensions.", "--override-pooler-config")
}
TASK_FLAGS = {
    "runner": Flag(str, "auto, generate or pooling."),
    "convert": Flag(str, "auto, none, embed or classify."),
    "task": Flag(str, "The older way to say both: auto, generate, embed, embedding, classify or score."),
}
SAMPLING_FLAGS = {
    "max_tokens": Flag(int, "The most tokens to generate."),
    "min_tokens": Flag(int, "Do not stop before this many."),
    "temperature": Flag(float, "0 is greedy."),
    "top_p": Flag(float, "Keep the likeliest tokens that add up to this probability."),
    "top_k": Flag(int, "Keep this many of the likeliest tokens."),
    "min_p": Flag(float, "Keep tokens at least this likely, relative to the likeliest."),
    "repetition_penalty": Flag(float, "Above 1 discourages tokens of the prompt and the output."),
    "presence_penalty": Flag(float, "Subtracted from tokens already generated."),
    "frequency_penalty": Flag(float, "Subtracted for each time a token was generated."),
    "seed": Flag(int, "Makes sampling repeatable."),
    "stop": Flag(list[str], "Stop at this text. May be given several times."),
    "ignore_eos": Flag(bool, "Go on past the model's end of text."),
}


def with_flags(**groups: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Add groups of flags to a command. Its parameter of each group's name gets a dict of those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**values: Any) -> None:
            for group, flags in groups.items():
                given = {name: values.pop(name) for name in flags}
                values[group] = {name: value for name, value in given.items() if value not in (None, [])}
            command(**values)

        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        added = [_parameter(name, flag) for flags in groups.values() for name, flag in flags.items()]
        gather.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        gather.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return gather

    return decorate


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    names = [f"--{name.replace('_', '-')}", *flag.aliases] if flag.aliases else []
    option = typer.Option(*names, help=flag.help, parser=flag.parser, metavar=flag.metavar, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[flag.kind | None, option]
    )


def load(model: str, engine: Mapping[str, Any], **fixed: Any) -> RequestFactory:
    return RequestFactory.load(engine_args(model, {**engine, **fixed}))


def engine_args(model: str, engine: Mapping[str, Any]) -> EngineArgs:
    options = dict(engine)
    if options.pop("verbose", False):
        logging.getLogger("hotshoe").setLevel(logging.DEBUG)
    # With no seed of its own, the engine gives another sample each time the command is run.
    options.setdefault("seed", None)
    return EngineArgs(model, **options)
