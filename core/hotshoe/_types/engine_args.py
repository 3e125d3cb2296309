"""Per-engine options, with vLLM's names."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from hotshoe._types.errors import ConfigurationError
from hotshoe._types.speculative_config import SpeculativeConfig
from hotshoe._util.validation import Fields, refusing

# vLLM's options that Hotshoe lacks, each with the values besides None at which it would do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "compilation_config": (),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "disable_log_requests": (True,),
    "disable_log_stats": (True,),
    "enable_log_requests": (False,),
    "enable_lora": (False,),
    "kv_cache_dtype": ("auto",),
    "mm_processor_kwargs": (),
    "pipeline_parallel_size": (1,),
    "scheduling_policy": ("fcfs",),
    "skip_tokenizer_init": (False,),
    "tokenizer_mode": ("auto",),
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _configuration_error(message: str, option: str) -> ConfigurationError:
    return ConfigurationError(message)


@refusing(_UNSUPPORTED, _configuration_error)
@dataclass
class EngineArgs:
    """The keyword arguments of `LLM` and `AsyncLLM`. docs/python-api.md describes each."""

    model: str
    _: KW_ONLY
    device: str | None = None
    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    seed: int | None = 0
    enforce_eager: bool = False
    additional_config: Mapping[str, Any] | None = None
    use_tqdm_on_load: bool = True
    speculative_config: Mapping[str, Any] | None = None
    tensor_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    step_timeout: float | None = 300

    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    load_format: str = "auto"
    hf_token: str | bool | None = None
    hf_overrides: Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    generation_config: str = "auto"
    pooler_config: Mapping[str, Any] | None = None
    limit_mm_per_prompt: Mapping[str, int] | None = None
    max_logprobs: int = 20

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    block_size: int | None = None
    swap_space: float = 0
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True

    def __post_init__(self) -> None:
        fields = Fields(self, _configuration_error)
        for name in ("model", "tokenizer", "download_dir", "chat_template"):
            if isinstance(getattr(self, name), os.PathLike):
                fields.store(name, os.fspath(getattr(self, name)))
        if not isinstance(self.model, str) or not self.model.strip():
            raise fields.refuse("model", "a hub name or a folder", self.model)
        for name in ("device", "revision", "tokenizer", "tokenizer_revision", "download_dir", "chat_template"):
            fields.instance(name, str, "a string", optional=True)
        for name in ("additional_config", "hf_overrides", "pooler_config", "speculative_config", "limit_mm_per_prompt"):
            fields.instance(name, Mapping, "a dict", optional=True)
        SpeculativeConfig.parse(self.speculative_config)
        fields.instance("quantization", str, "a string", optional=True)
        fields.instance("hf_token", str | bool, "a string", optional=True)
        fields.flag("enforce_eager", "use_tqdm_on_load", "trust_remote_code")
        for name in ("enable_prefix_caching", "enable_chunked_prefill"):
            fields.flag(name, optional=True)
            fields.store(name, getattr(self, name) is not False)

        fields.choice("runner", ("auto", "generate", "pooling"))
        fields.choice("convert", ("auto", "none", "embed", "classify"))
        fields.choice("task", ("auto", "generate", "embed", "embedding", "classify", "score"))
        fields.choice("load_format", ("auto", "hf", "safetensors", "bitsandbytes", "dummy"))
        if self.distributed_executor_backend is not None:
            fields.choice("distributed_executor_backend", ("uni", "mp", "ray"))
        fields.choice("generation_config", ("auto", "vllm"))
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(dtype, dtype)
        fields.choice("dtype", ("auto", "float32", "float16", "bfloat16"))

        if self.max_model_len == -1:  # vLLM's way to ask for the longest that fits
            self.max_model_len = None
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size"):
            fields.integer(name, 1, 2**31 - 1, optional=True)
        fields.integer("tensor_parallel_size", 1, 1024)
        fields.integer("kv_cache_memory_bytes", 1, optional=True)
        fields.integer("num_gpu_blocks_override", 1, optional=True)
        fields.integer("seed", -(2**63), 2**63 - 1, optional=True)
        fields.integer("max_logprobs", -1)
        fields.real("gpu_memory_utilization", 0, 1, above_low=True, optional=True)
        fields.real("step_timeout", 0, 1e6, above_low=True, optional=True)
        fields.real("swap_space", 0, 1 << 20)
