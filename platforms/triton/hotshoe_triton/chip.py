"""What the kernels need to know about a card, and the tile sizes that follow from it.

The sizes are chosen to fit shared memory and registers. None has been timed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from hotshoe.plugin import AttentionSpec, ConfigurationError

FEW_ROWS = 16
"""The height of a matrix instruction, and so of the tiles for decodes."""
SOME_ROWS = 64
FP8_DEPTH = 128
"""The inputs in a tile of a product on the fp8 units."""

_WIDEST_KEY_BYTES = 1152
_WIDEST_VALUE_BYTES = 1024
_MOST_SPLITS = 8
_LEAST_TURNS_IN_A_SPLIT = 4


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
    """The e4m3 type that the hardware converts and multiplies, if any."""
    stages: int = 2
    """How deep a pipeline of loads pays. Each stage past the second keeps one more tile in flight."""
    shared_operands: bool = False
    """Whether matrix instructions read shared memory themselves, which leaves registers for larger tiles."""

    def warps(self, elements: int) -> int:
        """Size an elementwise program: eight elements a thread, in at most 512 threads."""
        return max(1, min(elements // 8, 512) // self.lanes)

    def attention_tiling(self, spec: AttentionSpec, dtype: torch.dtype, *, decodes: bool) -> Tiling:
        """Rows are queries, columns are keys, and the depth is the first tile of a key's features."""
        depth, rest, value_depth = head_tiles(spec)
        key_bytes, value_bytes = (depth + rest) * dtype.itemsize, value_depth * dtype.itemsize
        if key_bytes > _WIDEST_KEY_BYTES or value_bytes > _WIDEST_VALUE_BYTES:
            raise ConfigurationError(
                f"attention heads of {spec.head_size} features are too wide for a kernel in {dtype}"
            )
        if not self.has_units(dtype):
            rows = FEW_ROWS if depth < 512 else FEW_ROWS // 2  # operands then take 32 bits each in shared memory
            return Tiling(rows, 32 if depth + rest <= 64 else 16, depth, warps=4 if depth < 128 else 8, stages=1)
        if spec.latent and value_depth == depth:
            value_bytes = 0
        rows = FEW_ROWS if decodes or value_depth > 256 else 64
        # Every stage's keys and values lie beside the queries and the scores.
        fitting = (self.shared_bytes - rows * (key_bytes + 256)) // (key_bytes + value_bytes)
        keys = 32 if fitting >= 64 else 16
        if fitting >= 192 and value_depth <= (128 if decodes or self.shared_operands else 64):
            keys = 64
        warps = self._product_warps(rows) * (2 if value_depth > 128 else 1)
        return Tiling(rows, keys, depth, warps, stages=max(1, min(fitting // keys, self.stages, 3)))

    def matmul_tiling(self, tokens: int, dtype: torch.dtype, bytes_per_weight: float, *, packed: bool) -> Tiling:
        """`dtype` is the activations', and uint8 stands for fp8."""
        if not self.has_units(dtype):
            return Tiling(FEW_ROWS if tokens <= FEW_ROWS else 32, 32, 32, warps=4, stages=2)
        if tokens <= SOME_ROWS:
            rows, columns, warps = FEW_ROWS if tokens <= FEW_ROWS else SOME_ROWS, 64, 4
            depth = 64 if packed else 128  # unpacking takes registers
        else:
            rows, columns, depth, warps = 128, 128, FP8_DEPTH if dtype == torch.uint8 else 64, 8
        stage_bytes = depth * (rows * dtype.itemsize + columns * bytes_per_weight)
        widened_bytes = 0 if bytes_per_weight == dtype.itemsize else depth * columns * dtype.itemsize
        stages = int((self.shared_bytes - widened_bytes) // stage_bytes)
        return Tiling(rows, columns, depth, warps, stages=max(1, min(stages, self.stages)))

    def matmul_splits(self, tiles: int, turns: int) -> int:
        """Split a product along its inputs until each processor has two programs, if they keep enough turns."""
        return max(1, min(2 * self.processors // tiles, turns // _LEAST_TURNS_IN_A_SPLIT, _MOST_SPLITS))

    def has_units(self, dtype: torch.dtype) -> bool:
        # Matrix units would round float32 to TF32. Without them a product is unrolled, and tiles must be small.
        return self.matrix_units and dtype != torch.float32

    def _product_warps(self, rows: int) -> int:
        # A low tile has too few matrix instructions to occupy four wavefronts of 64 lanes.
        return 128 // self.lanes if rows == FEW_ROWS else 4


def head_tiles(spec: AttentionSpec) -> tuple[int, int, int]:
    """Return the widths of a key's two tiles, of which the second may be 0, and of a value's one."""
    whole, value_depth = (max(16, power_of_two(size)) for size in (spec.head_size, spec.output_size))
    rest = max(16, power_of_two(max(1, spec.head_size - whole // 2)))
    return (whole // 2, rest, value_depth) if rest < whole // 2 else (whole, 0, value_depth)


def power_of_two(size: int) -> int:
    """Round up."""
    return 1 << (size - 1).bit_length()
