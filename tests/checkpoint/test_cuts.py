"""What a rank loads is a slice of the whole weight, and it touches no other."""

import pytest
import torch
from safetensors.torch import save_file

from hotshoe.checkpoint.source import ModelSource
from hotshoe.checkpoint.tensors import list_tensors
from hotshoe.layers import CheckpointNames
from tests.support.layers import as_dense, load_linear


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("split", ["outputs", "inputs"])
def test_a_rank_reads_only_its_share_of_a_dense_weight(tmp_path, split, fused, transposed):
    weight, bias = torch.full((18, 9), torch.nan), torch.randn(18)
    rows = [2, 3, 10, 11, 12, 13] if split == "outputs" else list(range(18))
    own = (rows, slice(None) if split == "outputs" else slice(3, 6))
    weight[own] = torch.randn_like(weight[own])
    tensors = {}
    for name, part in {"layer": slice(18)}.items() if fused else {"a": slice(6), "b": slice(6, 18)}.items():
        tensors[f"{name}.weight"] = (weight[part].T if transposed else weight[part]).contiguous().clone()
        tensors[f"{name}.bias"] = bias[part].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    names = CheckpointNames(renames={} if fused else {"layer": ("a", "b")}, transposed=("layer",) * transposed)

    stored = list_tensors(ModelSource(str(tmp_path)))
    layer, size = load_linear(stored, 9, (6, 12), names=names, split=split, rank=(1, 3), bias=True)
    assert torch.equal(as_dense(layer.weight, weight[own].shape[1]), weight[own])
    assert torch.equal(layer.bias, bias[rows])
    assert size == weight[own].nbytes + bias[rows].nbytes
