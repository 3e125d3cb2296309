import os

import pytest
import torch

from hotshoe import LLM, ConfigurationError, DeviceError, InsufficientMemoryError
from hotshoe._discovery import Plugins
from hotshoe.conformance import run_checks
from hotshoe.plugin import AttentionSpec, EightBitWeight, ExpertsSpec, FourBitWeight, StackedExperts, StepSize


def open_platform(device="hpu", **options):
    return Plugins().open(device, options)[1]


def test_it_is_the_default_when_there_is_a_card_and_probing_takes_none(bridge):
    os.environ["PT_HPU_WEIGHT_SHARING"] = "1"
    os.environ.pop("PT_HPU_LAZY_MODE", None)
    assert Plugins().choose(None).spec.name == "hpu"
    assert not bridge.Machine.initialised
    assert (os.environ["PT_HPU_LAZY_MODE"], os.environ["PT_HPU_WEIGHT_SHARING"]) == ("0", "1")
    assert (open_platform().capabilities().collectives, open_platform().ray_resource) == ("hccl", "HPU")


def test_with_no_card_it_says_so(bridge):
    bridge.Machine.cards = 0
    assert Plugins().choose(None).spec.name == "cpu"
    with pytest.raises(DeviceError, match="finds no Gaudi card"):
        open_platform()


def test_a_process_is_bound_to_one_card():
    os.environ["HABANA_VISIBLE_MODULES"] = "4, 6"
    with pytest.raises(DeviceError, match="no hpu:2; 2 Gaudi"):
        open_platform("hpu:2")
    for _ in range(2):
        open_platform("hpu:1")
    assert os.environ["HLS_MODULE_ID"] == "6"
    with pytest.raises(DeviceError, match="hpu:0 needs a process of its own"):
        open_platform("hpu:0")


def test_a_card_is_not_guessed_when_only_some_are_visible(bridge):
    with pytest.raises(DeviceError, match="set HABANA_VISIBLE_MODULES"):
        open_platform("hpu:1")
    bridge.Machine.cards = 8
    open_platform("hpu:1")
    assert os.environ["HLS_MODULE_ID"] == "1"


def test_attention_at_a_context_of_128k_holds_back_a_few_gibibytes():
    platform = open_platform()
    spec = AttentionSpec(heads=32, kv_heads=8, head_size=128, scale=1)
    attention = platform.attention(platform.precision("auto"))
    assert attention.workspace_bytes(spec, StepSize(tokens=2048, sequences=1, context=1 << 17)) < 2 << 30


def test_int4_weights_and_plain_experts_take_the_bridges_own_ops():
    platform = open_platform()
    ops = platform.ops(platform.precision("auto"))
    codes = torch.zeros(8, 16, dtype=torch.uint8)
    weight = FourBitWeight(codes=codes, scales=torch.ones(8, 1), group_size=32, zeros=codes[:, :1])
    assert type(ops.four_bit(weight)).__name__ == "Int4Matrix"
    stacks = StackedExperts(up=torch.ones(32, 4).bfloat16(), down=torch.ones(8, 8).bfloat16())
    for changes, kind in (({}, "FusedExperts"), ({"limit": 7.0}, "TiledExperts")):
        spec = ExpertsSpec(count=2, chosen=1, size=4, inner_size=8, **changes)
        assert type(ops.routed_experts(spec, stacks)).__name__ == kind


def test_memory_is_held_back_for_graphs(tiny_llama):
    with pytest.raises(InsufficientMemoryError, match="graphs"):
        LLM(tiny_llama, device="hpu", additional_config={"graph_memory": 0.99})
    with pytest.raises(ConfigurationError, match="graph_memory must be"):
        open_platform(graph_memory=2)


@pytest.mark.parametrize(("chip", "largest"), [("GAUDI2", 224), ("GAUDI3", 448)])
def test_fp8_weights_stay_within_the_chips_range(bridge, chip, largest):
    bridge.Machine.chip = chip
    platform = open_platform()
    values = torch.tensor([[448.0, -256], [1, 0.5]])
    for block in ((1, 2), (2, 2)):
        weight = EightBitWeight(values=values.to(torch.float8_e4m3fn), scales=torch.ones(2 // block[0], 1), block=block)
        matrix = platform.ops(platform.precision("auto")).eight_bit(weight)
        assert matrix.weight.values.float().abs().max().item() == largest
        assert matrix.linear(torch.eye(2).bfloat16().to("hpu"), None).T.tolist() == values.tolist()
    assert not run_checks("hpu", only="weights/*").failures


def test_the_first_gaudi_has_no_fp8(bridge):
    bridge.Machine.chip = "GAUDI"
    assert {result.status for result in run_checks("hpu", only="weights/fp8/*").results} == {"skipped"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": 5, "causal": True}, "unequal lengths"),
        ({"causal": True, "mask": (1, 1, 3, 3)}, "together"),
        ({"mask": (3, 3)}, "4-D"),
    ],
)
def test_the_stand_in_rejects_what_the_bridge_is_not_known_to_take(options, message):
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    query, key = torch.ones(1, 2, 3, 8), torch.ones(1, 2, options.get("keys", 3), 8)
    mask = torch.zeros(options["mask"]) if "mask" in options else None
    with pytest.raises(RuntimeError, match=message):
        FusedSDPA.apply(query, key, key, mask, 0.0, options.get("causal", False))
    with pytest.raises(TypeError):
        FusedSDPA.apply(query, key, key, is_causal=True)
