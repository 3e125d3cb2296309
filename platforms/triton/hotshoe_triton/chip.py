"""What the kernels need to know about a card, and the tile sizes that follow from it.

The sizes are chosen to fit shared memory and registers. None has been timed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from hotshoe.plugin import ConfigurationError

FEW_ROWS = 16
"""The height of a matrix instruction, and so of the tiles for decodes."""

_WIDEST_HEAD_BYTES = 1024


class Tiling(NamedTuple):
    """One program's share of a product: [rows, depth] by [depth, columns]."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        """Return it as the keywords of a launch."""
        return dict(zip(("ROWS", "COLUMNS", "DEPTH", "num_warps", "num_stages"), self, strict=True))


@dataclass(frozen=True, kw_only=True)
class Chip:
    processors: int
    """Multiprocessors or compute units."""
    lanes: int
    """Threads in a warp or wavefront."""
    shared_bytes: int
    """The shared memory that one program may count on."""
    matrix_units: bool
    """Whether Triton has matrix instructions here for 16-bit types."""
    bfloat16: bool
    fp8: torch.dtype | None
    """The e4m3 type that the hardware converts, if any."""

    def warps(self, elements: int) -> int:
        """Size an elementwise program: eight elements a thread, in at most 512 threads."""
        return max(1, min(elements // 8, 512) // self.lanes)

    def attention_tiling(self, head_size: int, dtype: torch.dtype, *, decodes: bool) -> Tiling:
        """Rows are queries, columns are keys, and the depth is the padded head."""
        depth = max(16, power_of_two(head_size))
        head_bytes = depth * dtype.itemsize
        if head_bytes > _WIDEST_HEAD_BYTES:
            most = _WIDEST_HEAD_BYTES // dtype.itemsize
            raise ConfigurationError(f"attention heads of {head_size} features exceed the {most} that fit in {dtype}")
        if not self._has_units(dtype):
            return Tiling(FEW_ROWS, 32 if depth <= 64 else 16, depth, warps=4, stages=1)
        # Two stages of keys and of values lie beside the queries and the scores.
        fitting = self.shared_bytes // (6 * head_bytes)
        keys = 64 if fitting >= 64 else 32 if fitting >= 32 else 16
        rows = FEW_ROWS if decodes or depth > 256 else 64
        return Tiling(rows, keys, depth, self._product_warps(rows), stages=2 if fitting >= 16 else 1)

    def matmul_tiling(self, tokens: int, dtype: torch.dtype) -> Tiling:
        few = tokens <= FEW_ROWS
        if not self._has_units(dtype):
            return Tiling(FEW_ROWS if few else 64, 32, 32, warps=4, stages=2)
        # A few rows only stream the weights, so narrow tiles put more processors to work.
        rows, columns, depth = (FEW_ROWS, 32, 128) if few else (64, 64, 64)
        return Tiling(rows, columns, depth, self._product_warps(rows), stages=2)

    def _has_units(self, dtype: torch.dtype) -> bool:
        # Matrix units would round float32 to TF32. Without them a product is unrolled, and tiles must be small.
        return self.matrix_units and dtype != torch.float32

    def _product_warps(self, rows: int) -> int:
        # A low tile has too few matrix instructions to occupy four wavefronts of 64 lanes.
        return 128 // self.lanes if rows == FEW_ROWS else 4


def power_of_two(size: int) -> int:
    """Round up."""
    return 1 << (size - 1).bit_length()
