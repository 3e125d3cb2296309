"""The kit's attention, with FusedSDPA for prompts and pooling."""

import torch
from torch import Tensor

from hotshoe.plugin import AttentionSpec
from hotshoe.portable import BucketedAttention
from hotshoe_hpu._bridge import FusedSDPA


class HpuAttention(BucketedAttention):
    supported_features = BucketedAttention.supported_features

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
        mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill(~visible, -torch.inf)[:, None]
        mixed: Tensor = FusedSDPA.apply(query, key, value, mask, 0.0, False, spec.scale, "None", True)
        return mixed

    def score_bytes(self, spec: AttentionSpec) -> int:
        return 4  # it keeps no scores, so this is the mask
