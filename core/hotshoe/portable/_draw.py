"""Drawing a token from logits: the arithmetic of `Ops.sample`, which sorts the vocabulary only for top-k and top-p."""

from collections.abc import Callable

import torch
from torch import Tensor


def draw(
    logits: Tensor,
    argmax: Callable[[Tensor], Tensor],
    temperature: Tensor,
    min_p: Tensor,
    uniform: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
) -> Tensor:
    """Do as `Ops.sample` does. Leave out `top_k` and `top_p` if no row uses either."""
    greedy = temperature == 0
    # Unnormalised probabilities: the likeliest token weighs exactly 1.
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature.masked_fill(greedy, 1)[:, None]).exp()
    floor = min_p[:, None]
    if top_k is not None and top_p is not None:
        floor = _raised_floor(weights, floor, top_k, top_p)

    weights = weights.masked_fill(weights < floor, 0)
    cumulative = weights.cumsum(-1)
    # A parallel scan may round upwards across a dropped token, which must still never be drawn.
    reached = (cumulative > uniform[:, None] * cumulative[:, -1:]) & (weights > 0)
    return torch.where(greedy | ~reached.any(-1), argmax(logits), reached.int().argmax(-1).int())


def _raised_floor(weights: Tensor, floor: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the least weight of each row that top-k, and then top-p, keep."""
    ranked = weights.sort(dim=-1, descending=True).values
    floor = torch.maximum(floor, ranked.gather(-1, top_k.long()[:, None] - 1))
    mass = ranked.masked_fill(ranked < floor, 0).cumsum(-1)
    last_needed = (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
    return torch.where(top_p[:, None] < 1, torch.maximum(floor, ranked.gather(-1, last_needed)), floor)
