"""Images, drafts and adapters on a device that compiles every shape."""

import pytest
from transformers import AutoModelForCausalLM

from hotshoe import LLM, LoRARequest, SamplingParams
from tests.support import adapters
from tests.support.drafts import draft_at_no_cost
from tests.support.minicpmv import Reference, about, picture, save_minicpmv
from tests.support.reference import greedy, random_prompts, tokens

OPTIONS = {"dtype": "float32", "block_size": 16, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 8}


def compiled_so_far(bridge):
    return len(bridge.simulator.shapes), bridge.calls["compilations"], bridge.calls["graph captures"]


def test_images_of_any_shape_compile_nothing_new(mode, bridge, tmp_path):
    reference, images = Reference.load(save_minicpmv(tmp_path)), [picture(100, 90), picture(400, 2), picture(9, 31)]
    bridge.simulator.shapes.clear()
    llm = LLM(tmp_path, device="hpu", **OPTIONS, max_num_seqs=1, max_model_len=60)
    warm = compiled_so_far(bridge)
    for result, image in zip(llm.generate([about(each) for each in images], greedy(3)), images, strict=True):
        reference.check(result, [image])
    assert compiled_so_far(bridge) == warm


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_compile_nothing_new(bridge, tiny_llama, tiny_gpt2, llm, monkeypatch, method):
    draft_at_no_cost(monkeypatch)
    bridge.Machine.lazy = True
    bridge.simulator.shapes.clear()
    drafts = {"num_speculative_tokens": 3, "model": tiny_gpt2 if method == "draft_model" else None}
    engine = LLM(tiny_llama, device="hpu", **OPTIONS, max_num_seqs=4, max_model_len=60, speculative_config=drafts)
    warm, prompts = compiled_so_far(bridge), random_prompts(20, 9, vocabulary=(7, 8))
    params = SamplingParams(max_tokens=30, seed=0, logit_bias={7: 14, 8: 12}, logprobs=2, frequency_penalty=0.01)
    assert tokens(engine.generate(prompts, params)) == tokens(llm.generate(prompts, params))
    handler = engine._factory.runtime.engine.handler
    assert 0 < handler.accepted < handler.drafted
    assert compiled_so_far(bridge) == warm


def test_adapters_that_take_turns_in_a_slot_compile_nothing_new(mode, bridge, shallow_llama, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(shallow_llama).eval()
    bridge.simulator.shapes.clear()
    slots = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 8}
    llm = LLM(shallow_llama, device="hpu", **OPTIONS, **slots, max_num_seqs=2, max_model_len=60)
    warm = compiled_so_far(bridge)
    for number in (1, 2):
        reference = adapters.save_adapter(folder := tmp_path / str(number), base, number)
        results = adapters.generate(llm, [LoRARequest(folder.name, number, folder), None], random_prompts(9, 5))
        assert adapters.largest_error(results, [reference, base]) < 1e-3
    assert compiled_so_far(bridge) == warm
