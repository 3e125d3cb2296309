"""Every weight format on a device that is not the host."""

import pytest
import torch

from hotshoe import LLM
from hotshoe._discovery import Plugins
from hotshoe.conformance import simulate
from hotshoe.portable import _matrices
from tests.support import quantised
from tests.support.layers import as_dense, assert_same_weights, load_quantised
from tests.support.reference import assert_matches_reference, greedy, random_prompts
from tests.support.watching import syncs_in_forward_passes

simulator = simulate()


def on_sim(name, outputs, inputs):
    tensors, dense = quantised.FORMATS[name].encode(torch.randn(outputs, inputs))
    tensors = {f"layer.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}
    return *load_quantised(name, tensors, inputs, outputs, platform=Plugins().open("sim", {})[1]), dense


@pytest.mark.parametrize("name", quantised.FORMATS)
def test_decoded_weights_equal_the_references(name):
    layer, _, dense = on_sim(name, 72, 160)
    assert_same_weights(as_dense(layer.weight, 160, simulator.device), dense)


@pytest.mark.parametrize("name", ["fp8-block", "gptq-act-order", "bnb-nf4"])
def test_a_weight_is_never_widened_whole(name, monkeypatch):
    monkeypatch.setattr(_matrices, "_WIDENED_AT_ONCE", 1 << 14)
    layer, size, dense = on_sim(name, 2048, 256)
    assert size < 0.26 * dense.nbytes
    x, ids = torch.randn(2, 256), torch.tensor([2047, 5], dtype=torch.int32)
    simulator.peak = before = simulator.allocated
    assert_same_weights(layer.weight.rows(ids.to(simulator.device)).cpu(), dense[ids])
    torch.testing.assert_close(layer(x.to(simulator.device)).cpu(), x @ dense.T, atol=1e-3, rtol=0)
    assert simulator.peak - before < dense.nbytes / 4


@pytest.mark.parametrize("name", ["fp8-block", "gptq-act-order"])
def test_a_quantised_model_matches_its_twin_with_no_sync_in_a_forward_pass(tmp_path, name):
    folder, twin = quantised.save_quantised_llama(tmp_path / "model", name)
    llm = LLM(folder, device="sim", dtype="float32", max_num_batched_tokens=32)
    syncs = syncs_in_forward_passes(llm, simulator)
    assert_matches_reference(twin, llm.generate(random_prompts(20), greedy(3))[0])
    assert set(syncs) == {0}
