"""DeepSeek's checkpoints as they are published. tests/support/families.py has the plain ones."""

import json

import pytest
import torch

from hotshoe import ModelLoadError
from hotshoe_cpu._replay import Replay
from tests.support import checkpoints, families, quantised
from tests.support.reference import answers, assert_matches_reference, greedy
from tests.support.released import released_device  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("deepseek"), "deepseek-v3")


def worker_of(llm):
    return llm._factory.runtime.engine._executor


def test_the_cache_holds_one_row_for_each_token(folder, released_device):  # noqa: F811
    llm = families.load(folder, device=released_device)
    families.assert_generates_like_transformers(llm, folder)
    config = json.loads((folder / "config.json").read_text())
    row = 4 * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    assert worker_of(llm).footprint().block_bytes == config["num_hidden_layers"] * 16 * row


def test_the_cpu_replays_it_with_the_same_bits_in_any_batch(folder):
    llm = families.load(folder, dtype="auto", quantization="int8", enable_prefix_caching=False)
    assert isinstance(worker_of(llm)._runner.model, Replay)
    alone = [answers(llm.generate([prompt], greedy(4)))[0] for prompt in families.PROMPTS]
    assert answers(llm.generate(families.PROMPTS, greedy(4))) == alone


def test_block_fp8_with_a_draft_layer(tmp_path):
    def add_layer(index):
        extra = {f"model.layers.{index}.{name}.weight": torch.ones(48) for name in ("enorm", "shared_head.norm")}
        checkpoints.edit_tensors(folder, lambda tensors: tensors.update(extra))

    folder = families.save(tmp_path / "model", "deepseek-v3")
    dequantised = quantised.quantise(folder, "fp8-block", lambda module: "_proj" in module)
    add_layer(2)
    for result in families.load(folder).generate(families.PROMPTS, greedy(4, prompt_logprobs=1)):
        assert_matches_reference(dequantised, result)

    add_layer(3)
    with pytest.raises(ModelLoadError, match=r"no place in the model for the tensors model\.layers\.3"):
        families.load(folder)


def test_groups_that_do_not_divide_the_experts_are_refused(folder):
    with pytest.raises(ModelLoadError, match="n_group=3 and topk_group=2 do not suit 8 experts"):
        families.load(folder, hf_overrides={"n_group": 3})


def test_plan_and_verify_take_it(hotshoe, folder):
    assert hotshoe("plan", folder, "--tensor-parallel-size", "2").status == 0
    assert "agrees with the portable float32 path" in hotshoe("verify", folder, "--device", "cpu").out
