"""Loading one layer on its own, as any rank would."""

import torch

from hotshoe.checkpoint.loader import WeightLoader
from hotshoe.layers import CheckpointNames, Linear, ModelContext
from hotshoe.layers._ranks import Ranks
from tests.support.platforms import HostPlatform


def load_linear(
    tensors, inputs, outputs, *, names=None, reader=None, split=None, rank=(0, 1), bias=False, platform=None, **options
):
    """Returns the layer, whose name in the file is "layer", and the size that the loader promised."""
    platform = platform or HostPlatform(None)
    precision = platform.precision("float32")
    context = ModelContext(
        task="generate",
        ops=platform.ops(precision),
        attention=None,
        device=platform.device,
        precision=precision,
        ranks=Ranks(index=rank[0], count=rank[1]),
    )
    root = torch.nn.ModuleDict({"layer": Linear(context, inputs, outputs, bias=bias, split=split)})
    kinds = platform.capabilities().weights
    loader = WeightLoader(root, names or CheckpointNames(), tensors, "the file", reader, kinds, **options)
    loader.load(lambda size: None)
    return root["layer"], loader.size


def as_dense(matrix, inputs, device="cpu"):
    return matrix.linear(torch.eye(inputs).to(device), None).cpu().T
