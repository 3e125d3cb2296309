"""What `vllm serve`'s command line has and ours lacks: its syntax for lists and JSON, and some flags."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hotshoe._types.errors import ConfigurationError
from hotshoe.cli.options import Flag

_logger = logging.getLogger("hotshoe")

_SHORT_NAMES = {"dp": "data_parallel_size", "cc": "compilation_config"}
# Flags that take a value, each with the values at which it would do nothing.
_LACKING: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["allowed_local_media_path", "compilation_config", "kv_transfer_config", "max_log_len"], ()),
    **dict.fromkeys(["logits_processors", "lora_modules", "max_lora_rank", "max_loras"], ()),
    **dict.fromkeys(["max_seq_len_to_capture", "middleware", "mm_processor_kwargs", "otlp_traces_endpoint"], ()),
    **dict.fromkeys(["reasoning_parser", "ssl_ca_certs", "structured_outputs_config", "tool_parser_plugin"], ()),
    **dict.fromkeys(["api_server_count", "data_parallel_size", "num_scheduler_steps"], ("1",)),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": ("0", "0.0"),
    "guided_decoding_backend": ("auto", "guidance"),
    "kv_cache_dtype": ("auto",),
    "logprobs_mode": ("raw_logprobs",),
    "model_impl": ("auto",),
    "response_role": ("assistant",),
    "scheduling_policy": ("fcfs",),
    "tokenizer_mode": ("auto",),
}
# Switches, each with the position that Hotshoe is always in.
_FIXED = {
    "allow_credentials": False,
    "disable_fastapi_docs": True,
    "disable_frontend_multiprocessing": True,
    "enable_expert_parallel": False,
    "enable_lora": False,
    "enable_sleep_mode": False,
    "skip_tokenizer_init": False,
    "use_v2_block_manager": True,
}
_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "--kv-cache-memory-bytes",
    "VLLM_CPU_OMP_THREADS_BIND": "taskset or a cpuset",
    "VLLM_LOGGING_LEVEL": "--verbose",
    "VLLM_PLUGINS": "--device",
    "VLLM_TARGET_DEVICE": "HOTSHOE_DEVICE",
}


def plain(flag: str) -> str:
    name = flag.lstrip("-").replace("-", "_")
    return _SHORT_NAMES.get(name, name)


def is_idle(name: str, value: object) -> bool:
    """Return True for a flag that we lack, at a value where that makes no difference. At any other, refuse it."""
    if name not in _LACKING and name not in _FIXED:
        return False
    if value is None or value is _FIXED.get(name) or str(value) in _LACKING.get(name, ()):
        return True
    shown = f"--{'no-' * (value is False)}{name.replace('_', '-')}" + ("" if isinstance(value, bool) else f" {value}")
    raise ConfigurationError(f"{shown} is not supported")


def translate(arguments: Sequence[str], flags: Mapping[str, Flag]) -> list[str]:
    """Rewrite `--flag a b` and `--flag.key value` as our parser takes them, and deal with the flags that we lack."""
    translated: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = list(arguments)
    while rest and rest[0] != "--":
        argument = rest.pop(0)
        if not argument.startswith("-"):
            translated.append(argument)
            continue
        spelt, equals, attached = argument.partition("=")
        flag, *keys = spelt.split(".")
        name = plain(flag)
        switch = name.removeprefix("no_")
        if switch in _FIXED and is_idle(switch, switch == name):
            continue
        if name not in _LACKING and (name not in flags or flags[name].kind is bool):
            translated.append(argument)
            continue
        values = [attached] if equals else [rest.pop(0)] if rest else []
        if name in _LACKING:
            is_idle(name, "".join(values))
        elif keys and values and flags[name].kind is object:
            _assign(objects.setdefault(flag, {}), keys, values[0])
        elif values and flags[name].kind == list[str]:
            while not equals and rest and not rest[0].startswith("-"):
                values.append(rest.pop(0))
            translated += [f"{spelt}={each}" for value in values for each in _unpacked(value)]
        else:
            translated += [spelt, *values]
    return [*translated, *(f"{flag}={json.dumps(value)}" for flag, value in objects.items()), *rest]


def warn_of_variables() -> None:
    for name, instead in _VARIABLES.items():
        if name in os.environ:
            _logger.warning("%s has no effect here; use %s", name, instead)


def _assign(target: dict[str, Any], keys: Sequence[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    target[keys[-1]] = text
    with suppress(ValueError, RecursionError):
        target[keys[-1]] = json.loads(text)


def _unpacked(value: str) -> list[str]:
    """Some of vLLM's lists are written as JSON."""
    with suppress(ValueError, RecursionError):
        if value.startswith('["'):
            return [str(each) for each in json.loads(value)]
    return [value]
