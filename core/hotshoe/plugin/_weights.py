"""Quantised weights. A format decodes a checkpoint into one of two canonical kinds, and a device implements those
kinds, so the work is formats plus devices and never formats times devices.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

WeightKind = Literal["dense", "int8", "fp8", "4bit"]


@dataclass(frozen=True, kw_only=True)
class EightBitWeight:
    """`weight[n, k] = values[n, k] * scales[n // block[0], k // block[1]]`. Blocks at the edges may be partial."""

    values: Tensor
    """[outputs, inputs], int8 or float8_e4m3fn."""
    scales: Tensor
    """float32."""
    block: tuple[int, int]
    """(1, inputs) for one scale per row."""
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


class WeightFormat(ABC):
    """Reads the linear layers of checkpoints whose `quantization_config` names this format.

    Tensors are keyed by what follows the module's own name, such as "weight" or "weight_scale".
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
