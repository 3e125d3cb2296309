"""The defaults of `RecurrentOps`, in plain torch. No shape depends on where a step's runs begin and end."""

import torch
from torch import Tensor
from torch.nn import functional

# A scan takes this many rows at once, and holds a state for each of them.
_TILE_ROWS = 32
# Larger inputs count as overflowed, since a tile's products could not hold them.
_LARGEST = 1e15


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, routes: Tensor) -> Tensor:
    sources, offsets, targets = routes.long().unbind(1)
    kept = states.shape[1]
    lags = kept - _count_up(kept + 1, offsets)
    rows = _count_up(x.shape[0], offsets)
    in_run = offsets[:, None] - lags
    from_step = x[(rows[:, None] - lags).clamp(min=0)]
    from_state = states[sources[:, None], (in_run + kept).clamp(max=kept - 1)]
    from_state = from_state.masked_fill((sources == 0)[:, None, None], 0)
    windows = torch.where((in_run >= 0)[..., None], from_step, from_state)
    states.index_copy_(0, targets, windows[:, 1:])
    mixed = (windows.float() * weight.float()).sum(1)
    return (mixed if bias is None else mixed + bias).to(x.dtype)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time_steps: Tensor,
    strengths: Tensor,
    step_bias: Tensor,
    decay_rates: Tensor,
    states: Tensor,
    routes: Tensor,
) -> Tensor:
    query = _unit_length(query.float()) * query.shape[-1] ** -0.5
    key = _unit_length(key.float())
    log_decays = -decay_rates * functional.softplus(time_steps.float() + step_bias)
    return _scan(query, key, value.float(), log_decays, strengths.float().sigmoid(), states, routes).to(value.dtype)


def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time_steps: Tensor,
    step_limits: tuple[float, float],
    step_bias: Tensor,
    decay_rates: Tensor,
    skip: Tensor,
    states: Tensor,
    routes: Tensor,
) -> Tensor:
    steps = functional.softplus(time_steps.float() + step_bias).clamp(*step_limits)
    mixed = _scan(query.float(), key.float(), value * steps[..., None], -decay_rates * steps, None, states, routes)
    return (mixed + skip[:, None] * value).to(value.dtype)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int, gate_first: bool) -> Tensor:
    gate = functional.silu(gate.float())
    groups = (x * gate if gate_first else x.float()).unflatten(-1, (-1, group_size))
    scaled: Tensor = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(-2) * weight
    return (scaled if gate_first else scaled * gate).to(x.dtype)


def workspace_bytes(state_shape: tuple[int, ...], tokens: int) -> int:
    if len(state_shape) == 2:  # a convolution holds a few copies of each row's window
        kept, channels = state_shape
        return 4 * 4 * tokens * (kept + 1) * channels
    heads, key_size, value_size = state_shape
    tile_states = 4 * min(tokens, _TILE_ROWS) * key_size * value_size
    return 4 * heads * (tile_states + 3 * tokens * (key_size + value_size))


def _count_up(count: int, like: Tensor) -> Tensor:
    """Return 0, 1, 2... with ops that need nothing of the host."""
    return like.new_ones(count).cumsum(0) - 1


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    strengths: Tensor | None,
    states: Tensor,
    routes: Tensor,
) -> Tensor:
    """Run the delta rule, or without `strengths` a plain decaying sum, a tile at a time."""
    sharing = value.shape[1] // key.shape[1]
    query, key = (each[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for each in (query, key))
    tiles = []
    for first in range(0, value.shape[0], _TILE_ROWS):
        rows = slice(first, first + _TILE_ROWS)
        tile_strengths = None if strengths is None else strengths[rows]
        tiles.append(
            _scan_tile(query[rows], key[rows], value[rows], log_decays[rows], tile_strengths, states, routes[rows])
        )
    return torch.cat(tiles)


def _scan_tile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    strengths: Tensor | None,
    states: Tensor,
    routes: Tensor,
) -> Tensor:
    """Compute each row's state from the one that its run entered the tile with, and the run's rows since.

    In the subscripts, t is a row, s a row before it, h a head, and k and v are the features of keys and values.
    """
    sources, offsets, targets = routes.long().unbind(1)
    rows = _count_up(value.shape[0], offsets)
    distances = rows[:, None] - rows
    in_run = (distances >= 0) & (distances <= offsets[:, None])

    # A run that began in an earlier tile finds its state in slot 0.
    continues = offsets > rows
    entering = states[sources.masked_fill(continues, 0)]
    entering = entering.masked_fill(((sources == 0) & ~continues)[:, None, None, None], 0)
    entering_decays = torch.where(in_run[..., None], log_decays, 0).sum(1).exp()
    if strengths is not None:
        recalled = entering_decays[..., None] * (key[:, :, None] @ entering)[:, :, 0]
        value = strengths[..., None] * (value - recalled)

    # The products below cover all the runs, and zero times NaN is NaN. So bad rows go in as zeros, and their runs
    # are spoilt afterwards.
    bad = ~(torch.cat((key, value, log_decays[..., None]), dim=-1).abs() < _LARGEST).all(-1)
    key = key.masked_fill(bad[..., None], 0)
    value = value.masked_fill(bad[..., None], 0)
    spoilt = (in_run[..., None] & bad).any(1)

    # Summed for each pair apart: a difference of running totals would lose small decays beside large ones.
    pair_logs = torch.where((in_run & (distances > 0)), log_decays.masked_fill(bad, 0).T[..., None], 0).cumsum(1)
    decays = pair_logs.exp().masked_fill(~in_run, 0)
    if strengths is not None:
        overlaps = torch.einsum("thk,shk->hts", key, key) * decays * strengths.masked_fill(bad, 0).T[..., None]
        value = torch.einsum("hts,shv->thv", _unit_lower_inverse(overlaps, rows), value)

    added = torch.einsum("htsk,shv->thkv", decays[..., None] * key.transpose(0, 1)[:, None], value)
    after = entering * entering_decays.masked_fill(spoilt, torch.nan)[..., None, None] + added
    states.index_copy_(0, targets, after)
    states[0] = after[-1]
    return (query[:, :, None] @ after)[:, :, 0]


def _unit_lower_inverse(matrices: Tensor, rows: Tensor) -> Tensor:
    """Invert the identity plus the part of [heads, rows, rows] below the diagonal, in blocks that double in size."""
    inverse = (rows[:, None] == rows).to(matrices.dtype).expand_as(matrices)
    size = 1
    while size < rows.shape[0]:
        blocks = rows // size
        joining = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ matrices.masked_fill(~joining, 0) @ inverse
        size *= 2
    return inverse
