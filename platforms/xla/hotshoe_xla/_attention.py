"""Attention for prompts and pooling, in tiles, with loops on the device that pass over those that the mask hides.

So its time follows the sequences' own lengths, and not the square of the bucket that they are packed and padded to.
"""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import AttentionSpec, Transfer
from hotshoe.portable import BucketedAttention, StepBuckets
from hotshoe_xla._lowering import custom_op, product

# The peak score of a query that has seen no key yet. Minus infinity would give NaN.
_LOWEST = torch.finfo(torch.float32).min


class XlaAttention(BucketedAttention):
    supported_features = BucketedAttention.supported_features

    def __init__(self, transfer: Transfer, buckets: StepBuckets, tile: int) -> None:
        super().__init__(transfer, buckets)
        self._tile = tile

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
        if query.shape[2] <= self._tile:  # loops would save little, and are slow to compile
            return super().attend(query, key, value, visible, spec)
        mixed: Tensor = _attend_op(query[0], key[0], value[0], visible[0], spec.scale, self._tile)
        return mixed[None]


@partial(jax.jit, static_argnums=(4, 5))  # so that it is traced once for all layers
def _attend(query: Array, key: Array, value: Array, visible: Array, scale: float, tile: int) -> Array:
    """Attend over [heads, tokens, size] arrays where `visible`, [queries, keys], allows."""
    heads, queries, size = query.shape
    kv_heads = len(key)
    group = heads // kv_heads
    masks = _tiles(_tiles(visible, 1, tile), 1, tile)  # [query tiles, key tiles, tile, tile]
    keys = _tiles(key, 1, tile).mT
    values = _tiles(value, 1, tile)

    def attend_tile(inputs: tuple[Array, Array]) -> Array:
        rows, masks = inputs
        needed_so_far = jnp.cumsum(masks.any((1, 2)))

        def add_keys(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index = (needed_so_far <= turn).sum()
            old_peaks, totals, sums = state
            scores = product(rows, keys[index]) * scale
            scores = jnp.where(jnp.tile(masks[index], (group, 1)), scores, -jnp.inf)
            peaks = jnp.maximum(old_peaks, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - peaks)
            decay = jnp.exp(old_peaks - peaks)
            totals = totals * decay + weights.sum(-1, keepdims=True)
            return peaks, totals, sums * decay + product(weights.astype(value.dtype), values[index])

        column = jnp.zeros((*rows.shape[:2], 1))
        start = (column + _LOWEST, column, jnp.zeros(rows.shape))
        _, totals, sums = lax.fori_loop(0, needed_so_far[-1], add_keys, start)
        return jnp.divide(sums, totals)

    # The heads that share a key become extra queries.
    grouped = _tiles(query, 1, tile).reshape(-1, kv_heads, group * tile, size)
    mixed: Array = lax.map(attend_tile, (grouped, masks)).reshape(-1, heads, tile, size)
    return mixed.swapaxes(0, 1).reshape(heads, -1, size)[:, :queries]


def _tiles(x: Array, axis: int, length: int) -> Array:
    """Cut an axis into tiles, which a new first axis counts. The last is filled up with zeros."""
    padding = [(0, -size % length if index == axis else 0) for index, size in enumerate(x.shape)]
    return jnp.moveaxis(jnp.pad(x, padding).reshape(*x.shape[:axis], -1, length, *x.shape[axis + 1 :]), axis, 0)


def _attend_on_host(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, tile: int) -> Tensor:
    """An image encoder is not compiled, and calls the op in torch."""
    operands = (query[None], key[None], value[None], visible)
    return functional.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=True)[0]


_attend_op = custom_op(
    "attend(Tensor query, Tensor key, Tensor value, Tensor visible, float scale, int tile) -> Tensor",
    _attend,
    lambda query, *_: query.new_empty(query.shape),
)
torch.library.register_kernel("hotshoe_xla::attend", "cpu", _attend_on_host)
