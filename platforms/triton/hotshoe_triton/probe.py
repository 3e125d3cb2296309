"""Looks for cards without opening one, which would cost memory on it and break a later fork."""

import logging
import os
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from hotshoe.plugin import Availability

Toolkit = Literal["CUDA", "ROCm"]


def probe(
    toolkit: Toolkit, variables: Sequence[str], triton_advice: str, defaults: Mapping[str, str] | None = None
) -> Availability:
    """`variables` are those that hide cards. They may hold UUIDs, so they are quoted and never parsed.

    `defaults` are set in the environment, unless the user has, before the vendor's runtime can read them.
    """
    built_for = _torch_toolkit()
    if built_for != toolkit:
        build = f"built for {built_for}" if built_for else "built without GPU support"
        return Availability(False, f"this torch was {build}; install a {toolkit} build from https://pytorch.org")
    if find_spec("triton") is None:
        return Availability(False, f"triton is not installed; {triton_advice}")

    for name, value in (defaults or {}).items():
        os.environ.setdefault(name, value)

    import torch

    count = torch.cuda.device_count()
    settings = "".join(f", with {name}={os.environ[name]!r}" for name in variables if name in os.environ)
    if not count:
        return Availability(False, f"torch finds no {toolkit} driver or no card{settings}")
    if missing := _missing_for_triton():
        # Otherwise the default device would be the CPU, with no word of the card.
        logging.getLogger("hotshoe").warning("the %s card cannot be used: %s", toolkit, missing)
        return Availability(False, missing)
    return Availability(True, f"{count} {'card' if count == 1 else 'cards'}{settings}")


def _missing_for_triton() -> str | None:
    """Triton builds a Python extension before its first launch, which would be after the model's download."""
    compiler = os.environ.get("CC")
    if compiler and not shutil.which(compiler):
        return f"Triton needs a C compiler, and CC={compiler!r} is not one; unset it, or set it to gcc or clang"
    if not (compiler or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install one (apt install gcc), or name it in CC"
    # Debian's own scheme points into /usr/local, where its headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if not header.is_file():
        version = sysconfig.get_python_version()
        return f"Triton needs Python's headers, and {header} is missing; install them (apt install python{version}-dev)"
    return None


def _torch_toolkit() -> Toolkit | None:
    if "torch" in sys.modules:
        version = vars(sys.modules["torch"].version)
    else:
        # Another plugin, probed after this one, may have to set its environment before torch is imported.
        spec = find_spec("torch")
        version = runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return "ROCm" if version.get("hip") else "CUDA" if version.get("cuda") else None
