"""OPT: learned positions and pre-norm blocks. The 350m model has post-norm blocks and narrower embeddings."""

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
    PositionEmbedding,
    QKVLinear,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, Batch, ModelLoadError

_NORM_EPS = 1e-5
_FIRST_POSITION_ROW = 2


class OPTLayer(nn.Module):
    """One block, with its norms before or after attention and the MLP."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__()
        size = config.hidden_size
        heads = config.num_attention_heads
        bias = config.enable_bias
        spec = AttentionSpec(heads=heads, kv_heads=heads, head_size=size // heads, scale=(size // heads) ** -0.5)
        self.qkv_proj = QKVLinear(context, size, spec, bias=bias)
        self.attention = Attention(context, spec)
        self.o_proj = Linear(context, size, size, bias=bias, split="inputs")
        self.self_attn_layer_norm = LayerNorm(context, size, _NORM_EPS)
        self.mlp = MLP(context, size, config.ffn_dim, config.activation_function, bias=bias)
        self.final_layer_norm = LayerNorm(context, size, _NORM_EPS)
        self.norms_first = config.do_layer_norm_before
        self.add = context.ops.add

    def attend(self, hidden: Tensor, inputs: AttentionInputs) -> Tensor:
        mixed: Tensor = self.o_proj(self.attention(*self.qkv_proj(hidden), inputs))
        return mixed

    def forward(self, hidden: Tensor, inputs: AttentionInputs) -> Tensor:
        if self.norms_first:
            mixed = self.attend(self.self_attn_layer_norm(hidden), inputs)
            normed, hidden = self.final_layer_norm.after_adding(mixed, hidden)
            return self.add(self.mlp(normed), hidden)
        hidden, _ = self.self_attn_layer_norm.after_adding(self.attend(hidden, inputs), hidden)
        return self.final_layer_norm.after_adding(self.mlp(hidden), hidden)[0]


class OPTDecoder(nn.Module):
    """The embeddings and the stack of blocks."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__()
        if not config.layer_norm_elementwise_affine:
            raise ModelLoadError("layer_norm_elementwise_affine=false is not supported")
        size = config.hidden_size
        word_size = config.word_embed_proj_dim
        positions = config.max_position_embeddings
        self.embed_tokens = Embedding(context, config.vocab_size, word_size, split=True)
        self.project_in = nn.Identity() if word_size == size else Linear(context, word_size, size, bias=False)
        self.embed_positions = PositionEmbedding(context, positions, size, first=_FIRST_POSITION_ROW)
        self.layers = nn.ModuleList(OPTLayer(config, context) for _ in range(config.num_hidden_layers))
        has_final_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
        self.final_layer_norm = LayerNorm(context, size, _NORM_EPS) if has_final_norm else nn.Identity()
        self.project_out = nn.Identity() if word_size == size else Linear(context, size, word_size, bias=False)
        self.add = context.ops.add

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.add(self.project_in(self.embed_tokens(batch.token_ids)), self.embed_positions(batch.positions))
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, batch.layer(index))
        result: Tensor = self.project_out(self.final_layer_norm(hidden))
        return result


class OPT(Model):
    """The OPT decoder and its head."""

    names = CheckpointNames(
        base="model",
        heads=("lm_head", "score"),
        renames={
            "qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "o_proj": "self_attn.out_proj",
            "mlp": "",
            "up_proj": "fc1",
            "down_proj": "fc2",
        },
        ignored=("decoder.version",),
    )
    example_config: ClassVar = {"model_type": "opt", "hidden_size": 64, "ffn_dim": 80, "num_attention_heads": 4}

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.hidden_size = config.word_embed_proj_dim
        self.decoder = OPTDecoder(config, context)
        self.classifies = context.task == "classify"
        if self.classifies:
            self.score = Linear(context, self.hidden_size, config.num_labels, bias=False)
        elif context.task == "generate":
            self.lm_head = OutputHead(context, self.decoder.embed_tokens, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        return self.decoder.forward(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.score(hidden) if self.classifies else self.lm_head(hidden)
        return logits
