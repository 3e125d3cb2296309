"""Looks for cards without opening one, which would cost memory on it and break a later fork."""

import os
import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from hotshoe.plugin import Availability

Toolkit = Literal["CUDA", "ROCm"]


def probe(toolkit: Toolkit, variables: Sequence[str], triton_advice: str) -> Availability:
    """`variables` are those that hide cards. They may hold UUIDs, so they are quoted and never parsed."""
    built_for = _torch_toolkit()
    if built_for != toolkit:
        build = f"built for {built_for}" if built_for else "built without GPU support"
        return Availability(False, f"this torch was {build}; install a {toolkit} build from https://pytorch.org")
    if find_spec("triton") is None:
        return Availability(False, f"triton is not installed; {triton_advice}")

    import torch

    count = torch.cuda.device_count()
    settings = "".join(f", with {name}={os.environ[name]!r}" for name in variables if name in os.environ)
    if not count:
        return Availability(False, f"torch finds no {toolkit} driver or no card{settings}")
    return Availability(True, f"{count} {'card' if count == 1 else 'cards'}{settings}")


def _torch_toolkit() -> Toolkit | None:
    if "torch" in sys.modules:
        version = vars(sys.modules["torch"].version)
    else:
        # Another plugin, probed after this one, may have to set its environment before torch is imported.
        spec = find_spec("torch")
        version = runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return "ROCm" if version.get("hip") else "CUDA" if version.get("cuda") else None
