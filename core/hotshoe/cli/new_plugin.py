"""`hotshoe new-plugin`: writes the skeleton of a device plugin."""

import re
import shlex
import string
from enum import Enum
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

import hotshoe
from hotshoe._discovery import Plugins
from hotshoe._types.errors import HotshoeError
from hotshoe.plugin import API_VERSION

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "$package/__init__.py",
    "platform.py": "$package/platform.py",
    "test_conformance.py": "tests/test_conformance.py",
}


class _Kind(str, Enum):
    TORCH = "torch"
    COMPILER = "compiler"


def new_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The device's name, as users will type it.")],
    path: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write it. Default: hotshoe-NAME.")] = None,
    kind: Annotated[
        _Kind, typer.Option(help="A torch device, or a chip that takes a graph at fixed shapes.")
    ] = _Kind.TORCH,
) -> None:
    """Write an installable plugin that works at once on the host, to grow into a real device's."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise HotshoeError(f"{name!r} is no device name: use lower-case letters and digits, with - or _ between words")
    if name in ("auto", "models") or any(each.spec for each in Plugins().devices(name)):
        raise HotshoeError(f"the name {name!r} is taken")
    words = re.split(r"[_-]", name)
    values = {
        "name": name,
        "distribution": "-".join(["hotshoe", *words]),
        "package": "_".join(["hotshoe", *words]),
        "Platform": "".join(word.capitalize() for word in words) + "Platform",
        "api_version": API_VERSION,
        "hotshoe_version": hotshoe.__version__,
    }
    folder = path or Path(str(values["distribution"]))
    targets = {template: folder / string.Template(target).substitute(values) for template, target in _FILES.items()}
    if existing := [target for target in targets.values() if target.exists()]:
        raise HotshoeError(f"{existing[0]} exists already; nothing was written")

    for template, target in targets.items():
        if kind is _Kind.COMPILER and template == "platform.py":
            template = "compiler_platform.py"
        text = (resources.files("hotshoe.cli") / "plugin_template" / f"{template}.in").read_text(encoding="utf-8")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(string.Template(text).substitute(values), encoding="utf-8")
    install = f"pip install -e {shlex.quote(str(folder.absolute()))}"
    print(f"Wrote {folder}. Next:\n  {install}\n  hotshoe conformance --device {name}")
