"""Llama: pre-norm blocks with rotary positions, grouped-query attention and a gated MLP."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from hotshoe.layers import (
    Attention,
    CheckpointNames,
    Embedding,
    GatedMLP,
    Linear,
    Model,
    ModelContext,
    OutputHead,
    QKVLinear,
    RMSNorm,
    Rotary,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, Batch


class LlamaAttention(nn.Module):
    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__()
        spec = AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            scale=config.head_dim**-0.5,
            causal=getattr(config, "is_causal", True),
        )
        self.qkv_proj = QKVLinear(context, config.hidden_size, spec, bias=config.attention_bias)
        self.attention = Attention(context, spec)
        self.o_proj = Linear(
            context, spec.heads * spec.head_size, config.hidden_size, bias=config.attention_bias, split="inputs"
        )

    def forward(self, hidden: Tensor, rotate: Callable[[Tensor], Tensor], inputs: AttentionInputs) -> Tensor:
        query, key, value = self.qkv_proj(hidden)
        mixed: Tensor = self.o_proj(self.attention(rotate(query), rotate(key), value, inputs))
        return mixed


class LlamaLayer(nn.Module):
    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__()
        size = config.hidden_size
        self.input_layernorm = RMSNorm(context, size, config.rms_norm_eps)
        self.self_attn = LlamaAttention(config, context)
        self.post_attention_layernorm = RMSNorm(context, size, config.rms_norm_eps)
        self.mlp = GatedMLP(context, size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)

    def forward(
        self, hidden: Tensor, residual: Tensor | None, rotate: Callable[[Tensor], Tensor], inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm.after_adding(hidden, residual)
        hidden = self.self_attn(hidden, rotate, inputs)
        hidden, residual = self.post_attention_layernorm.after_adding(hidden, residual)
        return self.mlp(hidden), residual


class Llama(Model):
    names = CheckpointNames(
        base="model",
        heads=("lm_head", "score"),
        renames={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
        ignored=("*rotary_emb.inv_freq",),
    )
    example_config: ClassVar = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.embed_tokens = Embedding(context, self.vocab_size, self.hidden_size, split=True)
        self.rotary = Rotary(context, config, config.head_dim)
        self.layers = nn.ModuleList(LlamaLayer(config, context) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(context, self.hidden_size, config.rms_norm_eps)
        self.classifies = context.task == "classify"
        if self.classifies:
            self.score = Linear(context, self.hidden_size, config.num_labels, bias=False)
        elif context.task == "generate":
            self.lm_head = OutputHead(context, self.embed_tokens, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        hidden, residual = self.embed_tokens(batch.token_ids), None
        rotate = self.rotary(batch.positions)
        for index, layer in enumerate(self.layers):
            hidden, residual = layer(hidden, residual, rotate, batch.layer(index))
        return self.norm.after_adding(hidden, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.score(hidden) if self.classifies else self.lm_head(hidden)
        return logits
