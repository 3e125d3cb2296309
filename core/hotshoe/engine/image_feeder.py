"""Encodes a step's images, on the device and just ahead of the step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.engine.feeders import Feeder
from hotshoe.layers import Attention, ImageEncoder, Linear, WholeImageEncoder
from hotshoe.plugin import AttentionInputs, GenerationStep, ModelRunner, Step, StepImage, StepSize, Transfer
from hotshoe.portable import blank_pooling_step, pad_inputs

# Beside a layer's widest product, and a copy of it: positions, norms, queries, keys and values at the model's width.
_HIDDEN_STATES_ALIVE = 12


class ImageFeeder(Feeder):
    """Fills an image encoder's table with the features of a step's images.

    Pieces go one at a time, as the platform's attention backend takes a pooling step of one sequence. Only the last
    piece is remembered, because the next chunk of its prompt may begin inside it.
    """

    def __init__(self, encoder: ImageEncoder, runner: ModelRunner[Any, Any], transfer: Transfer) -> None:
        self.encoder = encoder
        self._runner = runner
        self._limits = runner.limits()
        self._transfer = transfer
        self._last: tuple[bytes, Tensor] | None = None

    def workspace_bytes(self, size: StepSize) -> int:
        """Bound the table of features and the temporary memory of the largest piece."""
        encoder = self.encoder
        patches = self._limits.prompt_cost(encoder.most_patches)
        layers = list(encoder.modules())
        piece = StepSize(tokens=patches, sequences=1, context=patches)
        widest = max((each.inputs + sum(each.outputs) for each in layers if isinstance(each, Linear)), default=0)
        specs = {each.spec for each in layers if isinstance(each, Attention)}
        attention = max((encoder.context.attention.workspace_bytes(spec, piece) for spec in specs), default=0)
        hidden_states = 4 * patches * (2 * widest + _HIDDEN_STATES_ALIVE * encoder.hidden_size)
        return self._table_bytes(size) + attention + hidden_states

    def allocate(self, size: StepSize) -> None:
        self.encoder.allocate(size.tokens)

    def warm_up(self) -> None:
        """Run every length that the runner pads to, if it pads."""
        piece = self.encoder.blank_piece()
        most = self._limits.prompt_cost(self.encoder.most_patches)
        patches = self.encoder.patches(piece.pixels)
        unused = np.full(piece.features, -1, np.int32)
        for length in self._limits.prompt_buckets:
            if len(patches[0]) <= length <= most:
                self._store(self._runner.run(partial(self._encode, patches, length)), unused)

    def feed(self, step: Step) -> None:
        if isinstance(step, GenerationStep):
            for image in step.images:
                self._runner.run(partial(self._feed, image))

    def forget(self) -> None:
        self._last = None

    def _feed(self, image: StepImage) -> None:
        if self._last is None or self._last[0] != image.key:
            self._last = None  # frees the last features first
            self._last = image.key, self._features(image)
        self._store(self._last[1], image.rows)

    def _table_bytes(self, size: StepSize) -> int:
        return (1 + size.tokens) * self.encoder.hidden_size * self.encoder.context.precision.activations.itemsize

    def _features(self, image: StepImage) -> Tensor:
        patches = self.encoder.patches(image.pixels)
        return self._encode(patches, self._limits.prompt_cost(len(patches[0])))

    def _encode(self, patches: Sequence[NDArray[Any]], length: int) -> Tensor:
        count = len(patches[0])
        padded = [np.pad(each, [(0, length - count)] + [(0, 0)] * (each.ndim - 1)) for each in patches]
        metadata = self.encoder.context.attention.prepare(pad_inputs(blank_pooling_step([count]), length))
        features: Tensor = self.encoder(list(map(self._transfer.upload, padded)), AttentionInputs(metadata, None))
        return features

    def _store(self, features: Tensor, rows: NDArray[np.int32]) -> None:
        self.encoder.table.index_copy_(0, self._transfer.upload(rows.astype(np.int64) + 1), features)


class WholeImageFeeder(ImageFeeder):
    """An `ImageFeeder` for an encoder that takes whole images, and sizes and runs its own work."""

    encoder: WholeImageEncoder

    def workspace_bytes(self, size: StepSize) -> int:
        return self._table_bytes(size) + self.encoder.workspace_bytes(size)

    def warm_up(self) -> None:
        """Do nothing, since each image has shapes of its own."""

    def _features(self, image: StepImage) -> Tensor:
        return self.encoder.encode({name: self._transfer.upload(array) for name, array in image.inputs.items()})
