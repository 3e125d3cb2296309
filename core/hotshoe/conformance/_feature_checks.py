"""Each feature, on the parts that an engine would choose for it, and side buffers, on the platform's own runner."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from typing import Any

from hotshoe.conformance import _feature_model
from hotshoe.conformance._attention_checks import cache_group_checks, fp8_cache_checks, method_checks, spec_checks
from hotshoe.conformance._compare import MismatchError
from hotshoe.conformance._engine_checks import Scenarios
from hotshoe.conformance._op_by_op import op_by_op
from hotshoe.conformance._subject import Check, Subject
from hotshoe.engine.features import MissingFeatureError
from hotshoe.layers import Model
from hotshoe.plugin import Feature, ModelSpec, Task

PartChecks = Callable[[Subject, Task], Iterator[tuple[str, Callable[[], None]]]]

# For each feature, a model that needs it, and the checks of the parts that provide it.
FEATURES: dict[Feature, tuple[type[Model], PartChecks]] = {
    "attention_sinks": (_feature_model.WithSinks, partial(method_checks, "with_sinks")),
    "position_bias": (_feature_model.WithPositionBias, partial(method_checks, "with_position_bias")),
    "lookahead": (_feature_model.WithLookahead, partial(method_checks, "with_lookahead")),
    "chunked_attention": (_feature_model.WithChunks, partial(spec_checks, [{"chunk": 7}, {"chunk": 32}])),
    "narrow_values": (_feature_model.WithNarrowValues, partial(spec_checks, [{"value_size": 40}])),
    "latent_attention": (
        _feature_model.WithLatentRows,
        partial(spec_checks, [{"latent": True, "kv_heads": 1, "head_size": 72, "value_size": 48}]),
    ),
    "cache_groups": (_feature_model.WithWindow, cache_group_checks),
    "fp8_cache": (_feature_model.WithWindow, fp8_cache_checks),
}
# The features that an option needs, and no model. They change a model's results, so only their parts are checked.
_OPTIONS: dict[Feature, dict[str, Any]] = {"fp8_cache": {"kv_cache_dtype": "fp8"}}
_TASKS: tuple[Task, ...] = ("generate", "embed")


def feature_checks(subject: Subject) -> Iterator[Check]:
    for task in _TASKS:
        if task not in subject.capabilities.tasks:
            yield Check(f"features/{task}", None, "the platform does not declare this task")
            continue
        yield Check(f"engine/side-buffers/{task}", _whole_model(subject, _feature_model.WithSideBuffer, task))
        recurrent = _feature_model.WithRecurrentState
        yield Check(f"engine/recurrent-state/{task}", _whole_model(subject, recurrent, task))
        if task == "generate":
            yield Check("engine/recurrent-state/speculation", _scenarios(subject, recurrent, task).speculation)
        for feature in FEATURES:
            yield from _checks_of(feature, subject, task)


def _checks_of(feature: Feature, subject: Subject, task: Task) -> Iterator[Check]:
    model, part_checks = FEATURES[feature]
    prefix = f"features/{feature}/{task}"
    if feature in ("cache_groups", "fp8_cache") and task != "generate":
        return
    whole_model = _whole_model(subject, model, task)
    with_model, config = _with_model(subject, model)
    try:
        worker = with_model.worker(config, task, **_OPTIONS.get(feature, {}))
    except MissingFeatureError:
        yield Check(prefix, None, "refused: the plugin lacks it, and the portable parts cannot stand in")
        return
    except MismatchError:  # a broken part, which the check will name when it meets it again
        yield Check(f"{prefix}/model", whole_model)
        return
    if feature == "cache_groups" and not worker.windows.groups:
        yield Check(f"{prefix}/model", whole_model, note="off: every layer holds whole contexts")
        return
    choice = worker.parts
    on_chosen_parts = copy(subject)
    on_chosen_parts.platform = op_by_op(choice.platform)
    provided = "portable" if choice.fallback_notice else "native"
    for name, run in part_checks(on_chosen_parts, task):
        yield Check(f"{prefix}/{name}", run, note=provided)
    if feature not in _OPTIONS:
        yield Check(f"{prefix}/model", whole_model, note=provided)


def _whole_model(subject: Subject, model: type[Model], task: Task) -> Callable[[], None]:
    scenarios = _scenarios(subject, model, task)
    return partial(scenarios.batch if task == "generate" else scenarios.pool, brief=True)


def _scenarios(subject: Subject, model: type[Model], task: Task) -> Scenarios:
    dtypes = subject.capabilities.dtypes
    with_model, config = _with_model(subject, model)
    return Scenarios(with_model, config, task, "float32" if "float32" in dtypes else dtypes[0])


def _with_model(subject: Subject, model: type[Model]) -> tuple[Subject, dict[str, Any]]:
    """Return a subject whose engines know this model, and the config that names it."""
    name = model.__name__
    spec = ModelSpec(architecture=name, model=f"{model.__module__}:{name}", tasks=_TASKS)
    extended = copy(subject)
    extended.plugins = copy(subject.plugins)
    extended.plugins.models = {name: spec}
    return extended, {**_feature_model.CONFIG, "architectures": [name]}
