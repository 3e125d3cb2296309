"""MXFP4, as gpt-oss is published."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import BuiltInFormat
from hotshoe.checkpoint.formats._fp4 import MXFP4_GROUP, mxfp4_layout, mxfp4_shard
from hotshoe.plugin import FourBitWeight, StoredModule, WeightLayout, WeightShard


class Mxfp4(BuiltInFormat):
    """Reads a matrix's `blocks`, which have an axis for the bytes of a group, and its `scales`."""

    telltale = "blocks"

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        return ("blocks", "scales") if "blocks" in present or "scales" in present else None

    def inspect(self, module: StoredModule) -> WeightLayout:
        layout = mxfp4_layout(module, "scales")
        module.expect("blocks", [torch.uint8], (*layout.grid, MXFP4_GROUP // 2))
        return layout

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> FourBitWeight:
        return mxfp4_shard(tensors["blocks"].flatten(1), tensors["scales"], shard)
