"""Containers: checkpoints that keep their config, tokenizer and weights in a file format of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from torch import Tensor

    from hotshoe.plugin._weights import PackedWeight


@dataclass(frozen=True, kw_only=True)
class ContainedTensor:
    """One tensor of a container, named and arranged as in a transformers checkpoint."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[range], Tensor | PackedWeight]
    """Return some rows, as a matrix: all axes but the last count as rows, and a vector is one row.

    The core asks for no rows to learn the tensor's type, and no file may be read for that.
    """


class Container(ABC):
    """Presents a model's files as the transformers checkpoint that they stand for. The core checks and loads that.

    `files` names one file, or the parts of a split one in order. `open_file` gives a stream that can seek, and that
    may lead to the hub: read no more than is needed. For a file that is damaged or not supported, raise ValueError.
    """

    def __init__(self, files: Sequence[str], open_file: Callable[[str], BinaryIO]) -> None:
        self.files = files
        self.open_file = open_file

    @abstractmethod
    def config(self) -> Mapping[str, Any]:
        """Return the content of config.json."""

    @abstractmethod
    def tokenizer_files(self) -> Mapping[str, Any]:
        """Return the content of tokenizer.json and tokenizer_config.json, by file name."""

    @abstractmethod
    def tensors(self) -> Iterable[ContainedTensor]:
        """List every tensor. Keep those that have no known name, so that the loader reports them."""

    def other_files(self) -> Mapping[str, Any]:
        """Return the content of any other JSON files, such as generation_config.json and modules.json, by path."""
        return {}
