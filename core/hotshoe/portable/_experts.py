"""The reference for routed experts: tokens are grouped by expert into equal tiles, which are multiplied at once.

Every shape follows from the number of tokens alone, and more experts take no more ops.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
from hotshoe.plugin import ExpertsSpec, Ops, StackedExperts
from hotshoe.portable._matrices import PortableMatrix

# Each tile gets a floating-point copy of its expert's weights, so a large layer takes its tiles in several passes.
_WEIGHTS_IN_A_PASS = 1 << 25
_MOST_PASSES = 16
_BYTES_TO_WIDEN_A_WEIGHT = 16


class _Tiling(NamedTuple):
    """Room for any routing. A visit is one token's to one of its experts, and takes a row of a tile."""

    tiles: int
    height: int
    passes: int

    @classmethod
    def of(cls, spec: ExpertsSpec, tokens: int) -> "_Tiling":
        visits = tokens * spec.chosen
        height = ceil_div(visits, spec.count)
        tiles = (visits + min(visits, spec.count) * (height - 1)) // height  # only an expert's last has spare rows
        # By the visits, which are never fewer than the tiles, so that the number of experts plays no part.
        passes = min(ceil_div(visits, _tiles_that_fit(spec)), _MOST_PASSES)
        return cls(tiles, height, min(passes, tiles))


def _tiles_that_fit(spec: ExpertsSpec) -> int:
    return max(1, _WEIGHTS_IN_A_PASS // (spec.up_size * spec.size))


def experts_workspace_bytes(spec: ExpertsSpec, tokens: int) -> int:
    visits = tokens * spec.chosen
    tiles = min(visits, 2 * spec.count)
    tiles_in_a_pass = min(tiles, max(_tiles_that_fit(spec), ceil_div(tiles, _MOST_PASSES)))
    weights = tiles_in_a_pass * spec.up_size * spec.size
    activations = 2 * visits * (3 * spec.size + 3 * spec.up_size)
    return _BYTES_TO_WIDEN_A_WEIGHT * weights + 4 * activations + 24 * visits * spec.count


class _Stack:
    """One projection of every expert."""

    def __init__(self, matrix: PortableMatrix, bias: Tensor | None, outputs: int, device: torch.device) -> None:
        self.matrix = matrix
        self.bias = None if bias is None else bias.to(device, copy=True)
        self.outputs = outputs
        self.rows_of_one = torch.arange(outputs).to(device)

    def linear(self, x: Tensor, experts: Tensor) -> Tensor:
        """Map [tiles, height, inputs] to [tiles, height, outputs], given each tile's expert."""
        rows = experts[:, None] * self.outputs + self.rows_of_one
        product: Tensor = x @ self.matrix.rows(rows.flatten()).unflatten(0, (-1, self.outputs)).mT
        return product if self.bias is None else product + self.bias.index_select(0, experts)[:, None]


class TiledExperts:
    """The function that `PortableOps.routed_experts` returns."""

    def __init__(
        self, spec: ExpertsSpec, weights: StackedExperts, ops: Ops, device: torch.device, activations: torch.dtype
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.counting = torch.arange(2 * spec.count).to(device)  # there are never more tiles
        self.up = _Stack(PortableMatrix(weights.up, device, activations), weights.up_bias, spec.up_size, device)
        self.down = _Stack(PortableMatrix(weights.down, device, activations), weights.down_bias, spec.size, device)

    def __call__(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        spec = self.spec
        tiling = _Tiling.of(spec, x.shape[0])
        rows, experts_of_tiles = self._place_visits(experts.flatten().long(), tiling)
        visits = x[:, None].expand(-1, spec.chosen, -1)
        if spec.scales_input:
            visits = visits * shares[..., None].to(x.dtype)
        tiles = x.new_zeros(tiling.tiles * tiling.height, spec.size).index_copy(0, rows, visits.flatten(0, 1))
        counts = [(tiling.tiles + index) // tiling.passes for index in range(tiling.passes)]
        passes = zip(
            tiles.unflatten(0, (tiling.tiles, tiling.height)).split(counts),
            experts_of_tiles.split(counts),
            strict=True,
        )
        results = torch.cat([self._run_tiles(*each) for each in passes])
        outputs: Tensor = results.flatten(0, 1).index_select(0, rows).unflatten(0, (-1, spec.chosen)).float()
        if not spec.scales_input:
            outputs = outputs * shares[..., None]
        return outputs.sum(1).to(x.dtype)

    def _run_tiles(self, tiles: Tensor, experts: Tensor) -> Tensor:
        inner = self.spec.activate(self.up.linear(tiles, experts).flatten(0, 1), self.ops)
        return self.down.linear(inner.unflatten(0, tiles.shape[:2]), experts)

    def _place_visits(self, experts: Tensor, tiling: _Tiling) -> tuple[Tensor, Tensor]:
        """Return each visit's row among the tiles, and each tile's expert."""
        visits_so_far = (experts == self.counting[: self.spec.count, None]).cumsum(1)
        place_in_line = visits_so_far.gather(0, experts[None])[0] - 1
        tiles_needed = (visits_so_far[:, -1] + tiling.height - 1) // tiling.height
        ends = tiles_needed.cumsum(0)
        rows = (ends - tiles_needed).index_select(0, experts) * tiling.height + place_in_line
        return rows, (self.counting[: tiling.tiles, None] >= ends[:-1]).sum(1)
