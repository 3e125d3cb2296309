"""ModelOpt's exports: FP8, NVFP4, or some layers of each."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import ACTIVATION_SCALES, expect_activation_scales, require_option, with_optional
from hotshoe.checkpoint.formats._fp4 import NVFP4_GROUP, nvfp4_layout, nvfp4_shard
from hotshoe.checkpoint.formats.fp8 import Fp8
from hotshoe.plugin import EightBitWeight, FourBitWeight, StoredModule, WeightLayout, WeightShard

_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", *_NVFP4)


class ModelOpt(Fp8):
    """Reads ModelOpt checkpoints. An NVFP4 `weight` is bytes, and its scales are multiplied by `weight_scale_2`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        settings = config.get("quantization") or config  # hf_quant_config.json nests them
        super().__init__(settings)
        is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
        for layer in (settings.get("quantized_layers") or {}).values() if is_mixed else [settings]:
            algorithm = layer.get("quant_algo")
            if algorithm is not None:  # it is None where only the KV cache was calibrated
                require_option("quant_algo", str(algorithm).upper(), *_ALGORITHMS)
            if algorithm in _NVFP4:
                require_option("group_size", layer.get("group_size"), None, NVFP4_GROUP)

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        if "weight_scale_2" in present:
            return with_optional(present, ("weight", "weight_scale", "weight_scale_2"), *ACTIVATION_SCALES)
        return super().needs(present)

    def inspect(self, module: StoredModule) -> WeightLayout:
        if "weight_scale_2" not in module.headers and module.headers["weight"].dtype != torch.uint8:
            return super().inspect(module)
        outputs, inputs = module.shape
        layout = nvfp4_layout(module, "weight_scale", "weight_scale_2")
        module.expect("weight", [torch.uint8], (outputs, inputs // 2))
        expect_activation_scales(module, static=False)
        return layout

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight | FourBitWeight:
        if shard.layout.kind == "fp8":
            return super().decode_shard(tensors, shard)
        scales = shard.per_block(tensors["weight_scale"]).float() * tensors["weight_scale_2"].float()
        return nvfp4_shard(tensors["weight"], scales, shard)
