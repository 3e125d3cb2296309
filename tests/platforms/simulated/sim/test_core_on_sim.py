"""The core and every model are hardware-neutral: they run on a device that is not the host."""

import gc

import pytest
import torch
import transformers

from hotshoe import LLM, InsufficientMemoryError
from hotshoe.conformance import pytest_suite, simulate
from hotshoe.conformance._platforms import SimulatedPlatform
from hotshoe.portable import PortableOps
from tests.support import checkpoints
from tests.support.reference import assert_matches_reference, greedy, random_prompts, tokens
from tests.support.watching import mixed_requests, syncs_in_forward_passes

simulator = simulate()

test_conformance = pytest_suite("sim")


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt2"])
def test_a_decoder_matches_transformers_with_no_sync_in_a_forward_pass(request, model):
    folder = request.getfixturevalue(model)
    llm = LLM(folder, device="sim", dtype="float32", max_num_batched_tokens=32)
    syncs = syncs_in_forward_passes(llm, simulator)
    for result in llm.generate(random_prompts(40, 3), greedy(5, prompt_logprobs=1)):
        assert_matches_reference(folder, result)
    assert set(syncs) == {0}


def test_an_encoder_matches_transformers_with_no_sync_in_a_forward_pass(tmp_path):
    checkpoints.save_bert(tmp_path, transformers.BertForSequenceClassification)
    llm = LLM(tmp_path, device="sim", dtype="float32")
    syncs = syncs_in_forward_passes(llm, simulator)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for result in llm.classify(["the cat sat", "a"]):
        expected = reference(torch.tensor([result.prompt_token_ids])).logits[0].softmax(-1)
        assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-5)
    assert syncs == [0]


def test_two_engines_on_different_platforms_in_one_process(tiny_llama, llm):
    simulated = LLM(tiny_llama, device="sim", dtype="float32")
    for prompt, params in zip(*mixed_requests(12, 60), strict=True):
        assert tokens(simulated.generate(prompt, params)) == tokens(llm.generate(prompt, params))


@pytest.fixture
def small_device(monkeypatch):
    gc.collect()
    monkeypatch.setattr(simulator, "memory_limit", simulator.allocated + (12 << 20))


def test_the_plan_holds_at_full_load_and_closing_frees_it_all(tiny_llama, small_device, caplog):
    before = simulator.allocated
    with LLM(tiny_llama, device="sim", dtype="float32") as llm:
        assert "shrank the step budget" in caplog.text
        results = llm.generate(random_prompts(500, 450, *[9] * 40), greedy(3, temperature=1, prompt_logprobs=20))
    assert not [result.error for result in results if result.error]
    assert "retried" not in caplog.text
    assert simulator.allocated == before
    with pytest.raises(InsufficientMemoryError, match="simulated memory"):
        LLM(tiny_llama, device="sim", kv_cache_memory_bytes=1 << 24)


def test_profiling_corrects_an_estimate_that_is_too_low(tiny_llama, small_device, monkeypatch):
    def blocks():
        with LLM(tiny_llama, device="sim", max_num_batched_tokens=32, max_model_len=64) as llm:
            assert llm.generate(random_prompts(60))[0].error is None
            return llm._factory.runtime.plan.blocks

    class Hungry(PortableOps):
        def rms_norm(self, x, weight, eps):
            torch.empty(5 << 20, dtype=torch.uint8, device=self.device)
            return super().rms_norm(x, weight, eps)

    estimated = blocks()
    monkeypatch.setattr(SimulatedPlatform, "ops", lambda self, precision: Hungry(self.device, precision))
    assert blocks() < 0.7 * estimated
