"""Reads a command line written for `vllm serve`: its syntax for lists and JSON, and the flags that we refuse."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hotshoe._types import vllm_compat
from hotshoe._types.errors import ConfigurationError
from hotshoe._util.validation import does_nothing
from hotshoe.cli.flags import Flag

_logger = logging.getLogger("hotshoe")


def plain(flag: str) -> str:
    """Return the name of the option that a flag sets: `--max-model-len` is `max_model_len`."""
    name = flag.lstrip("-").replace("-", "_")
    return vllm_compat.SHORT_FLAGS.get(name, name)


def refuse_unless_idle(name: str, value: object) -> None:
    """Refuse an option of `vllm_compat.ENGINE`, spelt as a flag, unless its value would do nothing."""
    meant = _json_or_text(value) if isinstance(value, str) else value
    if does_nothing(meant, vllm_compat.ENGINE[name]):
        return
    dashed = name.replace("_", "-")
    if value is True:
        shown = f"--{dashed}"
    elif value is False:
        shown = f"--no-{dashed}"
    else:
        shown = f"--{dashed} {value}"
    raise ConfigurationError(f"{shown} is not supported")


def translate(arguments: Sequence[str], flags: Mapping[str, Flag]) -> list[str]:
    """Rewrite `--flag a b` and `--flag.key value` as our parser takes them, and drop or refuse the flags we lack."""
    refused = vllm_compat.ENGINE.keys() - flags.keys()
    refused_switches = {name for name in refused if any(isinstance(idle, bool) for idle in vllm_compat.ENGINE[name])}
    take_values = refused | {name for name, flag in flags.items() if flag.kind is not bool}

    translated: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = list(arguments)
    while rest and rest[0] != "--":
        argument = rest.pop(0)
        if not argument.startswith("-"):
            translated.append(argument)
            continue
        spelt, equals, value = argument.partition("=")
        flag, *keys = spelt.split(".")
        name = plain(flag)
        if (switch := name.removeprefix("no_")) in refused_switches:
            refuse_unless_idle(switch, switch == name)
            continue
        if name not in take_values:
            translated.append(argument)
            continue

        has_value = bool(equals or rest)
        if rest and not equals:
            value = rest.pop(0)
        if name in refused:
            refuse_unless_idle(name, value)
        elif not has_value:
            translated.append(spelt)  # for the parser to report
        elif keys and flags[name].kind is object:
            _assign(objects.setdefault(flag, {}), keys, value)
        elif flags[name].kind == list[str]:
            values = _unpacked(value)
            while not equals and rest and not rest[0].startswith("-"):
                values += _unpacked(rest.pop(0))
            translated += [f"{spelt}={each}" for each in values]
        else:
            translated += [spelt, value]
    translated += [f"{flag}={json.dumps(members)}" for flag, members in objects.items()]
    return translated + rest


def warn_of_variables() -> None:
    for name, instead in vllm_compat.VARIABLES.items():
        if name in os.environ:
            _logger.warning("%s has no effect here; use %s", name, instead)


def _assign(target: dict[str, Any], keys: Sequence[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    target[keys[-1]] = _json_or_text(text)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _unpacked(value: str) -> list[str]:
    """Some of vLLM's lists are written as JSON."""
    with suppress(ValueError, RecursionError):
        if value.startswith('["'):
            return [str(each) for each in json.loads(value)]
    return [value]
