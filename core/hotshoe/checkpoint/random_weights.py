"""`load_format="dummy"`: random tensors in place of the files', the same on every device."""

import math
import zlib
from functools import partial

import torch
from torch import Tensor

from hotshoe.checkpoint.loader import Wanted, wanted_tensors
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import Model


def random_tensors(model: Model) -> dict[str, StoredTensor]:
    """Return a random tensor for each that the model needs.

    They are bfloat16, which every dtype holds all but exactly, so that runs in different dtypes compare.
    """
    wanted = [each for _, spec, parts in wanted_tensors(model, model.names) if spec.required for each in parts]
    return {
        each.name: StoredTensor(
            each.name, each.stored_shape, torch.bfloat16, 2 * math.prod(each.shape), partial(_draw, each)
        )
        for each in wanted
    }


def _draw(wanted: Wanted) -> Tensor:
    # Scaled so that activations stay near 1 at any depth, and no norm or bias can be dropped unnoticed.
    is_vector = len(wanted.shape) == 1
    mean = float(is_vector and wanted.name.endswith("weight"))
    reach = 0.3 if is_vector else math.sqrt(3 / wanted.shape[-1])
    generator = torch.Generator().manual_seed(zlib.crc32(wanted.name.encode()))
    return torch.empty(wanted.stored_shape).uniform_(mean - reach, mean + reach, generator=generator).bfloat16()
