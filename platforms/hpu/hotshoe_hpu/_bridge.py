"""Everything that this plugin uses of Intel's PyTorch bridge."""

from typing import Any

import torch
from habana_frameworks.torch.core import mark_step
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from habana_frameworks.torch.utils.internal import is_lazy

__all__ = ["FusedRMSNorm", "FusedSDPA", "RotaryPosEmbeddingMode", "apply_rotary_pos_emb", "hpu", "is_lazy", "mark_step"]

hpu: Any = torch.hpu  # type: ignore[attr-defined]  # importing the bridge has put it there
