"""Qwen3: Llama with a norm on each query and key head. Its MoE variant has experts for most MLPs."""

from typing import Any, ClassVar

from torch import Tensor, nn

from hotshoe.layers import Experts, ModelContext, RMSNorm
from hotshoe_models.llama import Llama, LlamaAttention, head_size, sliding_window


class Qwen3Attention(LlamaAttention):
    """Llama's attention, with each query and key head normalised."""

    def __init__(self, config: Any, context: ModelContext, index: int) -> None:
        bias = config.attention_bias
        super().__init__(config, context, bias=bias, output_bias=bias, window=sliding_window(config, index))
        self.q_norm = RMSNorm(context, head_size(config), config.rms_norm_eps)
        self.k_norm = RMSNorm(context, head_size(config), config.rms_norm_eps)

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        # Both norms run over all heads: those are evenly spaced rows, which queries or keys alone are only if copied.
        heads = self.qkv_proj.all_heads(hidden)
        separate = self.qkv_proj.separate
        for_queries, for_keys = (norm(heads.flatten(0, 1)).view_as(heads) for norm in (self.q_norm, self.k_norm))
        return separate(for_queries)[0], separate(for_keys)[1], separate(heads)[2]


class Qwen3(Llama):
    """The dense Qwen3 decoder."""

    example_config: ClassVar = {**Llama.example_config, "model_type": "qwen3", "head_dim": 32}

    def attention(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        return Qwen3Attention(config, context, index)


class Qwen3Moe(Qwen3):
    """The Qwen3 decoder with mixtures of experts."""

    example_config: ClassVar = {
        **Qwen3.example_config,
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    }

    def mlp(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return super().mlp(config, context, index)
        return Experts(
            context,
            config.hidden_size,
            config.moe_intermediate_size,
            config.hidden_act,
            count=config.num_experts,
            chosen=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
        )
