from typing import Any

import torch
from torch import Tensor

from hotshoe_triton.chip import Chip, power_of_two

_PROGRAM_ELEMENTS = 2048
_FP8_KINDS = {None: "e4m3fn bytes", torch.float8_e4m3fn: "e4m3fn", torch.float8_e4m3fnuz: "e4m3fnuz"}


def launch(kernel: Any, grid: tuple[int, ...], result: Tensor, /, *args: Any, **constants: Any) -> None:
    """Run a kernel on the card that holds `result`. Triton itself would use the thread's current one."""
    with torch.cuda.device_of(result):
        kernel[grid](result, *args, enable_fp_fusion=True, **constants)


def launch_over_rows(
    kernel: Any, chip: Chip, shape: tuple[int, int], *args: Any, whole_rows: bool = False, **constants: Any
) -> None:
    """Cover [rows, width] with an elementwise kernel, which gets the number of rows after `args`."""
    count, width = shape
    columns = power_of_two(width if whole_rows else min(width, _PROGRAM_ELEMENTS))
    rows = max(1, _PROGRAM_ELEMENTS // columns)
    grid = (-(-count // rows), -(-width // columns))
    constants.update(WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=chip.warps(rows * columns))
    launch(kernel, grid, *args, count, **constants)


def packed_rows(x: Tensor) -> Tensor:
    """Kernels take a stride between tokens, and expect each token's features side by side."""
    return x if x.stride(-1) == 1 and (x.ndim == 2 or x.stride(1) == x.shape[2]) else x.contiguous()


def packed_features(x: Tensor) -> Tensor:
    """Attention also takes a stride between heads."""
    return x if x.stride(-1) == 1 else x.contiguous()


def fp8_kind(hardware_type: torch.dtype | None) -> str:
    """Name the way that `kernels.fp8` decodes bytes on a card that converts this type, or none."""
    return _FP8_KINDS[hardware_type]
