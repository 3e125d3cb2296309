"""Every architecture gives transformers' answers on a device that is not the host, without waiting for it."""

import pytest
import transformers

from hotshoe.conformance import simulate
from tests.support import families, hybrids, tiny
from tests.support.reference import greedy, random_prompts, reference_logits
from tests.support.watching import syncs_in_forward_passes

simulator = simulate()


@pytest.mark.parametrize("name", [*families.DECODERS, *families.FALLBACKS])
def test_a_decoder(tmp_path, name):
    llm = families.load(families.save(tmp_path, name), device="sim")
    syncs = syncs_in_forward_passes(llm, simulator)
    families.assert_generates_like_transformers(llm, tmp_path)
    assert set(syncs) == {0}


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "falcon-h1"])
def test_a_hybrid(tmp_path, name):
    llm = families.load(hybrids.save(tmp_path, name), device="sim")
    syncs = syncs_in_forward_passes(llm, simulator)
    families.assert_generates_like_transformers(llm, tmp_path)
    assert set(syncs) == {0}


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4", "gemma4", "glm4_moe"])
def test_a_family_of_the_wide_tier(tmp_path, model_type):
    """In half precision every expert is chosen, so that rounding cannot change the choice."""
    reference = tiny.save(tmp_path, model_type, num_experts_per_tok=8, topk_group=2)
    llm = tiny.load(tmp_path, device="sim")
    syncs = syncs_in_forward_passes(llm, simulator)
    assert tiny.largest_error(llm, reference) < 1e-3
    assert set(syncs) == {0}
    assert tiny.largest_error(tiny.load(tmp_path, device="sim", dtype="float16"), reference) < 0.2


@pytest.mark.parametrize("name", families.ENCODERS)
def test_an_encoder(tmp_path, name):
    families.save(tmp_path, name, transformers.AutoModelForSequenceClassification)
    llm = families.load(tmp_path, device="sim")
    syncs = syncs_in_forward_passes(llm, simulator)
    families.assert_classifies_like_transformers(llm, tmp_path)
    assert set(syncs) == {0}


@pytest.mark.parametrize("name", ["mixtral", "olmo2", "qwen3", *families.FALLBACKS])
def test_a_decoder_in_half_precision(tmp_path, name):
    llm = families.load(families.save(tmp_path, name), device="sim", dtype="float16")
    (result,) = llm.generate(random_prompts(12), greedy(1, prompt_logprobs=0))
    ids = result.prompt_token_ids
    expected = reference_logits(tmp_path, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    ours = [row[token].logprob for row, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)]
    assert ours == pytest.approx(expected.tolist(), abs=0.05)


def test_verify_follows_a_quantised_mixture_of_experts(hotshoe, tmp_path):
    outcome = hotshoe("verify", families.save(tmp_path, "mixtral"), "--device", "sim", "--quantization", "int8")
    assert outcome.status == 0, outcome
    assert "agrees with the portable float32 path" in outcome.out


@pytest.mark.parametrize("model_type", ["modernbert", "gte"])
def test_an_encoder_of_the_wide_tier(tmp_path, model_type):
    sizes = dict(hidden_size=48, intermediate_size=72, num_attention_heads=4, local_attention=10)
    families.save_as(tmp_path, model_type, transformers.AutoModelForSequenceClassification, **sizes)
    llm = families.load(tmp_path, device="sim")
    syncs = syncs_in_forward_passes(llm, simulator)
    families.assert_classifies_like_transformers(llm, tmp_path)
    assert set(syncs) == {0}
