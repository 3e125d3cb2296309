"""The YAML file of `hotshoe serve --config`. Its keys and values are read as the flags of the same names would be."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import typer

from hotshoe._types import vllm_compat
from hotshoe._types.errors import ConfigurationError, one_line
from hotshoe._util.validation import did_you_mean
from hotshoe.cli import vllm_flags
from hotshoe.cli.flags import Flag

Values = dict[str, Any]


def read(path: Path, flags: Mapping[str, Flag], only_at_the_top: Collection[str]) -> tuple[Values, list[Values]]:
    """Return the values at the top of the file, and those of each entry in its `models`."""
    top = _load(path)
    if "models" in top and not (isinstance(top["models"], list) and top["models"]):
        raise ConfigurationError(f"in {path}, models must be a list of at least one model")
    entries = []
    for number, listed in enumerate(top.pop("models", []), 1):
        where = f"{path}, model {number}"
        entry = _values(listed if isinstance(listed, dict) else {"model": listed}, flags, where)
        if "model" not in entry:
            raise ConfigurationError(f"{where}: it needs a `model`")
        if misplaced := [name for name in entry if name in only_at_the_top]:
            raise ConfigurationError(f"{where}: {misplaced[0]} is for the whole server, so it belongs at the top")
        entries.append(entry)
    return _values(top, flags, str(path)), entries


def _load(path: Path) -> dict[Any, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            # A forgotten dash would otherwise merge two models into one, silently.
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if repeated := [key for key in keys if keys.count(key) > 1]:
                raise ValueError(f"{repeated[0]} is given twice in the block at line {node.start_mark.line + 1}")
            return super().construct_mapping(node, deep)

    try:
        document = yaml.load(path.read_bytes(), Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigurationError(f"{path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(document, dict | None):
        raise ConfigurationError(f"{path} must map flags to values, as in `port: 8000`")
    return document or {}


def _values(mapping: Mapping[Any, Any], flags: Mapping[str, Flag], where: str) -> Values:
    names = {vllm_flags.plain(alias): name for name, flag in flags.items() for alias in (name, *flag.aliases)}
    values = {}
    for key, value in mapping.items():
        spelt = vllm_flags.plain(str(key))
        if spelt.startswith("no_") and isinstance(value, bool):
            spelt = spelt.removeprefix("no_")
            value = not value
        try:
            if spelt == "api_key" and value in (None, []):
                raise ValueError("it is empty, which would leave the server open")
            if spelt in names:
                if value is not None:
                    values[names[spelt]] = _value(flags[names[spelt]], value)
            elif spelt in vllm_compat.ENGINE:
                vllm_flags.refuse_unless_idle(spelt, value)
            else:
                raise ValueError(f"there is no such option{did_you_mean(spelt, names)}")
        except (typer.BadParameter, ValueError, TypeError) as error:
            raise ConfigurationError(f"{where}: {key}: {error}") from None
    return values


def _value(flag: Flag, value: Any) -> Any:
    if flag.kind == list[str]:
        listed = value if isinstance(value, list) else [value]
        return [_text(each) for each in listed]
    if flag.kind is str:
        return _text(value)
    if flag.kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"it must be true or false, not {value!r}")
        return value
    parse = flag.parser or flag.kind
    if flag.kind is object:
        return parse(value if isinstance(value, str) else json.dumps(value))
    if type(value) not in (str, int, float):
        raise ValueError(f"it must be a number, not {value!r}")
    return parse(str(value))


def _text(value: Any) -> str:
    if type(value) not in (str, int):
        raise ValueError(f"it must be text, and YAML reads it as {value!r}; put it in quotes")
    return str(value)
