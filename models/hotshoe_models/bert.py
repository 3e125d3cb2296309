"""BERT: a bidirectional post-norm encoder, for embeddings, classification and reranking."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from hotshoe.layers import (
    MLP,
    Activation,
    Attention,
    CheckpointNames,
    Embedding,
    LayerNorm,
    Linear,
    Model,
    ModelContext,
    PositionEmbedding,
    QKVLinear,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, Batch, ModelLoadError


class BertEmbeddings(nn.Module):
    """The sum of the word, position and token type embeddings, normalised."""

    def __init__(self, config: Any, context: ModelContext, first_row: int) -> None:
        super().__init__()
        positions = getattr(config, "position_embedding_type", "absolute")
        if positions != "absolute":
            raise ModelLoadError(f"position_embedding_type {positions!r} is not supported; only 'absolute' is")
        size = config.hidden_size
        self.word_embeddings = Embedding(context, config.vocab_size, size, split=True)
        types = getattr(config, "type_vocab_size", None)
        self.token_type_embeddings = Embedding(context, types, size) if types else None
        self.position_embeddings = PositionEmbedding(
            context, config.max_position_embeddings - first_row, size, first=first_row
        )
        self.norm = LayerNorm(context, size, config.layer_norm_eps)
        self.add = context.ops.add

    def forward(self, batch: Batch) -> Tensor:
        words = self.word_embeddings(batch.token_ids)
        if self.token_type_embeddings is not None:
            words = self.add(words, self.token_type_embeddings(batch.token_types))
        return self.norm.after_adding(words, self.position_embeddings(batch.positions))[0]


class BertLayer(nn.Module):
    """One post-norm block: bidirectional attention, then an MLP."""

    def __init__(self, config: Any, context: ModelContext, position_bias: Callable[[], Tensor] | None) -> None:
        super().__init__()
        size = config.hidden_size
        heads = config.num_attention_heads
        head_size = size // heads
        spec = AttentionSpec(
            heads=heads,
            kv_heads=heads,
            head_size=head_size,
            scale=head_size**-0.5,
            causal=getattr(config, "is_decoder", False),
        )
        self.qkv_proj = QKVLinear(context, size, spec, bias=True)
        self.attention = Attention(context, spec, position_bias=position_bias)
        self.o_proj = Linear(context, size, size, bias=True, split="inputs")
        self.attention_norm = LayerNorm(context, size, config.layer_norm_eps)
        self.mlp = MLP(context, size, config.intermediate_size, config.hidden_act, bias=True)
        self.mlp_norm = LayerNorm(context, size, config.layer_norm_eps)

    def forward(self, hidden: Tensor, inputs: AttentionInputs) -> Tensor:
        mixed = self.o_proj(self.attention(*self.qkv_proj(hidden), inputs))
        hidden, _ = self.attention_norm.after_adding(mixed, hidden)
        return self.mlp_norm.after_adding(self.mlp(hidden), hidden)[0]


class Bert(Model):
    """The BERT encoder, with a classification head if the task needs one."""

    names = CheckpointNames(
        base="bert",
        heads=("classifier", "cls"),
        renames={
            "norm": "LayerNorm",
            "layers": "encoder.layer",
            "qkv_proj": ("attention.self.query", "attention.self.key", "attention.self.value"),
            "o_proj": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "mlp": "",
            "up_proj": "intermediate.dense",
            "down_proj": "output.dense",
            "mlp_norm": "output.LayerNorm",
            "pooler": "pooler.dense",
            "token_classifier": "classifier",
        },
        old_spellings={"gamma": "weight", "beta": "bias"},
        ignored=("embeddings.position_ids", "embeddings.token_type_ids", "pooler.*"),
    )
    pooling_mode = "cls"
    example_config: ClassVar[dict[str, Any]] = {
        "model_type": "bert",
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_attention_heads": 2,
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.max_positions -= self.first_position_row(config)
        self.embeddings = BertEmbeddings(config, context, self.first_position_row(config))
        position_bias = self.add_position_bias(config, context)
        self.layers = nn.ModuleList(BertLayer(config, context, position_bias) for _ in range(config.num_hidden_layers))
        self.classifies_tokens = str(config.architectures and config.architectures[0]).endswith(
            "ForTokenClassification"
        )
        if context.task == "classify" and self.classifies_tokens:
            self.token_classifier = Linear(context, self.hidden_size, config.num_labels, bias=True)
        elif context.task == "classify":
            self.pooler = Linear(context, self.hidden_size, self.hidden_size, bias=True)
            self.activation = Activation(context, "tanh")
            self.classifier = Linear(context, self.hidden_size, config.num_labels, bias=True)

    def first_position_row(self, config: Any) -> int:
        return 0

    def add_position_bias(self, config: Any, context: ModelContext) -> Callable[[], Tensor] | None:
        return None

    def forward(self, batch: Batch) -> Tensor:
        hidden: Tensor = self.embeddings(batch)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, batch.layer(index))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        if self.classifies_tokens:
            return self.token_classifier.forward(hidden)
        logits: Tensor = self.classifier(self.activation(self.pooler(hidden)))
        return logits
