"""What a platform declares about itself. Declaring nothing is no way to pass the rest."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import numpy as np
import torch

from hotshoe.conformance._compare import require
from hotshoe.conformance._subject import Check, Subject
from hotshoe.plugin import Task


def platform_checks(subject: Subject) -> Iterator[Check]:
    for name, check in {"capabilities": _capabilities, "memory": _memory, "transfer": _transfer}.items():
        yield Check(f"platform/{name}", partial(check, subject))


def _capabilities(subject: Subject) -> None:
    declared = subject.capabilities
    for name in ("tasks", "dtypes", "block_sizes"):
        require(bool(getattr(declared, name)), f"Capabilities.{name} is empty")
    require(set(declared.tasks) <= set(get_args(Task)), f"Capabilities.tasks {declared.tasks} has an unknown task")
    require("dense" in declared.weights, "Capabilities.weights lacks 'dense'")
    for task in declared.tasks:
        subject.limits("generate" if task == "generate" else "embed")
    if "float32" in declared.dtypes:
        precision = subject.platform.precision("float32")
        is_exact = precision.activations == precision.cache == torch.float32 and precision.weights in (
            None,
            torch.float32,
        )
        require(is_exact, f"Platform.precision('float32') is {precision}, not float32 throughout")


def _memory(subject: Subject) -> None:
    memory = subject.platform.memory()
    require(0 < memory.available <= memory.total, f"Platform.memory has {memory.available} free of {memory.total}")


def _transfer(subject: Subject) -> None:
    transfer = subject.platform.transfer()
    arrays = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in (np.int32, np.int64, np.float32, np.bool_)]
    tensors = [transfer.upload(array) for array in arrays]
    require(
        {each.device.type for each in tensors} == {subject.platform.device.type}, "Transfer.upload missed the device"
    )
    reads = [transfer.download(tensors), transfer.download([tensors[0] + 1])]
    for sent, received in zip(arrays, reads[0](), strict=True):
        same = sent.dtype == received.dtype and np.array_equal(sent, received)
        require(same, f"a {sent.dtype} array came back changed from Transfer.upload and download")
