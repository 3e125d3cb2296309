"""The options of one engine, with vLLM's names."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from hotshoe._types import vllm_compat
from hotshoe._types.errors import ConfigurationError
from hotshoe._types.options import (
    Choice,
    Integer,
    JsonObject,
    Real,
    Size,
    SizeOrAuto,
    Switch,
    Text,
    TextOrPath,
    TextOrSwitch,
    check_options,
    option,
)
from hotshoe._types.speculative_config import SpeculativeConfig
from hotshoe._util.validation import Fields, refusing

_INT32_MAX = 2**31 - 1


def configuration_error(message: str, name: str) -> ConfigurationError:
    return ConfigurationError(message)


@refusing({**vllm_compat.ENGINE, **vllm_compat.ENGINE_SERVING}, configuration_error)
@dataclass
class EngineArgs:
    """The keyword arguments of `LLM` and `AsyncLLM`. docs/python-api.md describes each."""

    model: str
    _: KW_ONLY
    device: str | None = option(None, Text(), "NAME or NAME:INDEX. Default: HOTSHOE_DEVICE, else the best one usable.")
    runner: str = option("auto", Choice("auto", "generate", "pooling"), "How to run the model.", flag="task")
    convert: str = option(
        "auto", Choice("auto", "none", "embed", "classify"), "Adapt the model to another task.", flag="task"
    )
    task: str = option(
        "auto",
        Choice("auto", "generate", "embed", "embedding", "classify", "score"),
        "The older way to say --runner and --convert.",
        flag="task",
    )
    dtype: str = option("auto", Choice("auto", "float32", "float16", "bfloat16"), "The model's precision.")
    quantization: str | None = option(
        None, Text(), "The weights' format. Default: the checkpoint's own.", aliases=("-q",)
    )
    # Commands differ in what `--seed` means, so each has its own.
    seed: int | None = option(0, Integer(-(2**63), 2**63 - 1), "Seeds the requests that bring no seed.", flag=None)
    enforce_eager: bool = option(False, Switch(), "Compile, capture and replay nothing.")
    additional_config: Mapping[str, Any] | None = option(None, JsonObject(), "The platform's own options.")
    use_tqdm_on_load: bool = option(True, Switch(), "Show a progress bar while loading.", flag=None)
    speculative_config: Mapping[str, Any] | None = option(
        None, JsonObject(), "Guess tokens ahead and check them in one step.", flag="generation"
    )
    tensor_parallel_size: int = option(1, Integer(1, 1024), "Split the model over this many devices.", aliases=("-tp",))
    data_parallel_size: int = option(1, Integer(1, 1024), "Run this many replicas of the model.", aliases=("-dp",))
    distributed_executor_backend: str | None = option(None, Choice("uni", "mp", "ray"), "Where the workers run.")
    step_timeout: float | None = option(
        300, Real(0, 1e6, above_low=True), "Seconds after which a step counts as stalled."
    )

    revision: str | None = option(None, Text(), "A branch, tag or commit on the hub.")
    tokenizer: str | None = option(None, TextOrPath(), "Take the tokenizer from another model or folder.")
    tokenizer_revision: str | None = option(None, Text(), "The tokenizer's branch, tag or commit.")
    download_dir: str | None = option(None, TextOrPath(), "Where to keep downloads.")
    load_format: str = option(
        "auto",
        Choice("auto", "hf", "safetensors", "bitsandbytes", "gguf", "dummy"),
        "Which weights to read; dummy gives random ones.",
    )
    hf_token: str | bool | None = option(
        None, TextOrSwitch(), "A token for the hub. Default: HF_TOKEN, or the one that is logged in."
    )
    hf_config_path: str | None = option(None, TextOrPath(), "Take config.json from another model or folder.")
    hf_overrides: Mapping[str, Any] | None = option(None, JsonObject(), "Fields that replace those of config.json.")
    trust_remote_code: bool = option(False, Switch(), "Allow a checkpoint's own tokenizer code to run.")
    chat_template: str | None = option(
        None, TextOrPath(), "A Jinja template, or a file that holds one.", flag="generation"
    )
    allow_control_tokens: bool = option(
        False, Switch(), "Let a user's or a tool's message spell the chat template's own tokens.", flag="generation"
    )
    reasoning_parser: str | None = option(
        None,
        Choice("auto", *vllm_compat.REASONING_PARSERS),
        "How the model marks its reasoning. Chat replies then carry that apart, and a grammar binds only the answer.",
        flag="generation",
    )
    generation_config: str = option(
        "auto", Choice("auto", "vllm"), "The model's sampling defaults apply, unless this is vllm.", flag="generation"
    )
    pooler_config: Mapping[str, Any] | None = option(
        None,
        JsonObject(),
        "Overrides pooling_type, use_activation or dimensions.",
        flag="pooling",
        aliases=("--override-pooler-config",),
    )
    limit_mm_per_prompt: Mapping[str, int] | None = option(
        None, JsonObject(), 'The most images in a prompt, as in {"image": 4}.', flag="generation"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None, JsonObject(), 'Settings of the image processor, as in {"max_pixels": 1000000}.', flag="generation"
    )
    max_logprobs: int = option(
        20, Integer(-1), "The most logprobs that may be asked for; -1 for no limit.", flag="generation"
    )

    enable_lora: bool = option(False, Switch(), "Let requests name LoRA adapters.")
    max_loras: int = option(1, Integer(1, 1024), "The most adapters in one step.")
    max_lora_rank: int = option(16, Integer(1, 4096), "The largest rank of an adapter.")
    max_cpu_loras: int | None = option(
        None,
        Integer(1),
        "How many of the adapters that calls name stay in the host's memory. Default: 16 or max_loras.",
    )

    max_model_len: int | None = option(
        None, SizeOrAuto(1, _INT32_MAX), "The longest sequence. Default: auto, the model's or what fits."
    )
    max_num_seqs: int | None = option(None, Integer(1, _INT32_MAX), "How many sequences run at once.")
    max_num_batched_tokens: int | None = option(None, Size(1, _INT32_MAX), "The token budget of a step.")
    scheduling_policy: str = option(
        "fcfs", Choice("fcfs", "priority"), "With priority, calls may have one, and the lowest number goes first."
    )
    gpu_memory_utilization: float | None = option(
        None,
        Real(0, 1, above_low=True),
        "The share of the device's memory to use.",
        aliases=("--device-memory-utilization",),
    )
    kv_cache_memory_bytes: int | None = option(None, Size(1), "The size of the KV cache.", flag="generation")
    kv_cache_dtype: str = option(
        "auto", Choice("auto", "fp8", "fp8_e4m3"), "fp8 keeps the KV cache in 8 bits, less exactly.", flag="generation"
    )
    num_gpu_blocks_override: int | None = option(
        None, Integer(1), "The size of the KV cache, in blocks.", flag="generation"
    )
    block_size: int | None = option(
        None, Integer(1, _INT32_MAX), "Tokens per KV cache block. Default: the platform's.", flag="generation"
    )
    swap_space: float = option(0, Real(0, 1 << 20), "GiB of host memory for preempted sequences.", flag="generation")
    enable_prefix_caching: bool = option(
        True, Switch(), "Reuse the KV cache between prompts that start alike.", flag="generation"
    )
    enable_chunked_prefill: bool = option(True, Switch(), "Split long prompts over steps.", flag="generation")

    def __post_init__(self) -> None:
        fields = Fields(self, configuration_error)
        if isinstance(self.model, os.PathLike):
            self.model = os.fspath(self.model)
        if not isinstance(self.model, str) or not self.model.strip():
            raise fields.refuse("model", "a hub name or a folder", self.model)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = vllm_compat.DTYPE_NAMES.get(dtype, dtype)
        for name in ("enable_prefix_caching", "enable_chunked_prefill"):
            if fields.value(name) is None:  # vLLM's way to ask for the default
                fields.store(name, True)
        self.scheduling_policy = self.scheduling_policy or "fcfs"
        for name in ("enable_lora", "max_loras", "max_lora_rank"):
            if fields.value(name) in (None, [], {}):
                fields.store(name, getattr(EngineArgs, name))

        check_options(EngineArgs, fields)
        SpeculativeConfig.parse(self.speculative_config)
