"""bitsandbytes: int8 with a scale for each row, or 4-bit codes into a table (nf4, fp4)."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import FLOATS, ONE_VALUE, BuiltInFormat, with_optional
from hotshoe.checkpoint.formats._unpacking import eight_bit_layout, eight_bit_shard, in_bands, rows_of
from hotshoe.plugin import EightBitWeight, FourBitWeight, StoredModule, WeightLayout, WeightShard

_STATE = "weight.quant_state.bitsandbytes__"
_FOUR_BIT = ("weight.absmax", "weight.quant_map")
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)
_NESTED_BLOCK_SIZE = 256


class BitsAndBytes(BuiltInFormat):
    """Reads checkpoints saved by bitsandbytes."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.telltale = "SCB" if config.get("load_in_8bit") else "weight.absmax"

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        if "SCB" in present:
            return with_optional(present, ("weight", "SCB"), "weight_format")
        if not any(suffix.startswith("weight.") for suffix in present):
            return None
        nested = _NESTED if any(suffix in present for suffix in _NESTED) else ()
        return ("weight", *_FOUR_BIT, *nested, self._state_among(present))

    def inspect(self, module: StoredModule) -> WeightLayout:
        outputs, inputs = module.shape
        if "SCB" in module.headers:
            module.expect("weight", [torch.int8], module.shape)
            module.expect("SCB", FLOATS, (outputs,))
            if "weight_format" in module.headers:
                module.expect("weight_format", [torch.uint8], *ONE_VALUE)
            return eight_bit_layout(torch.int8, module.shape, (1, inputs))

        # For sharded training the bytes may be filed under a wider type.
        storage = module.headers["weight"].dtype
        itemsize = 1 if isinstance(storage, str) else storage.itemsize
        module.expect("weight", (torch.uint8, torch.int8, *FLOATS), (math.ceil(outputs * inputs / 2) // itemsize, 1))
        module.expect("weight.quant_map", [torch.float32], (16,))
        module.expect(self._state_among(module.headers), [torch.uint8])
        counts = {size: math.ceil(outputs * inputs / size) for size in _BLOCK_SIZES}
        size = next((size for size, count in counts.items() if module.expect("weight.absmax") == (count,)), 64)
        nested = module.headers["weight.absmax"].dtype == torch.uint8 or _NESTED[0] in module.headers
        module.expect("weight.absmax", [torch.uint8] if nested else FLOATS, (counts[size],))
        if nested:
            module.expect("weight.nested_absmax", FLOATS, (math.ceil(counts[size] / _NESTED_BLOCK_SIZE),))
            module.expect("weight.nested_quant_map", FLOATS, (256,))
        # Blocks run on from one row into the next, so a group is what divides both.
        return WeightLayout(kind="4bit", shape=module.shape, block=(1, math.gcd(size, inputs)), has_table=True)

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight | FourBitWeight:
        if "SCB" in tensors:
            if "weight_format" in tensors and tensors["weight_format"].item() != 0:
                raise ValueError("its weight_format is a device's tiling, and only rows are supported; save it again")
            weight = eight_bit_shard(tensors["weight"], tensors["SCB"], shard)
            return replace(weight, scales=weight.scales / 127)

        outputs, inputs = shard.layout.shape
        rows = shard.rows
        columns = shard.columns
        name = self._state_among(tensors)
        try:
            state = json.loads(tensors[name].numpy().tobytes())
            shape = tuple(state["shape"])
            size = int(state["blocksize"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"its {name} is damaged") from error
        if shape != shard.layout.shape:
            raise ValueError(f"its {name} gives the shape {list(shape)}, but its config implies {[outputs, inputs]}")
        if size not in _BLOCK_SIZES or math.ceil(outputs * inputs / size) != len(tensors["weight.absmax"]):
            raise ValueError(f"its weight.absmax is not for the blocks of {size} that its {name} gives")

        first_columns = torch.arange(columns.start, columns.stop, shard.block[1])
        blocks = (torch.arange(rows.start, rows.stop)[:, None] * inputs + first_columns) // size
        scales = tensors["weight.absmax"][blocks]
        if _NESTED[0] in tensors:
            outer, table = (tensors[suffix].float() for suffix in _NESTED)
            scales = table[scales.int()] * outer[blocks // state["nested_blocksize"]] + state["nested_offset"]
        stored = tensors["weight"].view(-1).view(torch.uint8).view(outputs, inputs // 2)

        def band(rows: range) -> Tensor:
            high_first = rows_of(stored, rows)[:, columns.start // 2 : columns.stop // 2]
            return high_first >> 4 | high_first << 4

        return FourBitWeight(
            codes=in_bands(rows, len(columns) // 2, band),
            scales=scales.float(),
            group_size=shard.block[1],
            table=tensors["weight.quant_map"].clone(),
        )

    def _state_among(self, present: Collection[str]) -> str:
        declared = f"{_STATE}{self.config.get('bnb_4bit_quant_type', 'nf4')}"
        return next((suffix for suffix in present if suffix.startswith(_STATE)), declared)
