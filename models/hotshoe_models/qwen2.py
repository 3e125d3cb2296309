"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and perhaps a window in the later layers."""

from typing import Any, ClassVar

from torch import nn

from hotshoe.layers import ModelContext
from hotshoe_models.llama import Llama, LlamaAttention, sliding_window


class Qwen2(Llama):
    """The Qwen2 and Qwen2.5 decoder."""

    example_config: ClassVar = {**Llama.example_config, "model_type": "qwen2"}

    def attention(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        return LlamaAttention(config, context, bias=True, output_bias=False, window=sliding_window(config, index))
