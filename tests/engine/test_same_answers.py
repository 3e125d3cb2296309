"""A request's answer does not depend on how it is scheduled. On the CPU kernels, not by one bit."""

import pytest
import torch

from hotshoe import LLM, SamplingParams
from tests.support.reference import (
    answers,
    assert_all_blocks_returned,
    assert_matches_reference,
    greedy,
    random_prompts,
    scheduler_of,
    tokens,
)

PROMPTS = random_prompts(31, 32, 33, 90, 1, 47)
SCHEDULES = {
    "batched": {},
    "chunked": {"max_num_batched_tokens": 7},
    "large blocks": {"block_size": 32, "max_num_batched_tokens": 16},
    "two at a time": {"max_num_seqs": 2},
    "recomputed": {"num_gpu_blocks_override": 9, "enable_prefix_caching": False},
    "recomputed from cache": {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 20},
    "swapped": {"num_gpu_blocks_override": 9, "swap_space": 0.01},
}


@pytest.mark.parametrize("options", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt2"])
def test_portable_ops_match_transformers(request, model, options):
    model = request.getfixturevalue(model)
    llm = LLM(model, dtype="float32", additional_config={"kernels": "portable"}, **options)
    for layer in llm._factory.runtime.engine._executor._cache.layers:
        layer[:64] = torch.nan
    for result in llm.generate(PROMPTS, greedy(40, prompt_logprobs=1)):
        assert_matches_reference(model, result)
    assert bool(scheduler_of(llm).preemptions) == ("num_gpu_blocks_override" in options)


@pytest.mark.parametrize("options", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_the_kernels_give_identical_bits(tiny_llama, dtype, options):
    sampled = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "n": 3, "frequency_penalty": 0.5}
    params = [greedy(40), greedy(40, **sampled), greedy(40, prompt_logprobs=2)] * 2
    alone = LLM(tiny_llama, dtype=dtype, enable_prefix_caching=False, max_num_seqs=1).generate(PROMPTS, params)
    llm = LLM(tiny_llama, dtype=dtype, **options)
    for layer in llm._factory.runtime.engine._executor._cache.layers:
        layer[:64] = torch.nan
    for _ in range(2):
        together = llm.generate(PROMPTS, params)
        assert answers(together) == answers(alone)
        assert [each.prompt_logprobs for each in together] == [each.prompt_logprobs for each in alone]
    assert bool(scheduler_of(llm).preemptions) == ("num_gpu_blocks_override" in options)
    assert bool(scheduler_of(llm).host_pool._handed_out) == ("swap_space" in options)
    assert_all_blocks_returned(llm)


def test_cached_tokens_are_counted(tiny_llama):
    llm = LLM(tiny_llama)

    def cached(prompts):
        return [result.num_cached_tokens for result in llm.generate(prompts, greedy())]

    assert cached(PROMPTS[:3]) == [0, 0, 0]
    assert cached(PROMPTS[:3]) == [16, 16, 32]
    assert cached({"prompt_token_ids": PROMPTS[2]["prompt_token_ids"][:20] + [5] * 30}) == [16]
    assert cached({"prompt_token_ids": [5] * 16 + PROMPTS[2]["prompt_token_ids"][16:]}) == [0]
    llm.reset_prefix_cache()
    assert cached([PROMPTS[3]] * 3) == [0, 80, 80]


def test_a_reply_is_cached_for_the_next_turn(tiny_llama):
    llm = LLM(tiny_llama)
    (first,) = llm.generate(PROMPTS[0], greedy(40))
    follow_up = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids + [9]}
    assert llm.generate(follow_up, greedy())[0].num_cached_tokens == 64


def test_seeded_samples_differ_from_each_other_and_repeat(llm):
    def sample(**fields):
        return tokens(llm.generate(PROMPTS[0], SamplingParams(max_tokens=20, ignore_eos=True, **fields)))[0]

    four = sample(seed=1, n=4)
    assert len(set(map(tuple, four))) == 4
    assert sample(seed=1, n=4) == four
    assert sample(seed=1) == four[:1]
    assert not set(map(tuple, sample(seed=2, n=4))) & set(map(tuple, four))
    assert sample() != sample(seed=-1)
    assert len(sample(seed=2**63 - 1, n=2)) == 2


def test_the_engines_seed_repeats_unseeded_requests(tiny_llama):
    def sample(seed):
        return tokens(LLM(tiny_llama, seed=seed).generate(PROMPTS[:2]))

    assert sample(3) == sample(3) != sample(4)
    assert sample(None) != sample(None)
