"""Checks for the values that users pass, with messages that name the field."""

import difflib
import functools
import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from hotshoe._types.errors import HotshoeError

ClassT = TypeVar("ClassT", bound=type)
MakeError = Callable[[str, str], HotshoeError]
Unsupported = Mapping[str, tuple[Any, ...]]
"""Options that are refused, each with the values at which it would do nothing."""


class Fields:
    """Checks the fields of one object, and stores each back as a plain Python value."""

    def __init__(self, owner: object, error: MakeError) -> None:
        self._owner = owner
        self._error = error

    def value(self, name: str) -> Any:
        return getattr(self._owner, name)

    def refuse(self, name: str, expected: str, value: object) -> HotshoeError:
        return self._error(f"{name} must be {expected}, not {reprlib.repr(value)}", name)

    def integer(self, name: str, low: int, high: int | None = None, *, optional: bool = False) -> None:
        value = self.value(name)
        if value is None and optional:
            return
        if not is_integer(value) or value < low or (high is not None and value > high):
            span = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise self.refuse(name, f"a whole number {span}", value)
        self.store(name, int(value))

    def real(self, name: str, low: float, high: float, *, above_low: bool = False, optional: bool = False) -> None:
        value = self.value(name)
        if value is None and optional:
            return
        if not is_real(value) or not low <= value <= high or (above_low and value == low):
            span = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
            raise self.refuse(name, f"a number {span}", value)
        self.store(name, float(value))

    def flag(self, *names: str, optional: bool = False) -> None:
        for name in names:
            self.instance(name, bool, "True or False", optional=optional)

    def instance(self, name: str, kind: Any, expected: str, *, optional: bool = False) -> None:
        value = self.value(name)
        if not isinstance(value, kind) and not (optional and value is None):
            raise self.refuse(name, expected, value)

    def choice(self, name: str, choices: Collection[str]) -> None:
        value = self.value(name)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(name, f"one of {', '.join(choices)}", value)

    def store(self, name: str, value: object) -> None:
        object.__setattr__(self._owner, name, value)


def is_integer(value: object) -> bool:
    # Asking an abstract class is slow, and a request may list half a million numbers.
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def is_real(value: Any) -> bool:
    if type(value) is float:
        return not math.isnan(value)
    if is_integer(value):  # which may be too large for isnan
        return True
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value)


def refuse_options(
    given: Mapping[str, Any], known: Collection[str], unsupported: Unsupported, error: MakeError
) -> None:
    """Refuse each keyword outside `known` by name, unless it is None, empty, or idle by `unsupported`."""
    for name, value in given.items():
        if name in known:
            continue
        if name not in unsupported:
            raise error(f"there is no option {name!r}{did_you_mean(name, known)}", name)
        if not does_nothing(value, unsupported[name]):
            raise error(f"{name}={reprlib.repr(value)} is not supported", name)


def does_nothing(value: object, idle: tuple[Any, ...]) -> bool:
    """Say whether a refused option's value is None, empty or one of `idle`. A list has a value for each prompt."""
    if isinstance(value, dict):
        return not value
    if isinstance(value, list | tuple):
        return all(does_nothing(each, idle) for each in value)
    return value is None or (isinstance(value, str | int | float) and value in idle)


def refusing(unsupported: Unsupported, error: MakeError) -> Callable[[ClassT], ClassT]:
    """Make a dataclass's constructor apply `refuse_options`."""

    def decorate(cls: Any) -> Any:
        construct = cls.__init__
        known = tuple(cls.__dataclass_fields__)

        @functools.wraps(construct)
        def checked(self: object, /, *args: Any, **given: Any) -> None:
            refuse_options(given, known, unsupported, error)
            construct(self, *args, **{name: value for name, value in given.items() if name in known})

        cls.__init__ = checked
        return cls

    return decorate


def did_you_mean(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1, cutoff=0.75)
    return f" (did you mean {close[0]!r}?)" if close else ""
