"""GPTQ and AWQ, which use the same names. Their tensors are transposed: inputs or groups first, then outputs."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
from hotshoe.checkpoint.formats._base import (
    FLOATS,
    BuiltInFormat,
    StoredModule,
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
    signed_bytes,
    sorted_by_group,
)
from hotshoe.checkpoint.layouts import Layout, Window, as_slice
from hotshoe.plugin import EightBitWeight, FourBitWeight

_TENSORS = ("qweight", "qzeros", "scales")
_ONE_IN_EACH_NIBBLE = 0x11111111
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class _Transposed(BuiltInFormat):
    """What the GPTQ and AWQ readers have in common."""

    telltale = "qweight"

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        return _TENSORS if any(suffix in present for suffix in _TENSORS) else None

    def _group_size(self, module: StoredModule, declared: Collection[object], bits: int) -> int:
        outputs, inputs = module.shape
        blocks = [group_block(size, inputs) for size in declared]
        _, size = self.block_of(module, (outputs, *module.shape_of("scales")[:1]), blocks, by_row=True)
        groups = ceil_div(inputs, size)
        module.expect("scales", FLOATS, (groups, outputs))
        module.expect("qzeros", [torch.int32], (groups, ceil_div(outputs * bits, 32)))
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
        # `dynamic` has other settings for some layers. The tensors show which those are.
        self._settings = [config, *({**config, **other} for other in (config.get("dynamic") or {}).values() if other)]
        for settings in self._settings:
            require_option("bits", settings.get("bits", 4), 4, 8)
            if settings.get("bits") == 8 and not settings.get("sym", True):
                raise ValueError("8-bit weights are supported only with sym=True")

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        needed = super().needs(present)
        return needed and with_optional(present, needed, "g_idx")

    def layout(self, module: StoredModule) -> Layout:
        outputs, inputs = module.shape
        declared = [settings.get("bits", 4) for settings in self._settings]
        shapes = {bits: (ceil_div(inputs * bits, 32), outputs) for bits in (*declared, 4, 8)}
        module.expect("qweight", [torch.int32], *shapes.values())
        bits = next(bits for bits, shape in shapes.items() if shape == module.shape_of("qweight"))
        if bits not in declared:
            self.believe_tensors(f"says bits={declared[0]}, but there are {bits}-bit layers", module.path)
        size = self._group_size(module, [settings.get("group_size") for settings in self._settings], bits)
        permuted = bool(self.config.get("desc_act")) and not self.config.get("static_groups") and size < inputs
        if permuted or "g_idx" in module.headers:
            module.expect("g_idx", [torch.int32, torch.int64], (inputs,))
        return Layout(kind="4bit" if bits == 4 else "int8", shape=module.shape, block=(1, size), permuted=permuted)

    def read(self, tensors: Mapping[str, Tensor], layout: Layout, window: Window) -> EightBitWeight | FourBitWeight:
        permutation = sorted_by_group(tensors.get("g_idx"), layout, window)
        if permutation is not None and not layout.permuted:
            self.believe_tensors("does not say desc_act, but the inputs are out of order")
        words = tensors["qweight"].T
        block = layout.within(window).block
        scales = layout.per_block(tensors["scales"].T, window).float()
        if layout.kind == "int8":
            if (self._zeros(bytes_of(tensors["qzeros"], window.rows), 128) != 128).any():
                raise ValueError("8-bit weights are supported only if they are symmetric")
            return EightBitWeight(values=signed_bytes(words, window), scales=scales, block=block)
        if self._borrows:
            zeros = nibbles_of(tensors["qzeros"] + _ONE_IN_EACH_NIBBLE, window.rows) - 1
        else:
            zeros = nibbles_of(tensors["qzeros"], window.rows)
        return FourBitWeight(
            codes=four_bit_codes(words, window, permutation),
            scales=scales,
            group_size=block[1],
            zeros=per_group(self._zeros(zeros, 8).T & 15, layout, window),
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
        require_option("bits", config.get("bits", config.get("w_bit", 4)), 4)
        require_option("version", str(config.get("version") or config.get("format") or "gemm").lower(), "gemm")
        require_option("zero_point", config.get("zero_point", True), True)
        if config.get("backend") == "llm-awq":
            raise ValueError("backend='llm-awq' packs its weights in another way, which is not supported")

    def layout(self, module: StoredModule) -> Layout:
        outputs, inputs = module.shape
        module.expect("qweight", [torch.int32], (inputs, ceil_div(outputs, 8)))
        size = self._group_size(module, [self.config.get("group_size", self.config.get("q_group_size", 128))], 4)
        return Layout(kind="4bit", shape=module.shape, block=(1, size))

    def read(self, tensors: Mapping[str, Tensor], layout: Layout, window: Window) -> FourBitWeight:
        rows, columns = window
        words = tensors["qweight"][as_slice(columns)]
        return FourBitWeight(
            codes=in_bands(rows, len(columns) // 2, lambda rows: pack(nibbles_of(words, rows, _AWQ_NIBBLES).T)),
            scales=layout.per_block(tensors["scales"].T, window).float(),
            group_size=layout.within(window).block[1],
            zeros=per_group(nibbles_of(tensors["qzeros"], rows, _AWQ_NIBBLES).T, layout, window),
        )
