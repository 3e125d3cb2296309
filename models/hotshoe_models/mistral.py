"""Mistral: Llama with a sliding window."""

from typing import Any, ClassVar

from torch import nn

from hotshoe.layers import ModelContext
from hotshoe_models.llama import Llama, LlamaAttention, sliding_window


class Mistral(Llama):
    """The Mistral decoder."""

    example_config: ClassVar = {**Llama.example_config, "model_type": "mistral", "sliding_window": 12}

    def attention(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        return LlamaAttention(config, context, bias=False, output_bias=False, window=sliding_window(config, index))
