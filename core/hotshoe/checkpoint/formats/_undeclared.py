"""Quantised checkpoints whose config does not say so."""

import logging
from collections.abc import Collection

from hotshoe.checkpoint.formats.bitsandbytes import BitsAndBytes
from hotshoe.checkpoint.formats.compressed_tensors import CompressedTensors
from hotshoe.checkpoint.formats.fp8 import Fp8
from hotshoe.checkpoint.formats.modelopt import ModelOpt
from hotshoe.plugin import ModelLoadError, WeightFormat

_logger = logging.getLogger("hotshoe")

_READERS: dict[str, type[WeightFormat]] = {
    ".weight.absmax": BitsAndBytes,
    ".SCB": BitsAndBytes,
    ".weight_scale_inv": Fp8,
    ".weight_scale_2": ModelOpt,
    ".weight_scale": CompressedTensors,
}


def recognise(names: Collection[str], origin: str) -> WeightFormat | None:
    """Return the format that these tensors are in, if their names leave no doubt about what their values mean."""
    for name in names:
        if name.endswith(".qweight"):
            raise ModelLoadError(f"{origin} has the tensor {name}, but no quantization_config to say how it is packed")
    for suffix, reader in _READERS.items():  # in order, since several formats have a weight_scale
        for name in names:
            if name.endswith(suffix):
                _logger.warning("%s has no quantization_config, but has %s; going by the tensors", origin, name)
                return reader({})
    return None
