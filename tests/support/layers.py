"""Loading one layer on its own, as any rank would."""

import pkgutil

import torch

from hotshoe.checkpoint.formats import hotshoe_weight_formats
from hotshoe.checkpoint.loader import WeightLoader
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import CheckpointNames, Linear, ModelContext
from hotshoe.layers._ranks import Ranks
from tests.support.platforms import HostPlatform
from tests.support.quantised import FORMATS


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


def as_files(tensors):
    return {name: StoredTensor(name, tuple(t.shape), t.dtype, t.nbytes, t.detach) for name, t in tensors.items()}


def reader_for(config):
    (spec,) = (each for each in hotshoe_weight_formats() if each.method == config["quant_method"])
    return pkgutil.resolve_name(spec.format)(config)


def load_quantised(name, tensors, inputs, outputs, **options):
    return load_linear(as_files(tensors), inputs, outputs, reader=reader_for(FORMATS[name].config), **options)


def assert_same_weights(actual, expected):
    """Equal but for the last bit, which depends on the order in which scales are multiplied."""
    torch.testing.assert_close(actual, expected, rtol=2.5e-7, atol=0)
