"""Quantised weights. A format decodes a checkpoint into one of a few canonical kinds, and a device implements those
kinds, so the work is formats plus devices and never formats times devices.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

WeightKind = Literal["dense", "int8", "fp8", "4bit", "packed"]


@dataclass(frozen=True, kw_only=True)
class EightBitWeight:
    """`weight[n, k] = values[n, k] * scales[n // block[0], k // block[1]]`. Blocks at the edges may be partial."""

    values: Tensor
    """[outputs, inputs], int8 or float8_e4m3fn."""
    scales: Tensor
    """float32."""
    block: tuple[int, int]
    """(1, inputs) for one scale per row."""
    permutation: Tensor | None = None
    """As for `FourBitWeight`. A device is never given one: the core puts the inputs in order itself."""
    integer_products: bool = False
    """The user chose speed: a device may round activations to 8 bits, in groups, and multiply integers."""


@dataclass(frozen=True, kw_only=True)
class FourBitWeight:
    """`weight[n, permutation[k]] = level * scales[n, k // group_size]`.

    The level is `table[code]`, or with no table `code - zeros[n, k // group_size]`.
    """

    codes: Tensor
    """uint8 [outputs, inputs / 2]: input k is the low half of byte k // 2 if k is even, else the high half."""
    scales: Tensor
    """float32 [outputs, inputs / group_size]."""
    group_size: int
    """Any divisor of the number of inputs."""
    zeros: Tensor | None = None
    """uint8, shaped like `scales`. Exactly one of this and `table` is set."""
    table: Tensor | None = None
    """float32 [16]."""
    permutation: Tensor | None = None
    """int32 [inputs]; None leaves the inputs in order."""
    integer_products: bool = False
    """As for `EightBitWeight`."""


@dataclass(frozen=True, kw_only=True)
class PackedWeight:
    """`weight[n, k] = level * (scales[n, b] * group_scales[n, g]) + offsets[n, b] * group_offsets[n, g]`, in float32.

    Input k lies in block `b = k // block_size` and in group `g = k // group_size`. The level is `table[code]`, or with
    no table `code - zero`. Group scales and group offsets that are None count as 1, and offsets that are None as 0.
    """

    codes: Tensor
    """uint8 [outputs, inputs * bits / 8], in runs of 32 inputs.

    A run holds the codes' low bits, then any others: planes that are 2, 2 + 1, 4, 4 + 1, 4 + 2 or 8 bits wide. A plane
    of width w has 4w bytes, and input i of the run is in byte `i % 4w`, from bit `i // 4w * w` up.
    """
    bits: int
    """2, 3, 4, 5, 6 or 8."""
    scales: Tensor
    """float16 or bfloat16 [outputs, inputs / block_size]."""
    block_size: int
    """A multiple of 32 that divides the number of inputs."""
    group_size: int
    """16 or 32 if there are `group_scales`, and otherwise `block_size`."""
    zero: int = 0
    table: Tensor | None = None
    """int8 [2 ** bits]."""
    group_scales: Tensor | None = None
    """int8 [outputs, inputs / group_size]."""
    offsets: Tensor | None = None
    """Like `scales`."""
    group_offsets: Tensor | None = None
    """Like `group_scales`. Set if both those and `offsets` are."""
    integer_products: bool = False
    """A device may round activations to 8 bits, in blocks, and multiply integers."""


class WeightFormat(ABC):
    """Reads the linear layers of checkpoints whose `quantization_config` names this format.

    Tensors are keyed by what follows the module's own name, such as "weight" or "weight_scale". Every rank decodes
    a module whole and then cuts it, unless the format is a `ShardableFormat`.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    @abstractmethod
    def needs(self, present: Collection[str]) -> Collection[str] | None:
        """Name all the tensors that a module which has these needs, or return None if it is not quantised.

        The loader reports any that are missing, and any that are left over.
        """

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> EightBitWeight | FourBitWeight:
        """Convert one module's host tensors. `shape` is (outputs, inputs), and the loader checks the result."""
