"""The most used families: transformers' answers on the CPU and on the released plugin, and the same bits in any batch.

test_vision.py gives them images, and test_encoders.py has the encoders.
"""

import pytest

from hotshoe_cpu._replay import Replay
from tests.support import tiny

QUICK = ("gpt_oss", "llama4", "gemma4-mixture", "qwen2_moe", "qwen3_5")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in tiny.NAMED]
)
def test_it_is_right_on_the_cpu_and_on_the_released_plugin(tmp_path, released_device, name):
    reference = tiny.save_named(tmp_path, name)
    llm = tiny.load(tmp_path, device="cpu", enable_prefix_caching=False)
    assert tiny.largest_error(llm, reference) < 1e-3
    assert isinstance(llm._factory.runtime.engine._executor._runner.model, Replay)
    assert tiny.has_the_same_bits_in_any_batch(llm)
    assert tiny.largest_error(tiny.load(tmp_path, device=released_device), reference) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt_oss", ("--device", "acme")),
        ("llama4", ("--device", "acme")),
        ("gemma4-mixture", ("--device", "cpu", "--quantization", "int4")),  # whose attention is sharp
        ("qwen2_moe", ("--device", "cpu", "--quantization", "int4")),  # whose shared expert's gate is one sum
    ],
)
@pytest.mark.usefixtures("released_device")
def test_plan_and_verify_take_it(tmp_path, hotshoe, name, flags):
    tiny.save_named(tmp_path, name)
    assert hotshoe("plan", tmp_path, "--device", "cpu").status == 0
    outcome = hotshoe("verify", tmp_path, *flags)
    assert outcome.status == 0, outcome
