"""Real decoders against transformers."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from hotshoe import LLM, AsyncLLM, ModelLoadError, RequestOutputKind, SamplingParams
from hotshoe.text.detokenizer import Detokenizer
from hotshoe_cpu._library import bfloat16_arithmetics, instruction_sets
from tests.support.reference import answers, assert_matches_reference, greedy, reference_logits, scheduler_of, tokens

pytestmark = pytest.mark.slow

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
STORY = (Path(__file__).parent / "story.txt").read_text()


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def uncached(name):
    return LLM(name, dtype="float32", enable_prefix_caching=False, max_num_batched_tokens=2048)


@pytest.fixture(scope="module")
def prompts(uncached):
    story = uncached.get_tokenizer().encode(STORY)
    assert len(story) > 300
    spans = [story[:300], story[40:71], story[80:112], story[120:153], story[:40] + story[200:210]]
    return [*({"prompt_token_ids": span} for span in spans), "The capital of France is"]


@pytest.fixture(scope="module")
def params():
    return [*[greedy(24)] * 4, greedy(24, prompt_logprobs=1), greedy(24, temperature=1, seed=7, n=3)]


@pytest.fixture(scope="module")
def alone(uncached, prompts, params):
    return [uncached.generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]


def test_float32_matches_transformers(name, alone):
    for result in alone[:-1]:
        assert_matches_reference(name, result)


def test_portable_ops_match_transformers(name, prompts):
    options = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 8, "additional_config": {"kernels": "portable"}}
    llm = LLM(name, dtype="float32", **options)
    for result in llm.generate(prompts[1:] * 2, greedy(20)):
        assert_matches_reference(name, result)
    assert scheduler_of(llm).preemptions


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 2048},
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 23},
        {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 23, "swap_space": 0.1},
    ],
    ids=["batched", "chunked", "recomputed", "swapped"],
)
def test_scheduling_changes_no_bit(name, prompts, params, alone, options):
    llm = LLM(name, dtype="float32", **options)
    assert answers(llm.generate(prompts, params)) == answers(alone)
    if "num_gpu_blocks_override" in options:
        assert scheduler_of(llm).preemptions
    else:
        again = llm.generate(prompts, params)
        assert answers(again) == answers(alone)
        assert [result.num_cached_tokens for result in again[:4]] == [288, 16, 16, 32]


@pytest.mark.parametrize(("arithmetic", "bound"), [("float32", 0.005), ("auto", 0.03)])
def test_the_default_dtype_is_close_on_average(name, arithmetic, bound):
    if arithmetic == "auto" and not any(map(bfloat16_arithmetics, instruction_sets())):
        pytest.skip("this processor has only float32 arithmetic")
    llm = LLM(name, additional_config={"arithmetic": arithmetic})
    (result,) = llm.generate(STORY, greedy(30, prompt_logprobs=0))
    token_ids = result.prompt_token_ids + result.outputs[0].token_ids
    expected = reference_logits(name, token_ids).log_softmax(-1)
    rows = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    errors = [
        abs(row[token].logprob - expected[i, token])
        for i, (row, token) in enumerate(zip(rows, token_ids[1:], strict=True))
    ]
    assert np.mean(errors) < bound


def test_korean_and_emoji_are_never_split(uncached):
    text, tokenizer = "안녕하세요, 세계! 👩‍🚀 naïve 日本語", uncached._factory.runtime.tokenizer
    detokenizer = Detokenizer(tokenizer, [], skip_special=True)
    assert "".join(map(detokenizer.push, tokenizer.transformers.encode(text))) == text
    sample = uncached.generate("안녕", SamplingParams(seed=0, max_tokens=60, allowed_token_ids=range(20, 256)))[
        0
    ].outputs[0]
    assert sample.text == tokenizer.transformers.decode(sample.token_ids, clean_up_tokenization_spaces=False)


def test_a_stream_holds_back_a_stop_string_and_releases_what_did_not_match():
    engine = AsyncLLM(GPT2, dtype="float32")

    async def stream(max_tokens, stop=None):
        params = greedy(max_tokens, stop=stop, output_kind=RequestOutputKind.DELTA)
        return [output.outputs[0] async for output in engine.generate("The capital of France is", params)]

    token_ids = [token for piece in asyncio.run(stream(8)) for token in piece.token_ids]
    decode = engine.get_tokenizer().decode
    stop = decode(token_ids[3:6])
    assert "".join(piece.text for piece in asyncio.run(stream(8, stop))) == decode(token_ids[:3])
    assert "".join(piece.text for piece in asyncio.run(stream(5, stop))) == decode(token_ids[:5])


def test_chat_ends_on_the_end_of_turn_token():
    llm = LLM(SMOL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=100))
    expected = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (result.prompt_token_ids, result.outputs[0].finish_reason) == (expected, "stop")
    assert tokens([result])[0][0][-1] == llm.get_tokenizer().convert_tokens_to_ids("<|im_end|>")
    assert "Paris" in result.outputs[0].text


def test_a_name_that_the_hub_does_not_have():
    with pytest.raises(ModelLoadError, match="SmolLM2-135M-Instrcut"):
        LLM("HuggingFaceTB/SmolLM2-135M-Instrcut")
