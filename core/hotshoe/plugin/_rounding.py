"""The reference for `Ops.round_groups`."""

import torch
from torch import Tensor

_GROUPS_AT_ONCE = 4096  # their float32 temporaries stay in a core's cache
# Scales are chosen on whole numbers up to this. Their sums are exact in any order, so a kernel can give the same bits.
_UNIT = 4096


def round_groups(groups: Tensor, levels: Tensor | None, peaks: Tensor) -> tuple[Tensor, Tensor]:
    count, size = groups.shape
    scales = torch.empty(count, 1)
    stored = torch.empty(count, size if levels is None else size // 2, dtype=torch.uint8)
    level_of_unit = _nearest(peaks[:, None] / _UNIT * torch.arange(-_UNIT, _UNIT + 1), levels)
    pieces = [each.split(_GROUPS_AT_ONCE) for each in (groups, scales, stored)]
    for part, its_scales, its_bytes in zip(*pieces, strict=True):
        values = part.float()
        its_scales[:] = _best_scales(values, level_of_unit)
        values = values / its_scales
        if levels is None:
            its_bytes.view(torch.int8)[:] = _nearest(values, None)
        else:
            codes = _codes(values, levels)
            its_bytes[:] = codes[:, ::2] | codes[:, 1::2] << 4
    return stored, scales


def _codes(values: Tensor, levels: Tensor) -> Tensor:
    # Levels are whole, so the midpoints between them lie on half steps.
    code_of_step = torch.bucketize(torch.arange(-256, 256) / 2, (levels[1:] + levels[:-1]) / 2).to(torch.uint8)
    steps = values.mul(2).ceil_().nan_to_num_().clamp_(-256, 255).add_(256).int()
    return code_of_step.index_select(0, steps.flatten()).view_as(values)


def _nearest(values: Tensor, levels: Tensor | None) -> Tensor:
    return values.round().clamp_(-128, 127) if levels is None else levels[_codes(values, levels).int()]


def _best_scales(groups: Tensor, level_of_unit: Tensor) -> Tensor:
    """For each peak, fit the scale to the levels that it gives. Keep the first that leaves the least error."""
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    peak.masked_fill_(peak.abs() < 1e-30, 1)
    units = (groups / peak).mul_(_UNIT).round_()
    places = units.nan_to_num().add_(_UNIT).int().flatten()
    all_products = []
    all_squares = []
    for table in level_of_unit:
        levels = table.index_select(0, places).view_as(units)
        all_products.append((levels * units).sum(-1))
        all_squares.append(levels.square_().sum(-1))
    products = torch.stack(all_products, -1)
    squares = torch.stack(all_squares, -1)
    scales = (products / squares.clamp(min=1) * (peak / _UNIT)).bfloat16().float()
    fitted = (scales / peak * _UNIT).double()
    best = scales.gather(-1, (fitted * (fitted * squares - 2 * products)).argmin(-1, keepdim=True))
    return best.masked_fill_(best == 0, 1)
