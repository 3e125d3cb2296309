"""config.json and generation_config.json: which model file runs a checkpoint, and for what task."""

import copy
import inspect
import logging
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, HotshoeError, ModelLoadError, one_line
from hotshoe.checkpoint.generation_config import sampling_defaults
from hotshoe.checkpoint.source import ModelSource
from hotshoe.layers import Model, ModelContext
from hotshoe.plugin import ModelSpec, Task, WeightFormat, WeightFormatSpec

# Some quantisers leave config.json alone, write a file of their own, and may not name their method in it.
_QUANTISERS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_TELLTALE_KEYS = {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes", "quant_algo": "modelopt"}
# Switches in config.json, and how the names of the tensors that each one stands for end.
_BIAS_SWITCHES = {
    "attention_bias": (
        "self_attn.q_proj.bias",
        "self_attn.k_proj.bias",
        "self_attn.v_proj.bias",
        "self_attn.o_proj.bias",
    ),
    "mlp_bias": ("mlp.gate_proj.bias", "mlp.up_proj.bias", "mlp.down_proj.bias"),
    "enable_bias": ("self_attn.q_proj.bias", "fc1.bias"),
}

_logger = logging.getLogger("hotshoe")


class ModelConfig:
    """A checkpoint's configuration, with the model, task and weight format that follow from it."""

    def __init__(self, source: ModelSource, args: EngineArgs, plugins: Plugins) -> None:
        stored = source.read_json("config.json")
        if stored is None:
            raise ModelLoadError(f"{source.name} has no config.json, so it is not a transformers checkpoint")
        self._name = source.name
        self._registry = plugins.models
        stored = _with_quantization_config(stored, source)
        self.fields: dict[str, Any] = _with_overrides(stored, args.hf_overrides or {})
        self.spec = _find_model(source.name, self.fields, plugins.models)
        settings = self.fields.get("quantization_config") or {}
        if not isinstance(settings, dict):
            raise ModelLoadError(f"the quantization_config of {source.name} should be a JSON dict, not {settings!r}")
        self._quantization: dict[str, Any] = settings
        self.weight_format = _find_format(source.name, self.quant_method, settings, plugins.formats)
        self.task = _choose_task(self.spec, args, has_modules=(source.folder / "modules.json").is_file())
        read_as = {"model_type": self.spec.config_type} if self.spec.config_type else {}
        self.transformers = _transformers_config(source.name, {**self.fields, **read_as})
        self._generation = source.read_json("generation_config.json") or {}
        self._warn_of_own_attention()

    @property
    def quant_method(self) -> str | None:
        """How the config says that the weights are quantised, or None if it does not.

        The first saves of bitsandbytes and ModelOpt name no method.
        """
        if not self._quantization:
            return None
        implied = next((method for key, method in _TELLTALE_KEYS.items() if key in self._quantization), "unnamed")
        return str(self._quantization.get("quant_method") or implied).lower()

    @property
    def stated_bits(self) -> int:
        """The config's word for the width of its quantised weights. Only the tensors can confirm it."""
        settings = self._quantization
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        stated = [settings.get("bits"), settings.get("w_bit"), *(group.get("num_bits") for group in groups)]
        nested = settings.get("quantization")  # as in hf_quant_config.json
        algorithm = (nested if isinstance(nested, dict) else settings).get("quant_algo") or self.quant_method
        implied = 4 if settings.get("load_in_4bit") or "fp4" in str(algorithm).lower() else 8
        bits: int = max(filter(None, stated), default=implied)
        return bits

    def build(self, context: ModelContext) -> Model:
        """Construct the model, without weights."""
        try:
            model: Model = pkgutil.resolve_name(self.spec.model)(self.transformers, context)
        except HotshoeError as error:
            if self.spec.fallback and isinstance(error, ModelLoadError):
                why = f", and the fallback cannot run it: {error}"
                raise _not_implemented(self._name, self.fields, self._registry, why) from error
            raise
        except Exception as error:
            raise ModelLoadError(f"{self._name} cannot be built from its config.json: {one_line(error)}") from error
        return model

    def reconcile_biases(self, tensor_names: Collection[str]) -> bool:
        """Turn on or off the biases that the tensors contradict the config about. If any, the model must be rebuilt.

        A checkpoint with some of a kind of bias and not the others is broken, and the loader names what it lacks.
        """
        config = self.transformers
        changed = False
        if config.get_text_config() is not config:
            return False  # the names below would match an image tower's biases too
        if any(name.endswith(".qweight") for name in tensor_names):
            return False  # GPTQ writes biases of zeros where the model has none, and the loader drops those
        for switch, endings in _BIAS_SWITCHES.items():
            # Only for a switch that the architecture knows, of layers that the checkpoint has under these names.
            weight = endings[0].replace(".bias", ".")
            is_known = switch in inspect.signature(type(config)).parameters
            if not is_known or not any(weight in name for name in tensor_names):
                continue
            stored = any(name.endswith(endings) for name in tensor_names)
            if stored != bool(getattr(config, switch)):
                stated, verb = ("false", "has") if stored else ("true", "lacks")
                _logger.warning(
                    "config.json of %s says %s=%s, but the checkpoint %s those biases; following the tensors",
                    self._name,
                    switch,
                    stated,
                    verb,
                )
                setattr(config, switch, stored)
                changed = True
        return changed

    def eos_token_ids(self) -> set[int]:
        """Collect every id that either file declares; chat models often end a turn with one that the other lacks."""
        token_ids: set[int] = set()
        text = self.fields.get("text_config")
        for fields in (self.fields, text if isinstance(text, dict) else {}, self._generation):
            declared = fields.get("eos_token_id")
            if not isinstance(declared, list):
                declared = [declared]
            token_ids.update(each for each in declared if type(each) is int)
        return token_ids

    def sampling_defaults(self) -> dict[str, Any]:
        """Return what the model's authors recommend, as arguments for `SamplingParams`."""
        return sampling_defaults(self._name, self._generation)

    def _warn_of_own_attention(self) -> None:
        """Warn if the checkpoint's own code, which is never run, may attend in both directions.

        Some embedding models, such as early revisions of gte-Qwen2, are bidirectional in their own code alone.
        """
        own_code = (self.fields.get("auto_map") or {}).get("AutoModel")
        is_decoder = hasattr(self.transformers, "rope_parameters")
        if own_code and is_decoder and self.task != "generate" and "is_causal" not in self.fields:
            _logger.warning(
                "%s has its own code (%s), which is never run, and its config.json does not say whether that attends "
                "in both directions. If it does, give hf_overrides={'is_causal': False}; True silences this",
                self._name,
                own_code,
            )


def _with_quantization_config(stored: dict[str, Any], source: ModelSource) -> dict[str, Any]:
    if stored.get("quantization_config"):
        return stored
    text = stored.get("text_config")
    in_wrapper = text.get("quantization_config") if isinstance(text, dict) else None
    if settings := stored.get("compression_config") or in_wrapper:
        return {**stored, "quantization_config": settings}
    for file, method in _QUANTISERS_FILES.items():
        if settings := source.read_json(file):
            return {**stored, "quantization_config": {"quant_method": method, **settings}}
    return stored


def _with_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `hf_overrides` to the stored fields.

    RoPE has an old and a new spelling. An override in one must not hide, or be hidden by, the other.
    """
    fields = {**stored, **overrides}
    if isinstance(stored.get("text_config"), dict) and isinstance(overrides.get("text_config"), dict):
        fields["text_config"] = _with_overrides(stored["text_config"], overrides["text_config"])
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
    model_type = str(fields.get("model_type"))
    for architecture in map(str, architectures):
        if architecture in registry and not _is_borrowed(architecture, model_type):
            return registry[architecture]
    task = _usual_task(str(architectures[0]), model_type)
    for spec in reversed(list(registry.values())):  # another package's before ours
        if spec.fallback and task in spec.tasks:
            return spec
    raise _not_implemented(name, fields, registry)


def _is_borrowed(architecture: str, model_type: str) -> bool:
    """Whether transformers runs another family by this class and renames its tensors, as it does EXAONE by Llama's."""
    if architecture.lower().startswith(model_type.replace("_", "").replace("-", "")):
        return False  # without the imports below, which are slow
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    is_its_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type) == architecture
    return is_its_class and get_checkpoint_conversion_mapping(model_type) is not None


def _usual_task(architecture: str, model_type: str) -> Task:
    """Say which fallback an architecture needs. An encoder is a family that transformers can fill masks with."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if architecture.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return "classify"
    is_bare = architecture.endswith(("Model", "ForMaskedLM")) and not architecture.endswith("LMHeadModel")
    return "embed" if is_bare and model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES else "generate"


def _not_implemented(
    name: str, fields: Mapping[str, Any], registry: Mapping[str, ModelSpec], why: str = ""
) -> ModelLoadError:
    families: dict[str, str] = {}
    for spec in registry.values():
        if not spec.fallback:
            families.setdefault(spec.model, spec.architecture)
    return ModelLoadError(
        f"{name} is a {fields['architectures'][0]}, which no plugin implements{why}. "
        f"Plugins implement the families of {', '.join(sorted(families.values()))}"
    )


def _find_format(
    name: str, method: str | None, settings: Mapping[str, Any], registry: Mapping[str, WeightFormatSpec]
) -> WeightFormat | None:
    if method is None:
        return None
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
    """Return transformers' config object, which fills in defaults and translates old spellings.

    A checkpoint's own code is never run.
    """
    from transformers import CONFIG_MAPPING, PretrainedConfig

    try:
        # The mapping is lazy, and its `get` finds nothing.
        known = fields.get("model_type") in CONFIG_MAPPING
        config_class = CONFIG_MAPPING[fields["model_type"]] if known else PretrainedConfig
        return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(dict(fields))))
    except Exception as error:
        raise ModelLoadError(f"config.json of {name} is not valid: {one_line(error)}") from error
