"""Images, penalties, drafts and adapters on a simulated card: none takes a step away from the captured graphs."""

import math

import pytest
from transformers import AutoModelForCausalLM

from hotshoe import LLM, SamplingParams
from hotshoe.engine.generation import model_drafter
from hotshoe.lora.request import LoRARequest
from tests.support import adapters
from tests.support.minicpmv import Reference, about, picture, save_minicpmv
from tests.support.reference import assert_matches_reference, greedy, random_prompts, tokens

pytestmark = pytest.mark.slow

SMALL = dict(device="cuda", dtype="float32", max_model_len=64, max_num_batched_tokens=16, num_gpu_blocks_override=8)
SMALL["additional_config"] = {"check_kernels": False}


def test_an_image_is_answered_as_the_reference_does(simulate, tmp_path):
    reference, image, cuda = Reference.load(save_minicpmv(tmp_path)), picture(30, 20), simulate("sm80")
    (result,) = LLM(tmp_path, **SMALL, max_num_seqs=1).generate(about(image, question=""), greedy(3))
    reference.check(result, [image])
    assert len(cuda.replays) == 2 + math.ceil(len(result.prompt_token_ids) / 16)


def test_penalised_steps_overlap_and_wait_once_each(simulate, shallow_llama):
    params = SamplingParams(temperature=0, max_tokens=5, logit_bias={7: 30}, frequency_penalty=2, repetition_penalty=9)
    (expected,) = tokens(LLM(shallow_llama, device="cpu", dtype="float32").generate(random_prompts(3), params))
    cuda = simulate("sm80")
    llm = LLM(shallow_llama, **SMALL, max_num_seqs=1)
    engine, syncs = llm._factory.runtime.engine, cuda.syncs
    (request,) = llm._factory.generate(random_prompts(3), params, None)
    in_flight = [len(engine._in_flight) for _ in engine.run([request])]
    assert [request.samples[0].tokens[3:]] == expected
    assert (in_flight, cuda.syncs - syncs) == ([1, 1, 1, 1, 0], 5)


def test_drafts_are_replayed_with_the_decodes(simulate, tiny_llama, llm):
    prompts, params = random_prompts(14, vocabulary=(7, 8)), SamplingParams(seed=0, logit_bias={7: 14, 8: 12})
    expected, cuda = tokens(llm.generate(prompts, params)), simulate("sm80")
    engine = LLM(tiny_llama, **SMALL, max_num_seqs=4, speculative_config={"num_speculative_tokens": 3})
    assert tokens(engine.generate(prompts, params)) == expected
    handler = engine._factory.runtime.engine.handler
    assert 0 < handler.accepted < handler.drafted
    assert len(cuda.replays) == params.max_tokens - handler.accepted


def test_a_draft_model_replays_graphs_of_its_own(simulate, shallow_llama, monkeypatch):
    monkeypatch.setattr(model_drafter, "step_cost", lambda _: 0)  # or it would not draft with so large a model
    cuda, speculation = simulate("sm80"), {"model": str(shallow_llama), "num_speculative_tokens": 2}
    llm = LLM(shallow_llama, **SMALL, max_num_seqs=3, speculative_config=speculation)
    (result,) = llm.generate(random_prompts(3), greedy(5))
    assert_matches_reference(shallow_llama, result)
    assert llm._factory.runtime.engine.handler.accepted
    assert len({capture.pool for capture in cuda.captures if capture.id in cuda.replays}) == 2


def test_an_adapter_is_replayed_beside_the_base(simulate, shallow_llama, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(shallow_llama).eval()
    reference, cuda = adapters.save_adapter(tmp_path, base), simulate("sm80")
    llm = LLM(shallow_llama, **SMALL, max_num_seqs=2, enable_lora=True, max_lora_rank=8)
    results = adapters.generate(llm, [LoRARequest("a", 1, tmp_path), None], random_prompts(5, 3), max_tokens=2)
    assert adapters.largest_error(results, [reference, base]) < 1e-4
    assert cuda.launches["lora_widen", 0]
    assert len(cuda.replays) == 2
