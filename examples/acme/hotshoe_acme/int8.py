"""A made-up format: `codes` in int8, and each row's largest magnitude in `absmax`."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hotshoe.plugin import EightBitWeight, ShardableFormat, StoredModule, WeightLayout, WeightShard


class AcmeInt8(ShardableFormat):
    def needs(self, present: Collection[str]) -> Collection[str] | None:
        return ("codes", "absmax") if "codes" in present else None

    def layout(self, module: StoredModule) -> WeightLayout:
        outputs, inputs = module.shape
        module.expect("codes", [torch.int8], module.shape)
        module.expect("absmax", [torch.float32], (outputs,))
        return WeightLayout(kind="int8", shape=module.shape, block=(1, inputs))

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight:
        values = tensors["codes"][shard.rows.start : shard.rows.stop, shard.columns.start : shard.columns.stop]
        scales = shard.per_block(tensors["absmax"][:, None]) / 127
        return EightBitWeight(values=values.contiguous(), scales=scales, block=shard.block)
