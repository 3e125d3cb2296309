"""OLMo 2: Llama with its norms after attention and the MLP, and with norms on queries and keys."""

from typing import Any, ClassVar

from torch import Tensor, nn

from hotshoe.layers import AcrossHeadsRMSNorm, ModelContext, RMSNorm
from hotshoe.plugin import AttentionInputs
from hotshoe_models.llama import Llama, LlamaAttention, Rotate, head_size


class Olmo2Attention(LlamaAttention):
    """Llama's attention, with queries and keys normalised across all heads."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context, bias=config.attention_bias, output_bias=config.attention_bias)
        self.q_norm = AcrossHeadsRMSNorm(context, config.num_attention_heads, head_size(config), config.rms_norm_eps)
        self.k_norm = AcrossHeadsRMSNorm(context, config.num_key_value_heads, head_size(config), config.rms_norm_eps)

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        query, key, value = self.qkv_proj(hidden)
        return self.q_norm(query), self.k_norm(key), value


class Olmo2Layer(nn.Module):
    """One block, whose norms follow attention and the MLP."""

    def __init__(self, config: Any, context: ModelContext, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(context, config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp
        self.post_feedforward_layernorm = RMSNorm(context, config.hidden_size, config.rms_norm_eps)
        self.add = context.ops.add

    def forward(
        self, hidden: Tensor, residual: Tensor | None, rotate: Rotate, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden if residual is None else self.add(hidden, residual)
        hidden = self.add(hidden, self.post_attention_layernorm(self.self_attn(hidden, rotate, inputs)))
        return self.post_feedforward_layernorm(self.mlp(hidden)), hidden


class Olmo2(Llama):
    """The OLMo 2 decoder."""

    layer_class = Olmo2Layer
    example_config: ClassVar = {**Llama.example_config, "model_type": "olmo2"}

    def attention(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        return Olmo2Attention(config, context)
