import numpy as np
import pytest
import torch

from hotshoe import LLM, ConfigurationError, InvalidRequestError, SamplingParams
from tests.support.reference import assert_all_blocks_returned, greedy, random_prompts, tokens

BAD_PARAMS = {
    "n": [0, 1.5, True, 10**9],
    "temperature": [-0.1, 2.1, float("nan"), "1", None],
    "top_p": [0, 1.01],
    "top_k": [-2, 0.01],
    "min_p": [-0.1, 2],
    "presence_penalty": [3, 10**400],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, float("inf")],
    "seed": [2**64, 0.5],
    "max_tokens": [-1, "8"],
    "min_tokens": [-1, 17],
    "logprobs": [-2, True, 21],
    "prompt_logprobs": [1.0, 21],
    "stop": ["", ["a", ""], [1], 5],
    "stop_token_ids": [[-1], [999999], "12", 3],
    "allowed_token_ids": [[], [-1], [999999], ["abc"]],
    "logit_bias": [{"999999": 5}, {"-1": 5}, {"abc": 5}, {-1: 5}, {1: float("nan")}, {1: "5"}, [1]],
    "ignore_eos": ["no"],
    "output_kind": ["delta"],
    "bad_words": [[""], [5], 5],
    "best_of": [2],
    "guided_choice": [["yes", "no"]],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name, values in BAD_PARAMS.items() for value in values],
    ids=lambda v: str(v)[:20],
)
def test_a_bad_sampling_field_is_named(llm, name, value):
    with pytest.raises(InvalidRequestError, match=name) as caught:
        llm.generate("the", SamplingParams(**{name: value}))
    assert caught.value.param == name


def test_a_misspelt_option_gets_a_suggestion(tiny_llama):
    with pytest.raises(InvalidRequestError, match="did you mean 'temperature'"):
        SamplingParams(temprature=0)
    with pytest.raises(ConfigurationError, match="did you mean 'max_model_len'"):
        LLM(tiny_llama, max_model_length=9)


def test_params_are_checked_again_after_assignment(llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        llm.generate("the", params)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ({"prompt_token_ids": []}, "the prompt is empty"),
        ({"prompt_token_ids": [1, 999999]}, "999999, which is not a token id from 0 to 266"),
        ({"prompt_token_ids": [-1]}, "-1, which is not a token id"),
        ({"prompt_token_ids": ["abc"]}, "'abc', which is not a token id"),
        ({"prompt_token_ids": [1.0]}, "not a token id"),
        ({"prompt_token_ids": [5] * 513}, "513 tokens, but the context is 512"),
        ({"prompt_token_ids": [5] * 512}, "needs room for 1 more"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "this model takes only text"),
        ("bad \ud800", "not valid Unicode at 'bad "),
        (None, "must be a string"),
        (b"bytes", "must be a string"),
        ({}, "must be a string"),
    ],
)
def test_a_bad_prompt_is_named_by_index_before_anything_runs(tiny_llama, llm, prompt, message):
    llm.reset_prefix_cache()
    (good,) = random_prompts(40)
    with pytest.raises(InvalidRequestError, match=f"^prompt 1: .*{message}") as caught:
        llm.generate([good, prompt, good])
    assert caught.value.index == 1
    assert_all_blocks_returned(llm)
    assert llm.generate(good, greedy())[0].num_cached_tokens == 0


def test_params_must_match_the_prompts(llm):
    with pytest.raises(InvalidRequestError, match="2 prompts but 1 sets"):
        llm.generate(["a", "b"], [greedy()])
    with pytest.raises(InvalidRequestError, match="must be a SamplingParams, not dict"):
        llm.generate("a", {"temperature": 0})


def test_vllms_options_pass_only_while_they_would_do_nothing(tiny_llama):
    llm = LLM(
        tiny_llama,
        tensor_parallel_size=1,
        quantization=None,
        dtype=torch.float32,
        max_model_len=-1,
        enable_prefix_caching=None,
    )
    assert llm.generate("a", SamplingParams(best_of=None, bad_words=[]), lora_request=None, priority=[0])[0].finished
    with pytest.raises(InvalidRequestError, match=r"lora_request needs .* enable_lora=True"):
        llm.generate("a", lora_request="adapter")


@pytest.mark.parametrize(
    "option",
    [
        {"pipeline_parallel_size": 2},
        {"quantization": "awq"},
        {"dtype": "int8"},
        {"max_model_len": 0},
        {"max_model_len": 513},
        {"max_num_seqs": "8"},
        {"gpu_memory_utilization": 1.5},
        {"kv_cache_memory_bytes": -1},
        {"runner": "draft"},
        {"convert": "classify"},
        {"pooler_config": {"pooling_type": "MEAN"}},
        {"additional_config": "threads=1"},
    ],
)
def test_a_bad_engine_option_is_named(tiny_llama, option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        LLM(tiny_llama, **option)


def test_numpy_values_and_generators_are_taken(llm):
    params = greedy(np.int64(4), top_p=np.float32(0.5), stop_token_ids=np.array([3]))
    prompts = ({"prompt_token_ids": ids} for ids in np.array([[5, 6]]))
    assert tokens(llm.generate(prompts, params)) == tokens(llm.generate({"prompt_token_ids": [5, 6]}, greedy(4)))
    assert llm.generate({"prompt_token_ids": torch.tensor([5, 6])})[0].prompt_token_ids == [5, 6]
    assert llm.generate([]) == []


def test_a_prompt_is_cut_only_on_request_and_keeps_its_end(llm):
    (prompt,) = random_prompts(600)
    for options, length in (({"truncate_prompt_tokens": 10}, 10), ({"truncate_prompt_tokens": -1}, 511)):
        (result,) = llm.generate(prompt, greedy(), tokenization_kwargs=options)
        assert result.prompt_token_ids == prompt["prompt_token_ids"][-length:]
    with pytest.raises(InvalidRequestError, match="no option 'padding'"):
        llm.generate("a", tokenization_kwargs={"padding": True})


def test_the_wrong_task_says_what_the_model_does(llm, tiny_bert):
    with pytest.raises(
        InvalidRequestError, match="loaded to generate, so it cannot embed; load it with convert='embed'"
    ):
        llm.embed("a")
    with pytest.raises(InvalidRequestError, match="cannot score"):
        llm.score("a", "b")
    for call in ("generate", "classify"):
        with pytest.raises(InvalidRequestError, match=f"loaded to embed, so it cannot {call}"):
            getattr(LLM(tiny_bert), call)("a")
