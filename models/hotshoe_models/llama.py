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
from hotshoe.plugin import AttentionInputs, AttentionSpec, Batch, ModelLoadError

Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def head_size(config: Any) -> int:
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def sliding_window(config: Any, index: int) -> int | None:
    """Return the window of one layer, for the families whose configs can have one."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[index] not in ("full_attention", "sliding_attention"):
        raise ModelLoadError(f"the layer type {kinds[index]!r} is not supported")
    if kinds and kinds[index] == "full_attention":
        return None
    window: int | None = config.sliding_window
    return window


class LlamaAttention(nn.Module):
    """Grouped-query attention with rotary positions."""

    def __init__(
        self, config: Any, context: ModelContext, *, bias: bool, output_bias: bool, window: int | None = None
    ) -> None:
        super().__init__()
        size = head_size(config)
        causal = getattr(config, "is_causal", True)
        if window and not causal:
            window += 1  # a two-sided window includes its ends
        spec = AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=size,
            scale=size**-0.5,
            causal=causal,
            window=window or None,
        )
        self.qkv_proj = QKVLinear(context, config.hidden_size, spec, bias=bias)
        self.attention = Attention(context, spec)
        self.o_proj = Linear(context, spec.heads * size, config.hidden_size, bias=output_bias, split="inputs")

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Return the queries, keys and values, before rotation."""
        return self.qkv_proj.forward(hidden)

    def forward(self, hidden: Tensor, rotate: Rotate, inputs: AttentionInputs) -> Tensor:
        query, key, value = self.project(hidden)
        query, key = rotate(query, key)
        mixed: Tensor = self.o_proj(self.attention(query, key, value, inputs))
        return mixed


class LlamaLayer(nn.Module):
    """One pre-norm block: attention, then an MLP."""

    def __init__(self, config: Any, context: ModelContext, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(context, config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(context, config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(
        self, hidden: Tensor, residual: Tensor | None, rotate: Rotate, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm.after_adding(hidden, residual)
        hidden = self.self_attn(hidden, rotate, inputs)
        hidden, residual = self.post_attention_layernorm.after_adding(hidden, residual)
        return self.mlp(hidden), residual


class Llama(Model):
    """The Llama decoder.

    Related families subclass this, and replace the parts in which they differ.
    """

    layer_class: ClassVar[type[nn.Module]] = LlamaLayer
    names = CheckpointNames(
        base="model",
        heads=("lm_head", "score"),
        renames={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
        ignored=("*rotary_emb.inv_freq",),
    )
    example_config: ClassVar[dict[str, Any]] = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.embed_tokens = Embedding(context, self.vocab_size, self.hidden_size, split=True)
        self.rotary = Rotary(context, config, head_size(config))
        self.max_positions = self.rotary.max_positions
        self.layers = nn.ModuleList(
            self.layer_class(config, context, self.attention(config, context, index), self.mlp(config, context, index))
            for index in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(context, self.hidden_size, config.rms_norm_eps)
        self.classifies = context.task == "classify"
        if self.classifies:
            self.score = Linear(context, self.hidden_size, config.num_labels, bias=False)
        elif context.task == "generate":
            self.lm_head = OutputHead(context, self.embed_tokens, tied=config.tie_word_embeddings)

    def attention(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        return LlamaAttention(config, context, bias=config.attention_bias, output_bias=config.attention_bias)

    def mlp(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        bias = getattr(config, "mlp_bias", False)
        return GatedMLP(context, config.hidden_size, config.intermediate_size, config.hidden_act, bias=bias)

    def forward(self, batch: Batch) -> Tensor:
        return self.decode(self.embed_tokens(batch.token_ids), batch)

    def decode(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Run the layers on [tokens, hidden size] embeddings, which need not be those of the batch's tokens."""
        hidden = embeddings
        residual = None
        rotate = self.rotary.for_pairs(batch.positions)
        for index, layer in enumerate(self.layers):
            hidden, residual = layer(hidden, residual, rotate, batch.layer(index))
        return self.norm.after_adding(hidden, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.score(hidden) if self.classifies else self.lm_head(hidden)
        return logits
