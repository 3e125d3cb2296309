"""Programs and plugins written against a release must keep working, so the public names are pinned.

To add to them, run `python -m tests.project.test_public_surface`. A line that it would remove or change is a break.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import typer

from hotshoe.cli.app import app
from hotshoe.server.app import build_app
from hotshoe.server.settings import ServerSettings

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ["", ".sampling_params", ".entrypoints.llm", ".plugin", ".portable", ".layers", ".conformance"]


def describe_function(path, function):
    yield f"{path}(){' async' * inspect.iscoroutinefunction(function)}"
    if getattr(function, "__isabstractmethod__", False):
        yield f"{path} must be implemented"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        place = {each.KEYWORD_ONLY: "", each.VAR_KEYWORD: "**"}.get(each.kind, f"{position}:")
        default = "<function>" if inspect.isfunction(each.default) else repr(each.default)
        yield f"{path}({place}{each.name}{'' if each.default is each.empty else f'={default}'})"


def describe_class(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("hotshoe")]
    for base in cls.__mro__[1:]:
        if (base in ours or issubclass(base, Exception)) and not base.__name__.startswith("_"):
            yield f"{path} is a {base.__name__}"
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name}" for member in cls)
        return
    if hasattr(cls, "_fields"):
        yield from describe_function(path, cls)
        return
    if dataclasses.is_dataclass(cls) and any(field.name.startswith("_") for field in dataclasses.fields(cls)):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    elif "__init__" in vars(cls) and not getattr(cls, "_is_protocol", False):
        yield from describe_function(path, cls.__init__)
    for name, member in vars(cls).items():
        if name.startswith("_") and name not in ("__call__", "__enter__", "__aenter__"):
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod):
            yield from describe_function(f"{path}.{name}", getattr(cls, name))
        elif name not in getattr(cls, "__dataclass_fields__", ()):
            yield f"{path}.{name}{' must be implemented' * getattr(member, '__isabstractmethod__', False)}"


def describe_routes():
    api = build_app(ServerSettings(), None, None).openapi()
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            if body := operation.get("requestBody"):
                shape = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                fields = api["components"]["schemas"][shape]["properties"]
                yield from (f"{method.upper()} {path} {field}" for field in fields)


def surface():
    yield from describe_routes()
    described = set()
    for module in (importlib.import_module(f"hotshoe{suffix}") for suffix in MODULES):
        for name in sorted(module.__all__, key=lambda name: getattr(getattr(module, name), "__name__", name) != name):
            path, member = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isclass(member) and member not in described:
                described.add(member)
                yield from describe_class(path, member)
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"$ hotshoe {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def test_the_public_surface_is_as_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - present, "these would break programs that use them"
    assert not present - pinned, "these become public for good; pin them if that is meant"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
