from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from hotshoe import LLM, InvalidRequestError, SamplingParams
from hotshoe.engine.generation.sampling import uniform
from hotshoe.layers import OutputHead
from tests.support import checkpoints
from tests.support.reference import greedy, random_prompts, reference_logits, tokens

(PROMPT,) = random_prompts(25)
PROMPT_IDS = PROMPT["prompt_token_ids"]


def first_sample(llm, params):
    return llm.generate(PROMPT, params)[0].outputs[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 3},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.4, "presence_penalty": 2},
        {"logit_bias": {7: 3, "8": 3.5}, "repetition_penalty": 1.5, "frequency_penalty": 0.3},
        {"logit_bias": {token: token % 5 - 2 for token in range(150)}, "repetition_penalty": 1.5},
        {"allowed_token_ids": [5, 50, 150]},
    ],
)
def test_adjustments_change_the_choice_but_not_the_reported_logprobs(llm, tiny_llama, fields):
    sample = first_sample(llm, greedy(40, **fields))
    assert sample.token_ids != first_sample(llm, greedy(40)).token_ids
    all_logits = reference_logits(tiny_llama, PROMPT_IDS + sample.token_ids)[len(PROMPT_IDS) - 1 :]
    for position, token in enumerate(sample.token_ids):
        logits, generated = all_logits[position].clone(), sample.token_ids[:position]
        assert sample.logprobs[position][token].logprob == pytest.approx(logits.log_softmax(-1)[token].item(), abs=1e-4)
        assert sample.logprobs[position][token].rank == 1 + (logits > logits[token]).sum()
        for biased, bias in fields.get("logit_bias", {}).items():
            logits[int(biased)] += bias
        repetition = RepetitionPenaltyLogitsProcessor(float(fields.get("repetition_penalty", 1)))
        logits = repetition(torch.tensor([PROMPT_IDS + generated]), logits[None])[0]
        for seen, count in Counter(generated).items():
            logits[seen] -= fields.get("presence_penalty", 0) + count * fields.get("frequency_penalty", 0)
        assert token == max(fields.get("allowed_token_ids", range(len(logits))), key=lambda i: logits[i])


@pytest.mark.parametrize("kernels", [{}, {"kernels": "portable"}])
def test_samples_follow_the_models_distribution(tiny_llama, kernels):
    params = SamplingParams(n=3000, seed=0, max_tokens=1, temperature=0.7, top_k=8, ignore_eos=True)
    (samples,) = tokens(LLM(tiny_llama, additional_config=kernels).generate(PROMPT, params))
    top = reference_logits(tiny_llama, PROMPT_IDS)[-1].topk(8)
    counts, expected = Counter(token for (token,) in samples), (top.values / 0.7).softmax(-1) * 3000
    assert set(counts) == set(top.indices.tolist())
    chi_squared = sum(
        (counts[token] - mean) ** 2 / mean for token, mean in zip(top.indices.tolist(), expected, strict=True)
    )
    assert chi_squared < 24.3  # 7 degrees of freedom, p = 0.001


def test_the_random_numbers_are_splitmix64s():
    # The generator's published first outputs for a seed of 0.
    published = (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F)
    assert [uniform(0, position) for position in range(3)] == [(value >> 40) / 2**24 for value in published]


@pytest.mark.parametrize(
    "fields", [{"temperature": 9e-6}, {"temperature": 1e-5}, {"top_k": 1}, {"top_p": 1e-60}, {"min_p": 1}]
)
def test_the_extremes_are_greedy(llm, fields):
    assert first_sample(llm, greedy(**{"temperature": 2, **fields})) == first_sample(llm, greedy())


def test_a_top_k_past_the_vocabulary_is_no_limit(llm):
    samples = [first_sample(llm, SamplingParams(seed=1, top_k=top_k)) for top_k in (0, -1, 9_999_999, 10**30)]
    assert all(sample == samples[0] for sample in samples)


def test_a_row_always_holds_the_actual_token(llm, tiny_llama):
    params = [greedy(3, logprobs=count, prompt_logprobs=count, allowed_token_ids=[9]) for count in (0, 5, None)]
    only_actual, five, none = llm.generate([PROMPT] * 3, params)
    assert (none.prompt_logprobs, none.outputs[0].logprobs, none.outputs[0].cumulative_logprob) == (None, None, None)
    assert only_actual.prompt_logprobs[0] is None
    actual = [*PROMPT_IDS[1:], 9, 9, 9]
    assert [list(row) for row in only_actual.prompt_logprobs[1:] + only_actual.outputs[0].logprobs] == [
        [t] for t in actual
    ]

    expected = reference_logits(tiny_llama, [*PROMPT_IDS, 9, 9]).log_softmax(-1)
    for row, token, logprobs in zip(five.prompt_logprobs[1:] + five.outputs[0].logprobs, actual, expected, strict=True):
        order = logprobs.argsort(descending=True).tolist()
        assert {i: entry.rank for i, entry in row.items()} == {i: order.index(i) + 1 for i in [token, *order[:5]]}
        assert row[token].decoded_token == llm.get_tokenizer().decode([token])
    assert five.outputs[0].cumulative_logprob == pytest.approx(expected[-3:, 9].sum().item(), abs=1e-4)


def test_all_logprobs_need_the_engines_leave(llm, tiny_llama):
    with pytest.raises(InvalidRequestError, match="max_logprobs of 20"):
        first_sample(llm, greedy(logprobs=-1))
    (row,) = first_sample(LLM(tiny_llama, max_logprobs=-1), greedy(1, logprobs=-1)).logprobs
    assert np.exp([entry.logprob for entry in row.values()]).sum() == pytest.approx(1)


def test_a_long_prompt_is_scored_in_slices(llm, monkeypatch):
    rows, forward = [], OutputHead.forward
    monkeypatch.setattr(OutputHead, "forward", lambda self, hidden: rows.append(len(hidden)) or forward(self, hidden))
    (result,) = llm.generate(random_prompts(512), greedy(0, prompt_logprobs=1))
    assert (len(result.prompt_logprobs), result.outputs[0].token_ids) == (512, [])
    assert max(rows) == 64


def test_the_models_recommendations_apply_only_without_params(llama_copy):
    checkpoints.edit_json(llama_copy / "generation_config.json", temperature=0.0, max_new_tokens=5, top_k=None)
    llm = LLM(llama_copy)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0, max_tokens=5)
    assert tokens(llm.generate(PROMPT)) == tokens(llm.generate(PROMPT, greedy(5)))
    assert len(first_sample(llm, SamplingParams(ignore_eos=True)).token_ids) == 16
    assert LLM(llama_copy, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_the_models_recommendations_mean_what_they_do_to_transformers(llama_copy, llm, caplog):
    (usual,) = llm.generate(PROMPT, greedy(1))
    stated = dict(do_sample=False, temperature=2.0, max_new_tokens=9, suppress_tokens=usual.outputs[0].token_ids)
    checkpoints.edit_json(llama_copy / "generation_config.json", **stated, no_repeat_ngram_size=50, num_beams=1)
    (result,) = LLM(llama_copy, dtype="float32").generate(PROMPT)
    assert "for no_repeat_ngram_size, which is not applied" in caplog.text
    expected = AutoModelForCausalLM.from_pretrained(llama_copy).generate(torch.tensor([result.prompt_token_ids]))
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected[0].tolist()


@pytest.mark.parametrize("vocab_size", [4096, 4223])
def test_logprobs_over_a_large_vocabulary_are_the_likeliest_with_their_ranks(tmp_path, vocab_size):
    llm = LLM(checkpoints.save_llama(tmp_path, vocab_size=vocab_size), device="cpu", dtype="float32")
    (result,) = llm.generate(random_prompts(60), SamplingParams(max_tokens=0, prompt_logprobs=6))
    prompt = result.prompt_token_ids
    for row, actual, logits in zip(
        result.prompt_logprobs[1:], prompt[1:], reference_logits(tmp_path, prompt), strict=False
    ):
        order = logits.argsort(descending=True).tolist()
        assert sorted(row, key=lambda token: row[token].rank)[:6] == order[:6]
        assert abs(row[actual].rank - 1 - order.index(actual)) <= 1  # neighbours in the crowd may round apart
