"""The YAML file of `hotshoe serve --config`. Its keys and values are read as the flags of the same names would be."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from hotshoe._types import vllm_compat
from hotshoe._types.errors import ConfigurationError, one_line
from hotshoe._util.validation import did_you_mean
from hotshoe.cli import vllm_flags
from hotshoe.cli.flags import Flag

Values = dict[str, Any]


@dataclass(frozen=True)
class _Unquoted:
    """What YAML takes for a number or a switch. An option that is text needs it as it was typed."""

    text: str
    value: bool | int | float

    def __str__(self) -> str:
        return self.text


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

    def unquoted(loader: Loader, node: Any) -> _Unquoted:
        if node.tag.endswith(":int") and re.fullmatch(r"[-+]?[0-9]+", node.value):
            return _Unquoted(node.value, int(node.value))  # a leading zero does not make it octal
        return _Unquoted(node.value, yaml.SafeLoader.yaml_constructors[node.tag](loader, node))

    for tag in ("bool", "int", "float"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", unquoted)
    for tag in ("timestamp", "value"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda loader, node: node.value)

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
    for key, typed in mapping.items():
        spelt = vllm_flags.plain(str(key))
        try:
            value = _meant(typed)
            if spelt.startswith("no_") and isinstance(value, bool):
                spelt = spelt.removeprefix("no_")
                value = typed = not value
            if spelt == "api_key" and value in (None, []):
                raise ValueError("it is empty, which would leave the server open")
            if spelt in names:
                if spelt == "hf_token" and isinstance(value, bool):  # whether to use the one that is logged in
                    values[spelt] = value
                elif value is not None:
                    values[names[spelt]] = _value(flags[names[spelt]], typed)
            elif spelt in vllm_compat.ENGINE:
                vllm_flags.refuse_unless_idle(spelt, value)
            else:
                raise ValueError(f"there is no such option{did_you_mean(spelt, names)}")
        except (typer.BadParameter, ValueError, TypeError, RecursionError) as error:
            raise ConfigurationError(f"{where}: {key}: {error}") from None
    return values


def _meant(typed: Any) -> Any:
    if isinstance(typed, dict):
        return {_meant(key): _meant(value) for key, value in typed.items()}
    if isinstance(typed, list):
        return [_meant(each) for each in typed]
    return typed.value if isinstance(typed, _Unquoted) else typed


def _value(flag: Flag, typed: Any) -> Any:
    if flag.kind == list[str]:
        listed = typed if isinstance(typed, list) else [typed]
        return [_text(each) for each in listed]
    if flag.kind is str:
        return _text(typed)
    value = _meant(typed)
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


def _text(typed: Any) -> str:
    if not isinstance(typed, str | _Unquoted):
        raise ValueError(f"it must be text, and YAML reads it as {_meant(typed)!r}; put it in quotes")
    return str(typed)
