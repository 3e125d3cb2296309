"""Narrow models that each use one mechanism, so that the suite can check it before any real model file does."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hotshoe.layers import (
    Attention,
    CheckpointNames,
    Embedding,
    Linear,
    Model,
    ModelContext,
    OutputHead,
    PositionBias,
    QKVLinear,
    RecurrentState,
    RMSNorm,
    SideBuffer,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, Batch, Step

_SPEC = AttentionSpec(heads=4, kv_heads=2, head_size=16, scale=0.25)
_HIDDEN_SIZE = _SPEC.heads * _SPEC.head_size
_MARKS = 11

CONFIG = {"model_type": "llama", "hidden_size": _HIDDEN_SIZE, "max_position_embeddings": 1024}


class _Block(nn.Module):
    def __init__(self, context: ModelContext, spec: AttentionSpec, *, sinks: bool) -> None:
        super().__init__()
        self.qkv = QKVLinear(context, _HIDDEN_SIZE, spec, bias=False)
        self.attention = Attention(context, spec, sinks=sinks)
        self.output = Linear(context, spec.heads * spec.output_size, _HIDDEN_SIZE, bias=False, split="inputs")
        self.norm = RMSNorm(context, _HIDDEN_SIZE, 1e-6)

    def forward(self, hidden: Tensor, inputs: AttentionInputs) -> Tensor:
        spec = self.attention.spec
        query, key, value = self.qkv(hidden)
        value = (key if spec.latent else value)[..., : spec.output_size]
        mixed = self.output(self.attention(query, key, value, inputs))
        return self.norm.after_adding(mixed, hidden)[0]


class _Decoder(Model):
    names = CheckpointNames()
    spec = _SPEC
    sinks = False

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.words = Embedding(context, self.vocab_size, _HIDDEN_SIZE)
        self.blocks = nn.ModuleList([_Block(context, self.spec, sinks=self.sinks)])
        self.head = OutputHead(context, self.words, tied=False)

    def embed(self, batch: Batch) -> Tensor:
        return self.words.forward(batch.token_ids)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embed(batch)
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, batch.layer(index))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.forward(hidden)


class WithSinks(_Decoder):
    """A decoder whose attention has sinks."""

    sinks = True


class WithPositionBias(_Decoder):
    """A decoder whose scores have a learned term for distance."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.bias = PositionBias(context, _SPEC.heads, 7, rows=range(7))
        self.blocks[0].attention = Attention(context, _SPEC, position_bias=self.bias.forward)


class WithLookahead(_Decoder):
    """A decoder that could see ahead. With no image, nothing keeps tokens in one step, so none does."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.counts = SideBuffer(context, lambda step: np.zeros_like(step.positions))
        for layer in self.modules():
            if isinstance(layer, Attention):
                layer.look_ahead(self.counts.forward)


class WithChunks(_Decoder):
    """A decoder whose tokens attend within chunks."""

    spec = replace(_SPEC, chunk=6)


class WithNarrowValues(_Decoder):
    """A decoder whose values are narrower than its keys."""

    spec = replace(_SPEC, value_size=8)


class WithLatentRows(_Decoder):
    """A decoder that caches one row for each token."""

    spec = replace(_SPEC, kv_heads=1, value_size=12, latent=True)


class WithWindow(_Decoder):
    """A decoder with a layer that sees whole contexts, and one that sees a window."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.blocks.append(_Block(context, replace(_SPEC, window=6), sinks=False))


class WithSideBuffer(_Decoder):
    """A decoder that adds an embedding to each token, which the host chooses by the token's position."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self._ops = context.ops
        self.marks = Embedding(context, _MARKS, _HIDDEN_SIZE)
        self.mark_ids = SideBuffer(context, _mark_ids)

    def embed(self, batch: Batch) -> Tensor:
        return self._ops.add(super().embed(batch), self.marks(self.mark_ids(batch.token_ids)))


class WithRecurrentState(_Decoder):
    """A decoder that first passes its embeddings through a convolution and the delta rule."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self._ops = context.ops
        self.gates = Linear(context, _HIDDEN_SIZE, 2 * _SPEC.heads, bias=False)
        self.conv_state = RecurrentState(context, (2, _HIDDEN_SIZE), context.precision.activations)
        self.scan_state = RecurrentState(context, (_SPEC.heads, _SPEC.head_size, _SPEC.head_size), torch.float32)
        taps = torch.linspace(-1, 1, 3 * _HIDDEN_SIZE).view(3, -1)
        self.taps = nn.Buffer(taps.to(context.precision.activations).to(context.device))
        self.rates = nn.Buffer(torch.logspace(-2, 0, _SPEC.heads).to(context.device))

    def embed(self, batch: Batch) -> Tensor:
        words = super().embed(batch)
        convolved = self._ops.causal_conv(words, self.taps, None, "silu", *self.conv_state(words))
        heads = convolved.unflatten(1, (_SPEC.heads, -1))
        time_steps, strengths = self.gates(words).chunk(2, dim=1)
        mixed = self._ops.gated_delta_rule(
            heads, heads, heads, time_steps, strengths, self.rates, self.rates, *self.scan_state(words)
        )
        return self._ops.add(words, mixed.flatten(1))


def _mark_ids(step: Step) -> NDArray[np.int32]:
    return (3 * step.positions + 1) % _MARKS
