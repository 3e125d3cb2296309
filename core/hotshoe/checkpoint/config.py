"""config.json and generation_config.json: which model file runs a checkpoint, and for what task."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from hotshoe._discovery import Plugins
from hotshoe._engine_args import EngineArgs
from hotshoe._errors import ConfigurationError, ModelLoadError, one_line
from hotshoe.checkpoint.source import ModelSource
from hotshoe.layers import Model, ModelContext
from hotshoe.plugin import ModelSpec, Task, WeightFormat, WeightFormatSpec

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


class ModelConfig:
    def __init__(self, source: ModelSource, args: EngineArgs, plugins: Plugins) -> None:
        stored = source.read_json("config.json")
        if stored is None:
            raise ModelLoadError(f"{source.name} has no config.json, so it is not a transformers checkpoint")
        self._name = source.name
        self.fields: dict[str, Any] = _with_overrides(stored, args.hf_overrides or {})
        self.spec = _find_model(source.name, self.fields, plugins.models)
        self.weight_format = _find_format(source.name, self.fields.get("quantization_config"), plugins.formats)
        self.task = _choose_task(self.spec, args, has_modules=(source.folder / "modules.json").is_file())
        read_as = {"model_type": self.spec.config_type} if self.spec.config_type else {}
        self.transformers = _transformers_config(source.name, {**self.fields, **read_as})
        self._generation = source.read_json("generation_config.json") or {}

    def build(self, context: ModelContext) -> Model:
        """Construct the model, without weights."""
        try:
            model: Model = pkgutil.resolve_name(self.spec.model)(self.transformers, context)
        except ModelLoadError:
            raise
        except Exception as error:
            raise ModelLoadError(f"{self._name} cannot be built from its config.json: {one_line(error)}") from error
        return model

    def eos_token_ids(self) -> set[int]:
        """Collect every id that either file declares; chat models often end a turn with one that the other lacks."""
        declared = [fields.get("eos_token_id") for fields in (self.fields, self._generation)]
        return {each for ids in declared for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int}

    def sampling_defaults(self) -> dict[str, Any]:
        """Return what the model's authors recommend, as arguments for `SamplingParams`."""
        stated = {name: self._generation[name] for name in _SAMPLING_DEFAULTS if self._generation.get(name) is not None}
        return {"max_tokens" if name == "max_new_tokens" else name: value for name, value in stated.items()}


def _with_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE has an old and a new spelling. An override in one must not hide, or be hidden by, the other."""
    fields = {**stored, **overrides}
    if not overrides.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}:
        return fields

    def rope_of(source: Mapping[str, Any]) -> dict[str, Any]:
        theta = {"rope_theta": source["rope_theta"]} if "rope_theta" in source else {}
        return {**theta, **(source.get("rope_scaling") or source.get("rope_parameters") or {})}

    kept = rope_of(stored)
    if overrides.keys() & {"rope_parameters", "rope_scaling"}:
        kept = {name: value for name, value in kept.items() if name in ("rope_theta", "partial_rotary_factor")}
    others = {name: value for name, value in fields.items() if name not in ("rope_scaling", "rope_theta")}
    return {**others, "rope_parameters": {**kept, **rope_of(overrides)}}


def _find_model(name: str, fields: Mapping[str, Any], registry: Mapping[str, ModelSpec]) -> ModelSpec:
    architectures = fields.get("architectures")
    if not architectures or not isinstance(architectures, list):
        raise ModelLoadError(
            f"config.json of {name} names no architecture; give hf_overrides={{'architectures': [...]}}"
        )
    for architecture in map(str, architectures):
        if architecture in registry:
            return registry[architecture]
    supported = ", ".join(sorted(registry))
    raise ModelLoadError(f"{name} is a {architectures[0]}, which no plugin implements; supported are {supported}")


def _find_format(name: str, settings: object, registry: Mapping[str, WeightFormatSpec]) -> WeightFormat | None:
    if not settings:
        return None
    method = str(settings.get("quant_method", "unnamed") if isinstance(settings, dict) else settings)
    if method not in registry:
        raise ModelLoadError(f"{name} is quantised ({method}), and no plugin reads that weight format")
    try:
        reader: WeightFormat = pkgutil.resolve_name(registry[method].format)(settings)
    except Exception as error:
        raise ModelLoadError(f"the quantization_config of {name} cannot be used: {one_line(error)}") from error
    return reader


def _choose_task(spec: ModelSpec, args: EngineArgs, *, has_modules: bool) -> Task:
    allowed_by_option: dict[str, tuple[Task, ...]] = {
        "generate": ("generate",),
        "pooling": ("embed", "classify"),
        "score": ("embed", "classify"),
        "embed": ("embed",),
        "embedding": ("embed",),
        "classify": ("classify",),
    }
    # An embedding model built on a decoder keeps the decoder's architecture name; only modules.json tells.
    tasks = sorted(spec.tasks, key=lambda task: has_modules and task == "generate")
    for option in ("runner", "convert", "task"):
        value = getattr(args, option)
        remaining = [task for task in tasks if task in allowed_by_option.get(value, tasks)]
        if not remaining:
            can = " or ".join(tasks)
            raise ConfigurationError(
                f"{args.model} ({spec.architecture}) can {can}, which rules out {option}={value!r}"
            )
        tasks = remaining
    return tasks[0]


def _transformers_config(name: str, fields: Mapping[str, Any]) -> Any:
    """Let transformers fill in defaults and translate old spellings. A checkpoint's own code is never run."""
    from transformers import CONFIG_MAPPING, PretrainedConfig

    try:
        # The mapping is lazy, and its `get` finds nothing.
        known = fields.get("model_type") in CONFIG_MAPPING
        return (CONFIG_MAPPING[fields["model_type"]] if known else PretrainedConfig).from_dict(dict(fields))
    except Exception as error:
        raise ModelLoadError(f"config.json of {name} is not valid: {one_line(error)}") from error
