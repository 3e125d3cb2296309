"""The model files of `tests.support.mechanisms`, apart so that workers need not import transformers' models."""

from dataclasses import replace

import numpy as np

from hotshoe.layers import Attention, SideBuffer
from hotshoe.plugin import AttentionSpec
from hotshoe_models.llama import Llama

NAMES = ("SideBufferedLlama", "SinkLlama")


class SideBufferedLlama(Llama):
    """Its positions come only through a side buffer, as multi-axis ones would. It gives Llama's answers."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.axes = SideBuffer(
            context, lambda step: np.stack([step.positions + 5] * 2, axis=1) * [1, 2], row_shape=(2,)
        )

    def forward(self, batch):
        axes = self.axes(batch.token_ids)
        return super().forward(batch._replace(positions=(axes[:, 1] - axes[:, 0] - 5).clamp(min=0)))


class SinkLlama(Llama):
    names = replace(Llama.names, renames={**Llama.names.renames, "attention": ""})

    def attention(self, config, context, index):
        layer = super().attention(config, context, index)
        heads = {"heads": config.num_attention_heads, "kv_heads": config.num_key_value_heads}
        spec = AttentionSpec(**heads, head_size=config.head_dim, scale=config.head_dim**-0.5)
        layer.attention = Attention(context, spec, sinks=True)
        return layer
