"""Weight formats that are checked and sized from a file's headers, and of which each rank decodes only its shard."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from hotshoe._types.errors import ModelLoadError
from hotshoe._util.arithmetic import ceil_div
from hotshoe.plugin._weights import EightBitWeight, FourBitWeight, WeightFormat, WeightKind

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class _Header(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype | str: ...


@dataclass(frozen=True, kw_only=True)
class StoredModule:
    """One quantised layer, as the file's headers describe it. Its values may not have been downloaded yet."""

    origin: str
    """The checkpoint's name, for messages."""
    path: str
    """The module's name in the file."""
    shape: tuple[int, int]
    """The (outputs, inputs) that the model expects."""
    headers: Mapping[str, _Header]
    """The `shape` and `dtype` of each tensor that `needs` named."""

    def expect(self, suffix: str, dtypes: Collection[torch.dtype] = (), *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """Require a tensor, of one of these types and shapes where any are given, and return its shape."""
        if suffix not in self.headers:
            raise ModelLoadError(f"{self.origin} lacks the tensor {self.path}.{suffix}")
        shape = tuple(self.headers[suffix].shape)
        dtype = self.headers[suffix].dtype
        where = f"the tensor {self.path}.{suffix} of {self.origin}"
        if dtypes and dtype not in dtypes:
            raise ModelLoadError(f"{where} is {dtype}, but its format takes {' or '.join(map(str, dtypes))}")
        if shapes and shape not in shapes:
            raise ModelLoadError(f"{where} has shape {list(shape)}, but its config implies {list(shapes[0])}")
        return shape


@dataclass(frozen=True, kw_only=True)
class WeightLayout:
    """What a module decodes to, apart from its values. Memory is planned from this."""

    kind: WeightKind
    """int8, fp8 or 4bit."""
    shape: tuple[int, int]
    block: tuple[int, int]
    """The rows and columns that share a scale. Blocks at the edges may be partial."""
    has_table: bool = False
    permuted: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of the scales."""
        return ceil_div(self.shape[0], self.block[0]), ceil_div(self.shape[1], self.block[1])


@dataclass(frozen=True, kw_only=True)
class WeightShard:
    """The rows and columns of a weight that one rank holds.

    A permuted weight's columns count in their decoded order, and its permutation names inputs of the whole weight.
    """

    layout: WeightLayout
    """Of the whole weight."""
    rows: range
    columns: range
    integer_products: bool = False
    """The user allows them. A format whose levels are whole numbers may pass this on to its weight."""

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale in the shard. A block that its edge passes through is divided."""
        height, width = (
            block if len(span) == size else math.gcd(block, span.start, len(span))
            for block, size, span in zip(self.layout.block, self.layout.shape, (self.rows, self.columns), strict=True)
        )
        if self.layout.kind == "4bit":
            width = math.gcd(width, len(self.columns))
        return height, width

    def per_block(self, values: Tensor) -> Tensor:
        """Given a value for each block of the whole weight, return one for each of the shard's. No other is read."""
        import torch

        height, width = self.block
        rows = torch.arange(self.rows.start, self.rows.stop, height) // self.layout.block[0]
        columns = torch.arange(self.columns.start, self.columns.stop, width) // self.layout.block[1]
        return values[rows[:, None], columns]


class ShardableFormat(WeightFormat):
    """A `WeightFormat` that is checked and sized before the download, and of which a rank decodes only its shard.

    For a variant that is not supported, or values that make no sense, raise ValueError. The loader names the module.
    """

    telltale: str | None = None
    """A tensor that marks a module as quantised. It is asked for where a `weight` is no float and stands alone."""

    @abstractmethod
    def layout(self, module: StoredModule) -> WeightLayout:
        """Check one module's headers, and say what they decode to."""

    @abstractmethod
    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight | FourBitWeight:
        """Convert a shard of one module. The tensors are mapped from their files: only what is touched gets read."""

    def decode(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> EightBitWeight | FourBitWeight:
        layout = self.layout(StoredModule(origin="the checkpoint", path="module", shape=shape, headers=tensors))
        return self.decode_shard(tensors, WeightShard(layout=layout, rows=range(shape[0]), columns=range(shape[1])))
