import json

import pytest
import torch

from hotshoe.portable import PortableOps
from hotshoe_cpu._runners import Cores
from tests.conformance.planted import BUGS, Sound
from tests.support import checkpoints, families, hybrids


def verify(hotshoe, *arguments):
    outcome = hotshoe("verify", *arguments, "--json")
    assert outcome.out, outcome.err
    verdict = json.loads(outcome.out)
    assert outcome.status == (0 if verdict["agrees"] else 1)
    return verdict


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt2", "tiny_bert"])
def test_a_sound_device_agrees(hotshoe, request, as_test_device, model):
    folder = request.getfixturevalue(model)
    for options in (
        ("--device", "cpu"),
        ("--device", as_test_device(Sound), "--dtype", "bfloat16", "--max-num-batched-tokens", 16),
    ):
        verdict = verify(hotshoe, folder, *options)
        assert verdict["divergence"] is None
        assert verdict["ops_checked"] > 15


def test_the_first_layer_to_go_wrong_is_named(hotshoe, as_test_device, tiny_llama):
    class Ops(PortableOps):
        calls = 0

        def gated_activation(self, x, kind):
            self.calls += 1
            return super().gated_activation(x, kind) * (1 if self.calls == 1 else 1.01)

    platform = type("Drifting", (Sound,), {"ops": lambda self, precision: Ops(self.device, precision)})
    outcome = hotshoe("verify", tiny_llama, "--device", as_test_device(platform))
    assert outcome.status == 1
    assert "first goes wrong in layers.1.mlp.activation, at gated_activation: its result is off by 0.01" in outcome.out


@pytest.mark.parametrize(
    ("bug", "model", "layer", "op"),
    [
        ("SlotOffByOne", "tiny_llama", "layers.0.self_attn.attention", "paged attention"),
        ("RotatesNeighbours", "tiny_llama", "layers.0.self_attn", "rotary"),
        ("AlwaysCausal", "tiny_bert", "layers.0.attention", "cacheless attention"),
        ("StaleGraphInputs", "tiny_gpt2", "the whole model", "the runner"),
    ],
)
def test_a_planted_bug_is_located(hotshoe, request, as_test_device, bug, model, layer, op):
    found = verify(hotshoe, request.getfixturevalue(model), "--device", as_test_device(BUGS[bug][0]))["divergence"]
    assert (found["layer"], found["op"]) == (layer, op)


def test_a_devices_own_mixture_of_experts_is_what_is_checked(hotshoe, as_test_device, tmp_path):
    folder = families.save(tmp_path / "model", "qwen3-moe")
    assert verify(hotshoe, folder, "--device", "cpu")["agrees"]
    found = verify(hotshoe, folder, "--device", as_test_device(BUGS["SharesAlwaysRenormalised"][0]))["divergence"]
    assert (found["layer"], found["op"]) == ("layers.1.mlp", "experts")


def test_a_tie_between_experts_may_go_either_way(hotshoe, as_test_device, tmp_path):
    class Ops(PortableOps):
        def experts(self, weights):
            mix = super().experts(weights)
            return lambda x, logits: mix(x, logits + torch.tensor([1e-6, 0, 0, 1e-6]))

    def level_the_routers(tensors):
        for name in (name for name in tensors if name.endswith("gate.weight")):
            tensors[name].zero_()

    folder = families.save(tmp_path / "model", "mixtral")
    checkpoints.edit_tensors(folder, level_the_routers)
    platform = type("OtherWay", (Sound,), {"ops": lambda self, precision: Ops(self.device, precision)})
    assert verify(hotshoe, folder, "--device", as_test_device(platform))["divergence"]["layer"] == "the whole model"


@pytest.mark.parametrize("family", ["gemma2", "olmo2"])
def test_other_kinds_of_model_agree(hotshoe, tmp_path, family):
    assert verify(hotshoe, families.save(tmp_path, family), "--device", "cpu")["agrees"]


@pytest.mark.slow
def test_8_bit_activations_are_not_taken_for_a_fault_and_hide_none(hotshoe, tmp_path, monkeypatch):
    """This model is so sensitive that the rounding alone moves a logprob by 0.2."""
    arguments = (hybrids.save(tmp_path, "qwen3.5"), "--device", "cpu", "--quantization", "int8")
    assert verify(hotshoe, *arguments)["agrees"]

    # A fault of the recorded step that float32 does not have.
    record = Cores.record

    def spoil(self, setup, size, cache):
        model = record(self, setup, size, cache)
        is_spoilt = setup.cache.spec.dtype != torch.float32 and not setup.enforce_eager
        return (lambda *arguments: model(*arguments) * 1.2) if is_spoilt else model

    monkeypatch.setattr(Cores, "record", spoil)
    assert verify(hotshoe, *arguments)["divergence"]["op"] == "the runner"


def test_an_overflow_is_blamed_on_the_dtype_or_on_the_weights(hotshoe, as_test_device, llama_copy):
    class Half(Sound):
        def precision(self, dtype):
            return super().precision("float16")

    def scale(factor):
        name = "model.layers.1.mlp.down_proj.weight"
        checkpoints.edit_tensors(llama_copy, lambda tensors: tensors[name].fill_(factor))

    scale(6e4)
    found = verify(hotshoe, llama_copy, "--device", as_test_device(Half))["divergence"]
    assert found == {
        "layer": "layers.1.mlp.down_proj",
        "op": "linear",
        "detail": "its result holds NaN or infinite values",
    }
    scale(3e38)
    found = verify(hotshoe, llama_copy, "--device", "cpu")["divergence"]
    assert found["layer"] == "layers.1.mlp.down_proj"
    assert "weights are at fault" in found["detail"]
