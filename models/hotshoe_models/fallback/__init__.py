"""Runs a decoder that has no file here by transformers' own code, on our weights, attention and cache."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from hotshoe.layers import (
    Attention,
    CheckpointNames,
    Embedding,
    Linear,
    Model,
    ModelContext,
    OutputHead,
    Rotary,
    WeightedLayer,
    WeightSpec,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, Batch, ConfigurationError, Matrix
from hotshoe_models.fallback._probe import probe
from hotshoe_models.fallback._skeleton import OURS, Skeleton

_OLD_BUFFERS = ("*.inv_freq", "*.masked_bias", "*.attention.bias", "*attn.bias")
_RENAMED_IN_MEMORY = {"gpt_neox": {"lm_head": "embed_out"}}


class Fallback(Model):
    """A decoder that runs on transformers' own code."""

    example_config: ClassVar = {
        "model_type": "gemma2",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "sliding_window": 12,
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        specs, output_type, hidden_size = probe(config)
        if context.ranks.count > 1:
            raise ConfigurationError(
                f"{config.architectures[0]} runs through transformers' own code, which cannot be split: "
                f"tensor_parallel_size must be 1, not {context.ranks.count}"
            )
        super().__init__(config, context)
        self.hidden_size = hidden_size
        self.max_positions = min([self.max_positions, *_rotary_reaches(config)])

        skeleton = Skeleton(config, context.device, context.precision.activations)
        self._attentions = [_BoundAttention(context, spec) for spec in specs.values()]
        for path, attention in zip(specs, self._attentions, strict=True):
            skeleton.whole.get_submodule(path).add_module(OURS, attention)
        embeddings = {module: Embedding(context, *module.weight.shape) for module in skeleton.embeddings}
        for module, embedding in embeddings.items():
            skeleton.delegate(module, embedding)
        for linear in skeleton.linears:
            if linear is skeleton.output_projection and config.tie_word_embeddings:
                skeleton.delegate(linear, OutputHead(context, embeddings[skeleton.words], tied=True), keep_bias=True)
            else:
                bias = linear.bias is not None
                skeleton.delegate(linear, Linear(context, linear.in_features, linear.out_features, bias=bias))
        for owner, shapes in skeleton.other_weights().items():
            owner.add_module(f"{OURS}_others", _OtherWeights(context, owner, shapes))

        self._body = skeleton.body
        head = skeleton.detach_head(output_type)
        if context.task == "generate":
            self._head = head
        unnamed = dict.fromkeys(("_body", "_head", OURS, f"{OURS}_others"), "")
        renames = {**unnamed, **_RENAMED_IN_MEMORY.get(config.model_type, {})}
        heads = [name for name, _ in head.named_children() if name != head.base_model_prefix]
        self.names = CheckpointNames(  # type: ignore[misc]  # they differ from one architecture to the next
            base=head.base_model_prefix,
            heads=tuple(renames.get(name, name) for name in heads),
            renames=renames,
            ignored=_OLD_BUFFERS,
        )

    def forward(self, batch: Batch) -> Tensor:
        for index, attention in enumerate(self._attentions):
            attention.inputs = batch.layer(index)
        hidden: Tensor = Skeleton.run(self._body, batch.token_ids, batch.positions).last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None], return_dict=True).logits[0]
        return logits


class _BoundAttention(nn.Module):
    """Holds its share of the step, because transformers passes all layers the same arguments.

    Picking it by a layer's number would keep the layers from sharing a compiled graph.
    """

    inputs: AttentionInputs

    def __init__(self, context: ModelContext, spec: AttentionSpec) -> None:
        super().__init__()
        self.attention = Attention(context, spec)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attention.forward(query, key, value, self.inputs)


class _OtherWeights(WeightedLayer):
    """Loads what a transformers module holds besides matrices, such as a norm's scale, and hands it over."""

    def __init__(self, context: ModelContext, owner: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(context)
        self._owner = (owner,)  # in a tuple, or torch would adopt it as a child
        self._shapes = shapes

    def weight_specs(self) -> Sequence[WeightSpec]:
        return [WeightSpec(name, (shape,)) for name, shape in self._shapes.items()]

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        for name, weight in weights.items():
            assert isinstance(weight, Tensor)
            delattr(self._owner[0], name)
            self._owner[0].register_buffer(name, weight)


def _rotary_reaches(config: Any) -> list[int]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    return [Rotary.reach(each, config.max_position_embeddings) for each in by_layer_type or [parameters]]
