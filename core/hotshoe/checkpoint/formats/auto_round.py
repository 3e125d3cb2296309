"""AutoRound's integer exports, whose tensors are GPTQ's or AWQ's."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from hotshoe.checkpoint.formats._base import require_option
from hotshoe.checkpoint.formats.gptq import Awq, Gptq
from hotshoe.plugin import EightBitWeight, FourBitWeight, ShardableFormat, StoredModule, WeightLayout, WeightShard

_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")
_LAYER_SETTINGS = ("bits", "group_size", "sym", "data_type")
_FLOAT_BITS = 16


class AutoRound(ShardableFormat):
    """Reads AutoRound checkpoints, by putting their config in the words of the format that `packing_format` names."""

    telltale = "qweight"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        packing = config.get("packing_format") or config.get("backend") or "auto"
        require_option("packing_format", packing, *_PACKINGS)
        for key in _ROTATIONS:
            if config.get(key):
                raise ValueError(f"{key} (rotated weights) is not supported")
        usual = _layer_settings(config)
        extra = {name: usual | _layer_settings(each) for name, each in (config.get("extra_config") or {}).items()}
        others = {name: each for name, each in extra.items() if each.get("bits", 4) < _FLOAT_BITS}
        for settings in (usual, *others.values()):
            require_option("data_type", settings.get("data_type"), None, "int", "int_sym", "int_asym")
        self._reader: ShardableFormat
        if _PACKINGS[packing] == "awq":
            self._reader = Awq({**usual, "dynamic": others})
        else:
            self._reader = Gptq({**usual, "dynamic": others, "checkpoint_format": _PACKINGS[packing]})

    def needs(self, present: Collection[str]) -> Collection[str] | None:
        return self._reader.needs(present)

    def layout(self, module: StoredModule) -> WeightLayout:
        return self._reader.layout(module)

    def decode_shard(self, tensors: Mapping[str, Tensor], shard: WeightShard) -> EightBitWeight | FourBitWeight:
        return self._reader.decode_shard(tensors, shard)


def _layer_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _LAYER_SETTINGS if config.get(key) is not None}
