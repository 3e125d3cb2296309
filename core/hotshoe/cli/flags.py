"""Makes command-line flags from declared options, and adds them to a command."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import typer

from hotshoe._types import options
from hotshoe._types.options import FlagGroup, Option
from hotshoe._util.units import format_size

Command = Callable[..., None]


class Flag(NamedTuple):
    """How one flag, and the config file's key of the same name, is read."""

    kind: Any
    """bool, int, float, str, list[str], or object for JSON."""
    help: str
    parser: Callable[[str], Any] | None = None
    metavar: str | None = None
    aliases: tuple[str, ...] = ()


def flags_of(cls: type, group: FlagGroup = "common", *, show_defaults: bool = True) -> dict[str, Flag]:
    """Return the flags of the options that `cls` declares in one group."""
    return {
        name: _flag(declared, show_defaults)
        for name, declared in options.options_of(cls).items()
        if declared.flag == group
    }


def _flag(declared: Option, show_default: bool) -> Flag:
    text = declared.help
    if isinstance(declared.kind, options.Choice):
        text += f" One of {', '.join(declared.kind.choices)}."
    if show_default and declared.default:
        text += f" Default: {_shown_default(declared)}."

    match declared.kind:
        case options.SizeOrAuto():
            flag = Flag(int, text, _parse_size_or_auto, "SIZE")
        case options.Size():
            flag = Flag(int, text, parse_size, "SIZE")
        case options.Integer():
            flag = Flag(int, text)
        case options.Real():
            flag = Flag(float, text)
        case options.Switch():
            flag = Flag(bool, text)
        case options.Text():
            flag = Flag(str, text)
        case options.Strings():
            flag = Flag(list[str], text)
        case options.JsonObject():
            flag = Flag(object, text, _parse_object, "JSON")
        case kind:
            raise TypeError(f"an option of kind {type(kind).__name__} cannot be a flag; declare it with flag=None")
    return flag._replace(aliases=declared.aliases)


def _shown_default(declared: Option) -> str:
    if isinstance(declared.kind, options.Switch):
        return "on"
    if isinstance(declared.kind, options.Size):
        return format_size(declared.default)
    return str(declared.default)


def parse_size(text: str) -> int:
    """As in vLLM, k, m and g are powers of 1000 and K, M and G of 1024; KB and KiB mean what they say."""
    match = re.fullmatch(r"(-?\d{1,18}(?:\.\d+)?)\s*(?:([kmg])(i?b)?)?", text.strip(), re.IGNORECASE)
    if not match or (not match[2] and "." in match[1]):
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 4K or 256MiB")
    number, prefix, suffix = match.groups()
    if not prefix:
        return int(number)
    is_binary = suffix.lower() == "ib" if suffix else prefix.isupper()
    base = 1024 if is_binary else 1000
    power = "kmg".index(prefix.lower()) + 1
    return int(float(number) * base**power)


def _parse_size_or_auto(text: str) -> int:
    return -1 if text == "auto" else parse_size(text)


def _parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise typer.BadParameter('it must be a JSON object, such as {"name": 1}')
    return value


def with_flags(**groups: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Add groups of flags to a command. Its parameter of each group's name gets a dict of those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**values: Any) -> None:
            for group, flags in groups.items():
                given = {name: values.pop(name) for name in flags}
                values[group] = {name: value for name, value in given.items() if value not in (None, [])}
            command(**values)

        # Typer finds a command's flags in its signature.
        own = [
            each for each in inspect.signature(command, eval_str=True).parameters.values() if each.name not in groups
        ]
        added = [_parameter(name, flag) for flags in groups.values() for name, flag in flags.items()]
        gather.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        gather.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return gather

    return decorate


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    dashed = name.replace("_", "-")
    spelling = f"--{dashed}/--no-{dashed}" if flag.kind is bool else f"--{dashed}"
    option = typer.Option(
        spelling, *flag.aliases, help=flag.help, parser=flag.parser, metavar=flag.metavar, show_default=False
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[flag.kind | None, option]
    )
