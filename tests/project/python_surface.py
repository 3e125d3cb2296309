"""Describes the public Python names and the commands' flags, one fact to a line.

A compatible change only adds lines. What a caller or a subclass must supply is counted, so that more of it changes one.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import sys
import textwrap
import typing

import typer

import hotshoe.plugin
from hotshoe.cli.app import app

MODULES = [
    "",
    ".sampling_params",
    ".entrypoints.llm",
    ".lora.request",
    ".plugin",
    ".portable",
    ".layers",
    ".conformance",
]
PUBLIC_SPECIAL_METHODS = ("__call__", "__enter__", "__aenter__")


def python_surface():
    described = set()
    for module in (importlib.import_module(f"hotshoe{suffix}") for suffix in MODULES):
        # A class is described under its own name, not under an alias.
        for name in sorted(module.__all__, key=lambda name: getattr(getattr(module, name), "__name__", name) != name):
            path, member = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if id(member) not in described:
                described.add(id(member))
                yield from describe(path, member)
    for name, command in typer.main.get_command(app).commands.items():
        # Every count that is enough, so that an argument may become optional but never required.
        required = sum(parameter.required for parameter in command.params)
        arguments = sum(parameter.param_type_name == "argument" for parameter in command.params)
        yield from (f"$ hotshoe {name} needs {count}" for count in range(required, max(required, arguments) + 1))
        for parameter in command.params:
            yield from (f"$ hotshoe {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def describe(path, member):
    if typing.get_origin(member):
        yield from describe_literals(path, member, hotshoe.plugin.__name__)
    elif inspect.isclass(member):
        yield from describe_class(path, member)
    elif inspect.isfunction(member):
        yield from describe_function(path, member)


def describe_literals(path, annotation, module_name):
    text = str(annotation)
    if isinstance(annotation, str | typing.ForwardRef):
        # It may name types that exist only for the type checker, so it cannot be evaluated. Look its aliases up.
        known = vars(hotshoe.plugin) | vars(sys.modules.get(module_name, hotshoe.plugin))
        text += "".join(str(known[name]) for name in re.findall(r"\w+", text) if typing.get_origin(known.get(name)))
    for values in re.findall(r"Literal\[(.+?)\]", text):
        yield from (f"{path} may be {value!r}" for value in ast.literal_eval(f"[{values}]"))


def describe_function(path, function):
    yield f"{path}() async" if inspect.iscoroutinefunction(function) else f"{path}()"
    if getattr(function, "__isabstractmethod__", False):
        yield f"{path} must be implemented"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{path}() needs {sum(each.default is each.empty for each in named)}"
    for position, each in enumerate(parameters):
        place = {each.KEYWORD_ONLY: "", each.VAR_KEYWORD: "**"}.get(each.kind, f"{position}:")
        default = "<function>" if inspect.isfunction(each.default) else repr(each.default)
        yield f"{path}({place}{each.name}{'' if each.default is each.empty else f'={default}'})"
        yield from describe_literals(f"{path}({each.name})", each.annotation, function.__module__)


def describe_class(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("hotshoe")]
    for base in cls.__mro__[1:]:
        if (base in ours or issubclass(base, Exception)) and not base.__name__.startswith("_"):
            yield f"{path} is a {base.__name__}"
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name}" for member in cls)
    elif hasattr(cls, "_fields"):
        yield f"{path} unpacks into {len(cls._fields)}"
        yield from describe_function(path, cls)
    elif hasattr(cls, "__required_keys__"):
        yield f"{path}() needs {len(cls.__required_keys__)}"
        yield from (f"{path}[{key!r}]" for key in cls.__annotations__)
    else:
        yield from describe_constructor(path, cls)
        yield from describe_members(path, cls)
        for owner in (cls, *(base for base in ours if base.__name__.startswith("_"))):
            # A dataclass's fields show in its constructor.
            names = set(instance_attributes(owner)) - set(getattr(cls, "__dataclass_fields__", ()))
            yield from (f"{path}.{name}" for name in names if not name.startswith("_"))


def describe_constructor(path, cls):
    if dataclasses.is_dataclass(cls) and any(field.name.startswith("_") for field in dataclasses.fields(cls)):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    elif "__init__" in vars(cls) and not getattr(cls, "_is_protocol", False):
        yield from describe_function(path, cls.__init__)


def describe_members(path, cls):
    if not dataclasses.is_dataclass(cls) and not issubclass(cls, Exception):
        yield f"{path} has {len(getattr(cls, '__abstractmethods__', ()))} abstract members"
    for name, member in vars(cls).items():
        if name.startswith("_") and name not in PUBLIC_SPECIAL_METHODS:
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod):
            yield from describe_function(f"{path}.{name}", getattr(cls, name))
        elif isinstance(member, staticmethod):
            yield f"{path}.{name}"
            yield from describe_function(f"{path}.{name}", getattr(cls, name))
        elif getattr(member, "__isabstractmethod__", False):
            yield f"{path}.{name} must be implemented"
        elif name not in getattr(cls, "__dataclass_fields__", ()):
            yield f"{path}.{name}"


def instance_attributes(cls):
    """The names that a class declares, or assigns on `self`."""
    yield from inspect.get_annotations(cls)
    for method in vars(cls).values():
        method = inspect.unwrap(method) if inspect.isfunction(method) else None
        if method and not method.__code__.co_filename.startswith("<"):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_assigned and ast.unparse(node.value) == "self":
                    yield node.attr
