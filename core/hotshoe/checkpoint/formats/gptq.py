"""GPTQ and AWQ, which use the same names. Their tensors are transposed: inputs or groups first, then outputs."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import (
    FLOATS,
    BuiltInFormat,
    group_block,
    require_option,
    with_optional,
)
from hotshoe.checkpoint.formats._unpacking import (
    bytes_of,
    four_bit_codes,
    in_bands,
    nibbles_of,
    pack,
    per_group,
    rows_of,
    signed_bytes,
    sorted_by_group,
)
from hotshoe.plugin import EightBitWeight, FourBitWeight, StoredModule, WeightLayout, WeightShard

_TENSORS = ("qweight", "qzeros", "scales")
_ONE_IN_EACH_NIBBLE = 0x11111111
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class _Transposed(BuiltInFormat):
    """What the GPTQ and AWQ readers have in common."""

    telltale = "qweight"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        # `dynamic` has other settings for some layers. The tensors show which those are.
        self._settings = [config, *({**config, **other} for other in (config.get("dynamic") or {}).values() if other)]

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        return _TENSORS if any(suffix in present for suffix in _TENSORS) else None

    def _group_size(self, module: StoredModule, declared: Collection[object], bits: int) -> int:
        outputs, inputs = module.shape
        blocks = [group_block(size, inputs) for size in declared]
        _, size = self.block_of(module, (outputs, *module.expect("scales")[:1]), blocks, by_row=True)
        groups = math.ceil(inputs / size)
        module.expect("scales", FLOATS, (groups, outputs))
        module.expect("qzeros", [torch.int32], (groups, math.ceil(outputs * bits / 32)))
        return size


class Gptq(_Transposed):
    """Reads GPTQ checkpoints of 4 or 8 bits."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._variant = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        require_option("checkpoint_format", self._variant, "gptq", "gptq_v2")
        require_option("is_marlin_format", config.get("is_marlin_format"), None, False)
        require_option("pack_dtype", config.get("pack_dtype"), None, "int32")
        # These releases lowered a whole word of zero points at once, so that a zero borrowed from its neighbour.
        writers = str((config.get("meta") or {}).get("quantizer"))
        self._borrows = self._variant == "gptq" and bool(re.search(r"gptqmodel:[0-5]\.", writers))
        for settings in self._settings:
            require_option("bits", settings.get("bits", 4), 4, 8)
            if settings.get("bits") == 8 and not settings.get("sym", True):
                raise ValueError("8-bit weights are supported only with sym=True")

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        needed = super().needs(present)
        return needed and with_optional(present, needed, "g_idx")

    def inspect(self, module: StoredModule) -> WeightLayout:
        outputs, inputs = module.shape
        declared = [settings.get("bits", 4) for settings in self._settings]
        shapes = {bits: (math.ceil(inputs * bits / 32), outputs) for bits in (*declared, 4, 8)}
        stored = module.expect("qweight", [torch.int32], *shapes.values())
        bits = next(bits for bits, shape in shapes.items() if shape == stored)
        if bits not in declared:
            self.believe_tensors(f"says bits={declared[0]}, but there are {bits}-bit layers", module.path)
        size = self._group_size(module, [settings.get("group_size") for settings in self._settings], bits)
        permuted = bool(self.config.get("desc_act")) and not self.config.get("static_groups") and size < inputs
        if permuted or "g_idx" in module.headers:
            module.expect("g_idx", [torch.int32, torch.int64], (inputs,))
        return WeightLayout(
            kind="4bit" if bits == 4 else "int8", shape=module.shape, block=(1, size), permuted=permuted
        )

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight | FourBitWeight:
        permutation = sorted_by_group(tensors.get("g_idx"), shard)
        if permutation is not None and not shard.layout.permuted:
            self.believe_tensors("does not say desc_act, but the inputs are out of order")
        words = tensors["qweight"].T
        block = shard.block
        scales = shard.per_block(tensors["scales"].T).float()
        if shard.layout.kind == "int8":
            if (self._zeros(bytes_of(tensors["qzeros"], shard.rows), 128) != 128).any():
                raise ValueError("8-bit weights are supported only if they are symmetric")
            values = signed_bytes(words, shard, permutation)
            return EightBitWeight(values=values, scales=scales, block=block, permutation=permutation)
        if self._borrows:
            zeros = nibbles_of(tensors["qzeros"] + _ONE_IN_EACH_NIBBLE, shard.rows) - 1
        else:
            zeros = nibbles_of(tensors["qzeros"], shard.rows)
        return FourBitWeight(
            codes=four_bit_codes(words, shard, permutation),
            scales=scales,
            group_size=block[1],
            zeros=per_group(self._zeros(zeros, 8).T & 15, shard),
            permutation=permutation,
        )

    def _zeros(self, stored: Tensor, middle: int) -> Tensor:
        """Return the true zero points.

        The first version stores each zero point less one. Symmetric weights show which version wrote them.
        """
        lowered = self._variant == "gptq"
        in_other_version = middle if lowered else middle - 1
        if self.config.get("sym", True) and (stored == in_other_version).all():
            self.believe_tensors(f"says checkpoint_format={self._variant!r}, but the zero points are the other kind's")
            lowered = not lowered
        return stored + int(lowered)


class Awq(_Transposed):
    """Reads 4-bit AWQ checkpoints in the GEMM layout."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        for settings in self._settings:
            require_option("bits", settings.get("bits", settings.get("w_bit", 4)), 4)
        require_option("version", str(config.get("version") or config.get("format") or "gemm").lower(), "gemm")
        require_option("zero_point", config.get("zero_point", True), True)
        if config.get("backend") == "llm-awq":
            raise ValueError("backend='llm-awq' packs its weights in another way, which is not supported")

    def inspect(self, module: StoredModule) -> WeightLayout:
        outputs, inputs = module.shape
        module.expect("qweight", [torch.int32], (inputs, math.ceil(outputs / 8)))
        declared = [settings.get("group_size", settings.get("q_group_size", 128)) for settings in self._settings]
        size = self._group_size(module, declared, 4)
        return WeightLayout(kind="4bit", shape=module.shape, block=(1, size))

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> FourBitWeight:
        rows = shard.rows
        words = rows_of(tensors["qweight"], shard.columns)
        return FourBitWeight(
            codes=in_bands(rows, len(words) // 2, lambda rows: pack(nibbles_of(words, rows, _AWQ_NIBBLES).T)),
            scales=shard.per_block(tensors["scales"].T).float(),
            group_size=shard.block[1],
            zeros=per_group(nibbles_of(tensors["qzeros"], rows, _AWQ_NIBBLES).T, shard),
        )
