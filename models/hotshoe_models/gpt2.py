"""GPT-2: pre-norm blocks with learned positions."""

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


class GPT2Block(nn.Module):
    """One pre-norm block: attention, then an MLP."""

    def __init__(self, config: Any, context: ModelContext, index: int) -> None:
        super().__init__()
        size = config.n_embd
        heads = config.n_head
        scale = (size // heads) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        spec = AttentionSpec(heads=heads, kv_heads=heads, head_size=size // heads, scale=scale)
        self.ln_1 = LayerNorm(context, size, config.layer_norm_epsilon)
        self.qkv_proj = QKVLinear(context, size, spec, bias=True)
        self.attention = Attention(context, spec)
        self.o_proj = Linear(context, size, size, bias=True, split="inputs")
        self.ln_2 = LayerNorm(context, size, config.layer_norm_epsilon)
        self.mlp = MLP(context, size, config.n_inner or 4 * size, config.activation_function, bias=True)

    def forward(self, hidden: Tensor, residual: Tensor, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        hidden, residual = self.ln_1.after_adding(hidden, residual)
        hidden = self.o_proj(self.attention(*self.qkv_proj(hidden), inputs))
        hidden, residual = self.ln_2.after_adding(hidden, residual)
        return self.mlp(hidden), residual


class GPT2(Model):
    """The GPT-2 decoder."""

    names = CheckpointNames(
        base="transformer",
        heads=("lm_head", "score"),
        renames={"qkv_proj": "attn.c_attn", "o_proj": "attn.c_proj", "up_proj": "c_fc", "down_proj": "c_proj"},
        transposed=("qkv_proj", "o_proj", "up_proj", "down_proj"),
        ignored=("h.*.attn.bias", "h.*.attn.masked_bias"),
    )
    example_config: ClassVar = {"model_type": "gpt2", "n_embd": 48, "n_head": 3}

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.wte = Embedding(context, self.vocab_size, self.hidden_size, split=True)
        self.wpe = Embedding(context, self.max_positions, self.hidden_size)
        self.h = nn.ModuleList(GPT2Block(config, context, index) for index in range(config.n_layer))
        self.ln_f = LayerNorm(context, self.hidden_size, config.layer_norm_epsilon)
        self.classifies = context.task == "classify"
        if self.classifies:
            self.score = Linear(context, self.hidden_size, config.num_labels, bias=False)
        elif context.task == "generate":
            self.lm_head = OutputHead(context, self.wte, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        # The first norm adds the two embeddings, as later ones add a block's output to the residual.
        hidden = self.wte(batch.token_ids)
        residual = self.wpe(batch.positions)
        for index, block in enumerate(self.h):
            hidden, residual = block(hidden, residual, batch.layer(index))
        return self.ln_f.after_adding(hidden, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.score(hidden) if self.classifies else self.lm_head(hidden)
        return logits
