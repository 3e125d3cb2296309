"""MiniCPM-V 2.6: Qwen2, with each slice of an image standing in for a fixed number of tokens."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from hotshoe.layers import CheckpointNames, ModelContext
from hotshoe.plugin import Batch, ModelLoadError
from hotshoe_models.minicpmv_vision import MiniCPMVision
from hotshoe_models.qwen2 import Qwen2


class MiniCPMV(Qwen2):
    """A Qwen2 decoder with an image encoder."""

    names = CheckpointNames(
        renames={
            **Qwen2.names.renames,
            **{name: f"llm.model.{name}" for name in ("embed_tokens", "layers", "norm")},
            "lm_head": "llm.lm_head",
            "vision": "",
            **{name: f"embeddings.{name}" for name in ("patch_embedding", "position_embedding")},
            "blocks": "encoder.layers",
        },
        ignored=(*Qwen2.names.ignored, "resampler.pos_embed"),
    )
    example_config: ClassVar = {
        **Qwen2.example_config,
        "model_type": "minicpmv",
        "version": 2.6,
        "hidden_size": 128,
        "query_num": 4,
        "slice_config": {"scale_resolution": 56},
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "image_size": 70,
            "patch_size": 14,
        },
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        # Other versions go by the same name, with other language models and resamplers.
        version = getattr(config, "version", "2.0")
        if str(version) != "2.6":
            raise ModelLoadError(f"MiniCPM-V {version} is not supported; only version 2.6 is")
        super().__init__(config, context)
        self.vision = None if context.image_options is None else MiniCPMVision(config, context)
        if self.vision is None:
            self.names = replace(self.names, ignored=(*self.names.ignored, "vpm.*", "resampler.*"))  # type: ignore[misc]

    def forward(self, batch: Batch) -> Tensor:
        if self.vision is None:
            return super().forward(batch)
        return self.decode(self.vision.embed(batch.token_ids, self.embed_tokens), batch)
