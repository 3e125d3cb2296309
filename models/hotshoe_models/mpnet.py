"""MPNet: RoBERTa with no token types, whose attention scores have a learned term for distance."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from hotshoe.layers import ModelContext, PositionBias
from hotshoe_models.roberta import Roberta

# Fixed in transformers, whatever the config says.
_PADDING_ID = 1
_BUCKETS_EACH_WAY = 16
_EXACT_DISTANCES = 8
_REACH = 128


class MPNet(Roberta):
    """The MPNet encoder."""

    names = replace(
        Roberta.names,
        base="mpnet",
        renames={
            **Roberta.names.renames,
            "qkv_proj": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            "o_proj": "attention.attn.o",
            "attention_norm": "attention.LayerNorm",
            "position_bias": "encoder.relative_attention_bias",
        },
    )
    example_config: ClassVar = {**Roberta.example_config, "model_type": "mpnet"}

    def first_position_row(self, config: Any) -> int:
        return _PADDING_ID + 1

    def add_position_bias(self, config: Any, context: ModelContext) -> Callable[[], Tensor]:
        rows = [_bucket(distance) for distance in range(-_REACH, _REACH + 1)]
        buckets = config.relative_attention_num_buckets
        self.position_bias = PositionBias(context, config.num_attention_heads, buckets, rows=rows)
        return self.position_bias.forward


def _bucket(distance: int) -> int:
    """Near keys have a bucket each, and farther ones share by the logarithm of their distance."""
    bucket = abs(distance)
    if bucket >= _EXACT_DISTANCES:
        share = math.log2(bucket / _EXACT_DISTANCES) / math.log2(_REACH / _EXACT_DISTANCES)
        bucket = min(_EXACT_DISTANCES + int(share * (_BUCKETS_EACH_WAY - _EXACT_DISTANCES)), _BUCKETS_EACH_WAY - 1)
    return bucket + _BUCKETS_EACH_WAY if distance > 0 else bucket
