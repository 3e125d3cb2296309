import enum

import torch

from habana_frameworks.torch import require


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(x, cos, sin, position_ids, offset, mode, /):
    require(position_ids is None and offset == 0, "only angles that are already looked up are known to work")
    require(x.ndim == 3 and cos.shape == sin.shape == (x.shape[0], 1, x.shape[2]), "angles must be [tokens, 1, size]")
    if mode is RotaryPosEmbeddingMode.BLOCKWISE:
        first, second = x.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    return x * cos + turned * sin  # one float32 argument makes the result float32, as on the card


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        /,
    ):
        require(q.ndim == k.ndim == v.ndim == 4, "the layout is [batch, heads, sequence, head size]")
        require(q.dtype == k.dtype == v.dtype != torch.float16, "FusedSDPA takes bfloat16 or float32 throughout")
        require(softmax_mode in ("None", "fast", "fp32") and not dropout_p, "an unknown softmax mode, or dropout")
        require(valid_seq_len is None, "valid_seq_len is not simulated")
        require(not (is_causal and attn_mask is not None), "causal and a mask together")
        require(not is_causal or q.shape[2] == k.shape[2], "causal alignment is unverified for unequal lengths")
        group = q.shape[1] // k.shape[1]
        k, v = (each.float()[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (k, v))
        scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if attn_mask is not None:
            require(attn_mask.ndim == 4 and attn_mask.shape[1] in (1, q.shape[1]), "a mask is 4-D, with 1 or all heads")
            require(attn_mask.dtype == q.dtype, "a mask is added to the scores, in their type")
            scores = scores + attn_mask
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        return (scores.softmax(-1) @ v).to(q.dtype)  # a wholly masked row gives NaN
