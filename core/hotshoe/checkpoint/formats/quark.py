"""Quark's FP8 exports."""

from collections.abc import Mapping
from typing import Any

from hotshoe.checkpoint.formats._base import require_option
from hotshoe.checkpoint.formats.fp8 import Fp8

_OVERRIDES = ("layer_type_quant_config", "layer_quant_config")


class Quark(Fp8):
    """Reads Quark checkpoints whose weights are e4m3, with a `weight_scale` for the tensor or for each row."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        require_option("weight_format", (config.get("export") or {}).get("weight_format"), None, "real_quantized")
        if any(step.get("online_r1_rotation") or step.get("r4") for step in config.get("algo_config") or ()):
            raise ValueError("an algo_config that rotates activations as the model runs is not supported")
        overrides = [layer for key in _OVERRIDES for layer in (config.get(key) or {}).values()]
        for layer in (config.get("global_quant_config") or {}, *overrides):
            weight = layer.get("weight")
            if isinstance(weight, list):
                raise ValueError("weights that were quantised in several stages are not supported")
            if not weight:
                continue
            require_option("dtype", weight.get("dtype"), "fp8_e4m3")
            require_option("qscheme", weight.get("qscheme"), "per_tensor", "per_channel")
            if weight["qscheme"] == "per_channel":  # a square weight's scales would fit either axis
                require_option("ch_axis", weight.get("ch_axis"), 0, -2)
