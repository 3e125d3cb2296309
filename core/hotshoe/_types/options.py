"""How an option is declared: once, as a dataclass field with its default, its kind of value and its help text.

    top_k: int = option(0, Integer(-1), "Keep this many of the likeliest tokens.")

The rest follows from that line. `check_options` validates the value, `cli/flags.py` makes the flag and the YAML key,
and `server/routes/schemas.py` makes a sampling option's request field. An option takes None if its annotation does.
"""

import dataclasses
import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, Literal, TypeVar, cast, get_args

from hotshoe._util.validation import Fields, is_integer, is_real

ValueT = TypeVar("ValueT")

FlagGroup = Literal["common", "generation", "pooling", "task", "report"]
"""Which commands have an option's flag.

- common: all that take options of its class.
- generation, pooling: those that can run such a model.
- task: those that leave the task to the user, `serve` and `bench`.
- report: `generate` alone, since it can write JSON.
"""


class Kind(ABC):
    """A kind of value, with its range."""

    @abstractmethod
    def check(self, fields: Fields, name: str) -> None:
        """Refuse a bad value, and store a good one in its plain form."""


@dataclass(frozen=True)
class Integer(Kind):
    low: int
    high: int | None = None

    def check(self, fields: Fields, name: str) -> None:
        fields.integer(name, self.low, self.high)


class Size(Integer):
    """An integer whose flag takes a suffix, as in 4K or 256MiB."""


class SizeOrAuto(Size):
    """A size where -1, or `auto` as a flag, stands for None."""

    def check(self, fields: Fields, name: str) -> None:
        if fields.value(name) == -1:
            fields.store(name, None)
        else:
            super().check(fields, name)


@dataclass(frozen=True)
class Real(Kind):
    low: float
    high: float
    above_low: bool = False

    def check(self, fields: Fields, name: str) -> None:
        fields.real(name, self.low, self.high, above_low=self.above_low)


class Switch(Kind):
    """True or False. Its flag has a `--no-` form."""

    def check(self, fields: Fields, name: str) -> None:
        fields.flag(name)


class Text(Kind):
    def check(self, fields: Fields, name: str) -> None:
        fields.instance(name, str, "a string")


class TextOrPath(Text):
    def check(self, fields: Fields, name: str) -> None:
        if isinstance(value := fields.value(name), os.PathLike):
            fields.store(name, os.fspath(value))
        super().check(fields, name)


class TextOrSwitch(Text):
    """Text, for which a program may also pass True or False."""

    def check(self, fields: Fields, name: str) -> None:
        fields.instance(name, str | bool, "a string")


class Choice(Text):
    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def check(self, fields: Fields, name: str) -> None:
        fields.choice(name, self.choices)


@dataclass(frozen=True)
class Strings(Kind):
    """One string or several, stored as a list. Its flag may be repeated."""

    non_empty: bool = False

    def check(self, fields: Fields, name: str) -> None:
        value = fields.value(name)
        strings = [value] if isinstance(value, str) else value
        is_list = isinstance(strings, list | tuple | set) and all(isinstance(each, str) for each in strings)
        if not is_list or (self.non_empty and not all(strings)):
            one = "a non-empty string" if self.non_empty else "a string"
            raise fields.refuse(name, f"{one} or a list of them", value)
        fields.store(name, list(strings))


class JsonObject(Kind):
    """A mapping. Its flag takes JSON."""

    def check(self, fields: Fields, name: str) -> None:
        fields.instance(name, Mapping, "a dict")


class TokenIds(Kind):
    """Any iterable of token ids, stored as a list. It cannot be a flag."""

    def check(self, fields: Fields, name: str) -> None:
        value = fields.value(name)
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
            raise fields.refuse(name, "a list of token ids", value)
        ids = list(value)
        if not all(is_integer(each) and each >= 0 for each in ids):
            raise fields.refuse(name, "a list of token ids", value)
        fields.store(name, [int(each) for each in ids])


_TOKEN_ID = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True)
class TokenBiases(JsonObject):
    """A number for each of some token ids, clamped to within `limit` of zero."""

    limit: float

    def check(self, fields: Fields, name: str) -> None:
        fields.instance(name, Mapping, "a mapping from token id to bias")
        biases = {}
        for key, bias in fields.value(name).items():
            # JSON has only string keys.
            token_id = int(key) if isinstance(key, str) and _TOKEN_ID.fullmatch(key) else key
            if not is_integer(token_id) or token_id < 0:
                raise fields.refuse(name, "keyed by token ids", key)
            if not is_real(bias):
                raise fields.refuse(name, "a mapping to numbers", bias)
            biases[int(token_id)] = float(max(-self.limit, min(self.limit, bias)))
        fields.store(name, biases)


@dataclass(frozen=True)
class Option:
    """One declaration. `option` describes the fields."""

    default: Any
    kind: Kind
    help: str
    flag: FlagGroup | None
    aliases: tuple[str, ...]
    in_requests: bool
    server_default: bool
    takes_none: bool = False


def option(
    default: ValueT,
    kind: Kind,
    help: str,
    *,
    flag: FlagGroup | None = "common",
    aliases: tuple[str, ...] = (),
    in_requests: bool = True,
    server_default: bool = False,
) -> ValueT:
    """Declare a dataclass field as an option.

    `flag` says which commands have its flag, or None for no flag, and `aliases` are that flag's other spellings.
    The last two are for sampling options: whether an HTTP request has a field of the same name and meaning, and
    whether `--override-generation-config` may set it.
    """
    metadata = {Option: Option(default, kind, help, flag, aliases, in_requests, server_default)}
    if isinstance(default, dict):
        return cast(ValueT, dataclasses.field(default_factory=default.copy, metadata=metadata))
    return dataclasses.field(default=default, metadata=metadata)


@functools.cache
def options_of(cls: type) -> Mapping[str, Option]:
    """Return the options that a dataclass declares, by name and in order."""
    return {
        field.name: dataclasses.replace(field.metadata[Option], takes_none=NoneType in get_args(field.type))
        for field in dataclasses.fields(cls)
        if Option in field.metadata
    }


def check_options(cls: type, fields: Fields) -> None:
    """Check each option that `cls` declares against its kind."""
    for name, declared in options_of(cls).items():
        if fields.value(name) is not None or not declared.takes_none:
            declared.kind.check(fields, name)
