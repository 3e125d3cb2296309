"""How a checkpoint turns hidden states into embeddings or scores, as its sentence-transformers files declare."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from hotshoe._types.errors import ConfigurationError, ModelLoadError, one_line
from hotshoe._util.validation import Fields
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.source import ModelSource

# In the order in which older saves join their results.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_POOLING_TYPES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean", "MAX": "max"}
_STAGES = ("Dense", "LayerNorm", "Normalize")
_SCORE_ACTIVATIONS = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax"}
_POOLED = "sentence_embedding"


@dataclass(frozen=True)
class Stage:
    """A module that comes after pooling."""

    kind: str
    folder: str
    settings: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class PoolingRules:
    """How a pooling model's inputs are prepared, pooled and finished."""

    modes: tuple[str, ...] = ()
    """Empty for the architecture's own choice."""
    include_prompt: bool = True
    stages: tuple[Stage, ...] = ()
    """A final Normalize is not among them, since a request may turn it off."""
    use_activation: bool = True
    """Whether embeddings are normalised, or logits activated, unless a request says otherwise."""
    class_activation: str = "softmax"
    score_activation: str = "sigmoid"
    max_seq_length: int | None = None
    lower_case: bool = False
    message_format: str | None = None
    """"flat" or "structured", if texts are wrapped in the chat template."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    """Applied after normalising, as sentence-transformers does."""
    dimensions: int | None = None
    """Applied before normalising, for a Matryoshka model."""

    @property
    def per_token(self) -> bool:
        """Whether nothing is pooled, and each token has a result of its own."""
        return self.modes == ("all",)


def read_pooling_rules(source: ModelSource, config: ModelConfig, overrides: Mapping[str, Any] | None) -> PoolingRules:
    try:
        rules = _declared_rules(source, config)
        fields = Fields(rules, lambda message, name: ModelLoadError(f"in {source.name}'s pooling files, {message}"))
        fields.integer("max_seq_length", 1, optional=True)
        fields.integer("truncate_dim", 1, optional=True)
        fields.flag("include_prompt")
    except (AttributeError, TypeError) as error:
        raise ModelLoadError(
            f"the sentence-transformers files of {source.name} are malformed: {one_line(error)}"
        ) from error
    return _with_overrides(rules, overrides or {})


def _declared_rules(source: ModelSource, config: ModelConfig) -> PoolingRules:
    modules = source.read_json("modules.json", list)
    general = source.read_json("config_sentence_transformers.json") or {}
    encoder = _encoder_settings(source)
    chat = (encoder.get("modality_config") or {}).get("message")
    rules = PoolingRules(
        max_seq_length=encoder.get("max_seq_length"),
        message_format=None if chat is None else chat.get("format", "flat"),
        lower_case=bool(encoder.get("do_lower_case")),
        prompts={name: str(text or "") for name, text in (general.get("prompts") or {}).items()},
        default_prompt_name=general.get("default_prompt_name"),
        truncate_dim=general.get("truncate_dim"),
    )
    if rules.default_prompt_name not in (None, *rules.prompts):
        raise ModelLoadError(f"{source.name} has no prompt for its default_prompt_name {rules.default_prompt_name!r}")
    after_encoder = _modules_after_encoder(source, modules or [])
    if config.task == "classify":
        rules = _with_activations(rules, config, general, source.name)
        if str(config.fields["architectures"][0]).endswith("ForTokenClassification"):
            rules = replace(rules, modes=("all",))
    elif after_encoder:
        rules = _with_modules(rules, after_encoder, source.name)
    return rules


def _encoder_settings(source: ModelSource) -> dict[str, Any]:
    # Early saves name the file after their architecture.
    name = min((path.name for path in source.folder.glob("sentence_*_config.json")), default=None)
    settings: dict[str, Any] = source.read_json(name) if name else {}
    outputs = {each.get("method_output_name") for each in (settings.get("modality_config") or {}).values()}
    unsupported = [f"the output {output}" for output in outputs - {"last_hidden_state", "logits"}]
    unsupported += [
        key
        for key, value in settings.items()
        if key.endswith(("_args", "_kwargs")) and set(value or ()) - {"trust_remote_code"}
    ]
    if unsupported:
        raise ModelLoadError(f"{name} of {source.name} asks for {unsupported[0]}, which is not supported")
    return settings


def _modules_after_encoder(source: ModelSource, modules: list[Any]) -> list[Stage]:
    stages = []
    for position, module in enumerate(modules):
        if not isinstance(module, dict) or not isinstance(module.get("type"), str):
            raise ModelLoadError(f"entry {position} in modules.json of {source.name} has no type")
        # The library has moved its classes between packages, so only the first and last part are matched.
        kind = module["type"].rpartition(".")[2]
        folder = str(module.get("path") or "")
        allowed = ("Transformer",) if position == 0 else ("Pooling", "Dropout", *_STAGES)
        if not module["type"].startswith("sentence_transformers.") or kind not in allowed or (position == 0 and folder):
            raise ModelLoadError(
                f"modules.json of {source.name} has {module['type']} as module {position}, which is not supported: "
                f"a Transformer in the top folder may be followed by Pooling, {', '.join(_STAGES)} and Dropout"
            )
        if kind not in ("Transformer", "Dropout"):
            settings = source.read_json(str(PurePosixPath(folder, "config.json")))
            if settings is None and kind != "Normalize":
                raise ModelLoadError(f"{source.name} lacks {folder}/config.json, which its {kind} module needs")
            stages.append(Stage(kind, folder, settings or {}))
    return stages


def _with_modules(rules: PoolingRules, modules: list[Stage], name: str) -> PoolingRules:
    pooling, *stages = modules
    if pooling.kind != "Pooling" or any(stage.kind == "Pooling" for stage in stages):
        raise ModelLoadError(f"modules.json of {name} must have one Pooling module, right after the Transformer")
    for stage in stages:
        if {stage.settings.get(f"module_{end}_name") or _POOLED for end in ("input", "output")} != {_POOLED}:
            raise ModelLoadError(f"the module {stage.folder} of {name} acts on something other than the {_POOLED}")

    declared = pooling.settings.get("pooling_mode")
    if declared is None:
        declared = [mode for mode, flag in _MODE_FLAGS.items() if pooling.settings.get(flag)] or "mean"
    if not isinstance(declared, list) or not declared:
        declared = [declared]
    modes = tuple(map(str, declared))
    flags = [key for key, value in pooling.settings.items() if key.startswith("pooling_mode_") and value]
    unknown = [mode for mode in modes if mode not in _MODE_FLAGS]
    unknown += [flag for flag in flags if flag not in _MODE_FLAGS.values()]
    if unknown:
        raise ModelLoadError(f"{name} declares the pooling mode {unknown[0]!r}; known are {', '.join(_MODE_FLAGS)}")

    normalises = bool(stages) and stages[-1].kind == "Normalize"
    if normalises:
        stages.pop()
    return replace(
        rules,
        modes=modes,
        include_prompt=pooling.settings.get("include_prompt", True),
        stages=tuple(stages),
        use_activation=normalises,
    )


def _with_activations(rules: PoolingRules, config: ModelConfig, general: Mapping[str, Any], name: str) -> PoolingRules:
    by_problem = {"regression": "identity", "multi_label_classification": "sigmoid"}
    default = "sigmoid" if config.transformers.num_labels == 1 else "softmax"
    declared = (
        general.get("activation_fn")
        or (config.fields.get("sentence_transformers") or {}).get("activation_fn")
        or config.fields.get("sbert_ce_default_activation_function")
    )
    if not declared:
        return replace(rules, class_activation=by_problem.get(str(config.fields.get("problem_type")), default))
    activation = _SCORE_ACTIVATIONS.get(str(declared).rpartition(".")[2])
    if activation is None:
        raise ModelLoadError(f"{name} declares the activation {declared}; known are {', '.join(_SCORE_ACTIVATIONS)}")
    return replace(rules, class_activation=activation, score_activation=activation)


def _with_overrides(rules: PoolingRules, overrides: Mapping[str, Any]) -> PoolingRules:
    for key, value in overrides.items():
        if key == "pooling_type" and rules.per_token:
            if value is not None and str(value).upper() != "ALL":
                raise ConfigurationError(f"this model classifies each token, so its pooling_type is ALL, not {value!r}")
        elif key == "pooling_type" and str(value).upper() in _POOLING_TYPES:
            rules = replace(rules, modes=(_POOLING_TYPES[value.upper()],))
        elif key in ("use_activation", "normalize") and isinstance(value, bool):
            rules = replace(rules, use_activation=value)
        elif key == "dimensions" and type(value) is int and value > 0:
            rules = replace(rules, dimensions=value)
        elif value is not None:
            raise ConfigurationError(
                f"pooler_config cannot have {key}={value!r}; it takes pooling_type ({', '.join(_POOLING_TYPES)}), "
                "use_activation (a boolean) and dimensions (a positive number)"
            )
    return rules
