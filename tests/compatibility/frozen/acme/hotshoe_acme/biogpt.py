"""BioGPT: a pre-norm decoder with scaled embeddings and learned positions that start at 2."""

from typing import Any, ClassVar

from torch import Tensor, nn

from hotshoe.layers import (
    MLP,
    Attention,
    CheckpointNames,
    Embedding,
    LayerNorm,
    Linear,
    Model,
    ModelContext,
    OutputHead,
    QKVLinear,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, Batch

_FIRST_POSITION = 2
_EPS = 1e-5


class BioGptLayer(nn.Module):
    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__()
        size, heads = config.hidden_size, config.num_attention_heads
        spec = AttentionSpec(heads=heads, kv_heads=heads, head_size=size // heads, scale=(size // heads) ** -0.5)
        self.self_attn_layer_norm = LayerNorm(context, size, _EPS)
        self.qkv_proj = QKVLinear(context, size, spec, bias=True)
        self.attention = Attention(context, spec)
        self.out_proj = Linear(context, size, size, bias=True)
        self.final_layer_norm = LayerNorm(context, size, _EPS)
        self.mlp = MLP(context, size, config.intermediate_size, config.hidden_act, bias=True)

    def forward(self, hidden: Tensor, residual: Tensor, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        hidden, residual = self.self_attn_layer_norm.after_adding(hidden, residual)
        hidden = self.out_proj(self.attention(*self.qkv_proj(hidden), inputs))
        hidden, residual = self.final_layer_norm.after_adding(hidden, residual)
        return self.mlp(hidden), residual


class BioGpt(Model):
    names = CheckpointNames(
        base="biogpt",
        heads=("output_projection",),
        renames={
            "qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "out_proj": "self_attn.out_proj",
            "mlp": "",
            "up_proj": "fc1",
            "down_proj": "fc2",
        },
    )
    example_config: ClassVar = {
        "model_type": "biogpt",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.scale = self.hidden_size**0.5 if config.scale_embedding else 1.0
        self.embed_tokens = Embedding(context, self.vocab_size, self.hidden_size)
        self.embed_positions = Embedding(context, self.max_positions + _FIRST_POSITION, self.hidden_size)
        self.layers = nn.ModuleList(BioGptLayer(config, context) for _ in range(config.num_hidden_layers))
        self.layer_norm = LayerNorm(context, self.hidden_size, _EPS)
        self.output_projection = OutputHead(context, self.embed_tokens, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embed_tokens(batch.token_ids) * self.scale
        residual = self.embed_positions(batch.positions + _FIRST_POSITION)
        for index, layer in enumerate(self.layers):
            hidden, residual = layer(hidden, residual, batch.layer(index))
        return self.layer_norm.after_adding(hidden, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output_projection.forward(hidden)
