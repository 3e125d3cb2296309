"""What the core asks of a model file, and what it gives one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hotshoe.layers._ranks import Ranks
from hotshoe.plugin import AttentionBackend, Batch, Feature, Matrix, Ops, Precision, Task


@dataclass(frozen=True, kw_only=True)
class ModelContext:
    """The engine that a model is built for. Model files pass it on to layers."""

    task: Task
    ops: Ops
    attention: AttentionBackend[Any]
    device: torch.device
    precision: Precision
    ranks: Ranks = field(default_factory=Ranks)
    folder: Path | None = None
    """The checkpoint's small files, for a model that needs more of them than config.json."""
    image_options: Mapping[str, Any] | None = field(default_factory=dict, compare=False)
    """The user's `mm_processor_kwargs`. None if images are turned off, and no image encoder should be built."""


@dataclass(frozen=True, kw_only=True)
class CheckpointNames:
    """How a model's attribute paths are spelt in its checkpoints. Names match as whole path components."""

    base: str = ""
    """A prefix that saves of the model with a head have, and saves of the bare model lack."""
    heads: tuple[str, ...] = ()
    """Top-level names that never carry that prefix. Their tensors are skipped when the task does not use them."""
    renames: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """Attribute name to its path in the file: "" to drop the level, a tuple for the parts of a fused layer."""
    transposed: tuple[str, ...] = ()
    """Attributes whose matrix the file stores as [inputs, outputs]."""
    old_spellings: Mapping[str, str] = field(default_factory=dict)
    """Former names of a tensor's last component, and today's."""
    ignored: tuple[str, ...] = ()
    """Shell-style patterns, without the prefix, of tensors that are known to be harmless extras."""
    convert: Callable[[str, tuple[int, ...]], Mapping[str, Callable[[Tensor], Tensor] | None]] | None = None
    """For what the tables above cannot say. Given a stored tensor's name and shape, it returns the tensors that this
    holds: each one's name, and the function that views it, or None for the whole. No entry means a harmless extra."""
    name_in_file: Callable[[str], str] | None = None
    """Undoes the renaming of `convert`, for error messages."""


class Cut(NamedTuple):
    """The share of a weight that one rank holds: for each of its parts, a range along `axis`."""

    axis: int
    ranges: tuple[range, ...]


@dataclass(frozen=True)
class WeightSpec:
    """One tensor of a layer. A fused layer lists a shape for each part; they are joined along the first axis."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    required: bool = True
    is_matrix: bool = False
    """If so it may be quantised, and the layer gets a `Matrix`. Otherwise it gets a tensor, typed as activations."""
    cut: Cut | None = None
    """None for all of it. `shapes` are the whole model's either way."""
    dtype: torch.dtype | None = None
    """If set, the layer gets a tensor of this type: even a matrix, which is dequantised if need be."""


class WeightedLayer(nn.Module):
    """A layer that the loader fills."""

    needed_features: tuple[Feature, ...] = ()
    """The features that this layer asks of the platform. A model needs those of all its layers."""

    def __init__(self, context: ModelContext) -> None:
        super().__init__()
        self.context = context

    def weight_specs(self) -> Sequence[WeightSpec]:
        """List the tensors that this layer needs."""
        raise NotImplementedError

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        """Keep the weights, which are checked and on the device. Each becomes an attribute of its name."""
        for name, weight in weights.items():
            if isinstance(weight, Tensor):
                self.register_buffer(name, weight)
            else:
                object.__setattr__(self, name, weight)

    def after_loading(self) -> None:
        """Do what needs other layers' weights. Called once every layer has its own."""


class Model(nn.Module):
    """An architecture, constructed as `Model(config, context)` from a transformers config.

    The forward pass must be the same sequence of operations for every batch: no branching on sizes or values.
    """

    names: ClassVar[CheckpointNames]
    pooling_mode: ClassVar[str] = "lasttoken"
    """What a classification head reads, and the embedding of a checkpoint that declares none."""
    example_config: ClassVar[Mapping[str, Any] | None] = None
    """config.json for a narrow model. The conformance suite adds depth, vocabulary, positions and random weights."""
    needed_features: tuple[Feature, ...] = ()
    """The features that the model asks of the platform, beyond those that its layers state."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__()
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.max_positions: int = config.max_position_embeddings

    def forward(self, batch: Batch) -> Tensor:
        """Return the final hidden states, [tokens, hidden_size]."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the task's head: over the vocabulary to generate, over the labels to classify."""
        raise NotImplementedError
