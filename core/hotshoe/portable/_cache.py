from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from hotshoe.plugin import AttentionSpec, CacheEngine, CacheSpec, Feature


class PortableCache(CacheEngine):
    """A KV cache of one tensor per layer, blocks first. Override `block_shape` for another layout inside a block."""

    supported_features: tuple[Feature, ...] = ("narrow_values", "latent_attention", "cache_groups", "fp8_cache")

    def __init__(self, spec: CacheSpec) -> None:
        super().__init__(spec)
        self._layers: list[Tensor] = []
        self._storage: list[Tensor] = []
        """The layers themselves, or with cache groups the one tensor that they are views of."""
        self._host_layers: list[Tensor] = []

    def block_shape(self, layer: AttentionSpec) -> tuple[int, ...]:
        """Return the shape of one block of one layer: here each token's key, then its value."""
        if layer.latent:
            return (self.spec.block_size, layer.kv_heads, layer.head_size)
        if layer.output_size < layer.head_size:
            return (self.spec.block_size, layer.kv_heads, layer.head_size + layer.output_size)
        return (self.spec.block_size, 2, layer.kv_heads, layer.head_size)

    def new_storage(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """Allocate the layers on the device. Left unwritten, so host memory is touched only as it is used."""
        return [torch.empty(shape, dtype=self.spec.dtype, device=self.spec.device) for shape in shapes]

    @property
    def block_bytes(self) -> int:
        return self._lay_out_block()[1] * self.spec.dtype.itemsize

    @property
    def layers(self) -> Sequence[Tensor]:
        return self._layers

    def allocate(self, blocks: int, host_blocks: int) -> None:
        self.blocks = blocks
        self._layers = self._storage = []  # free the old storage first
        layer_shapes = [self.block_shape(layer) for layer in self.spec.layers]
        starts, size = self._lay_out_block()
        has_groups = any(layer.cache_group for layer in self.spec.layers)
        shapes = [(size,)] if has_groups else layer_shapes
        self._layers = self._storage = self.new_storage([(blocks + self.spare_blocks, *shape) for shape in shapes])
        if has_groups:
            self._layers = [
                self._storage[0][:, start : start + prod(shape)].view(-1, *shape)
                for start, shape in zip(starts, layer_shapes, strict=True)
            ]
        self._host_layers = [torch.empty((host_blocks, *shape), dtype=self.spec.dtype) for shape in shapes]

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        _move_blocks(self._storage, sources, self._storage, destinations)

    def swap_out(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        _move_blocks(self._storage, blocks, self._host_layers, host_blocks)

    def swap_in(self, host_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        _move_blocks(self._host_layers, host_blocks, self._storage, blocks)

    def _lay_out_block(self) -> tuple[list[int], int]:
        """Return where each layer starts in a block of its cache group, and how many values the largest block has."""
        starts = []
        ends = {0: 0}
        for layer in self.spec.layers:
            starts.append(ends.get(layer.cache_group, 0))
            ends[layer.cache_group] = starts[-1] + prod(self.block_shape(layer))
        return starts, max(ends.values())


def indexable(tensor: Tensor) -> Tensor:
    """View fp8 as bytes, since few devices can index it."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _move_blocks(
    source_layers: Sequence[Tensor], sources: Sequence[int], target_layers: Sequence[Tensor], targets: Sequence[int]
) -> None:
    source_ids = torch.tensor(sources, dtype=torch.long).to(source_layers[0].device)
    target_ids = torch.tensor(targets, dtype=torch.long).to(target_layers[0].device)
    for source, target in zip(source_layers, target_layers, strict=True):
        source, target = indexable(source), indexable(target)
        target.index_copy_(0, target_ids, source.index_select(0, source_ids).to(target.device))
