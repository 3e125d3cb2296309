"""GTE as it is published, with a config for its own code. transformers runs the same weights as `gte`."""

from dataclasses import replace
from typing import Any, ClassVar

from transformers import AutoConfig

from hotshoe.layers import ModelContext
from hotshoe.plugin import ModelLoadError
from hotshoe_models.fallback.pooling import PoolingFallback

_REQUIRED = {"position_embedding_type": "rope", "layer_norm_type": "layer_norm", "logn_attention_scale": False}


class GTE(PoolingFallback):
    """gte-multilingual and gte-en-v1.5, whose architectures are named `New`."""

    example_config: ClassVar = {
        "model_type": "new",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "rope_theta": 20000,
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        fields = config.to_dict()
        for name, value in _REQUIRED.items():
            if fields.get(name, value) != value:
                raise ModelLoadError(f"GTE with {name}={fields[name]!r} is not supported; only {value!r} is")
        rope = _rope_parameters(fields)
        for name in ("model_type", "rope_theta", "rope_scaling", "rope_parameters"):
            fields.pop(name, None)
        translated = AutoConfig.for_model("gte", **fields, rope_parameters=rope)
        super().__init__(translated, context)
        self.max_positions = translated.max_position_embeddings
        if context.task == "embed":  # gte-multilingual also has a head for sparse embeddings
            self.names = replace(self.names, ignored=(*self.names.ignored, "classifier.*"))  # type: ignore[misc]


def _rope_parameters(fields: dict[str, Any]) -> dict[str, Any]:
    """Its "ntk" scaling raises the base by the factor, and slows all frequencies by a root of it."""
    scaling = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    theta = float(scaling.get("rope_theta") or fields.get("rope_theta", 10000))
    kind = scaling.get("type") or scaling.get("rope_type") or "default"
    if kind == "default":
        return {"rope_type": "default", "rope_theta": theta}
    if kind != "ntk" or scaling.get("mixed_b") is not None:
        raise ModelLoadError(f"GTE with the RoPE scaling {scaling} is not supported; only plain 'ntk' is")
    head_size = fields["hidden_size"] // fields["num_attention_heads"]
    factor = float(scaling["factor"])
    return {"rope_type": "linear", "rope_theta": theta * factor, "factor": factor ** (2 / head_size)}
