import pytest

from hotshoe import LLM, InvalidRequestError, SamplingParams
from tests.support import checkpoints
from tests.support.reference import greedy, random_prompts

LETTERS = range(67, 93)


def run(llm, params):
    return llm.generate("the cat", params)[0].outputs[0]


@pytest.mark.parametrize("eos", [checkpoints.EOS, 70, 71, 72])
def test_every_declared_eos_stops(llama_copy, eos):
    checkpoints.edit_json(llama_copy / "generation_config.json", eos_token_id=[70, 71, 99999])
    checkpoints.edit_json(llama_copy / "config.json", eos_token_id=72)
    llm = LLM(llama_copy)
    sample = run(llm, SamplingParams(logit_bias={eos: 100}))
    assert (sample.token_ids, sample.text, sample.finish_reason, sample.stop_reason) == ([eos], "", "stop", None)
    sample = run(llm, SamplingParams(logit_bias={eos: 100}, ignore_eos=True, max_tokens=3))
    assert (sample.token_ids, sample.finish_reason) == ([eos] * 3, "length")

    endings = [checkpoints.EOS, 70, 71, 72]
    sample = run(llm, SamplingParams(logit_bias={**dict.fromkeys(endings, 50), eos: 100}, min_tokens=4))
    assert [token in endings for token in sample.token_ids] == [False] * 4 + [True]


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_token(llm, include):
    params = {"stop_token_ids": [70], "logit_bias": {70: 100}, "include_stop_str_in_output": include}
    sample = run(llm, greedy(min_tokens=2, allowed_token_ids=[69, 70], **params))
    assert (sample.token_ids, sample.finish_reason, sample.stop_reason) == ([69, 69, 70], "stop", 70)
    assert sample.text == ("ccd" if include else "cc")


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_over_three_tokens(llm, include):
    def sample(**fields):
        return run(llm, SamplingParams(seed=0, allowed_token_ids=LETTERS, include_stop_str_in_output=include, **fields))

    text = sample().text
    stop = text[5:8]
    stopped = sample(stop=["never", stop])
    assert (stopped.text, len(stopped.token_ids)) == (text[: 8 if include else 5], 8)
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", stop)
    assert sample(stop=stop, max_tokens=8).finish_reason == "stop"
    cut_short = sample(stop=stop, max_tokens=7)
    assert (cut_short.text, cut_short.finish_reason) == (text[:7], "length")
    assert sample(stop=stop, min_tokens=8).text == text


def test_the_models_context_ends_a_sequence(llm):
    for max_tokens in (None, 100, 10**20):
        sample = llm.generate(random_prompts(509), greedy(max_tokens))[0].outputs[0]
        assert (len(sample.token_ids), sample.finish_reason) == (3, "length")


def test_min_tokens_that_cannot_be_met_is_refused(llm):
    with pytest.raises(InvalidRequestError, match="every allowed token would end"):
        run(llm, greedy(min_tokens=1, allowed_token_ids=[checkpoints.EOS, 9], stop_token_ids=[9]))
    with pytest.raises(InvalidRequestError, match="needs room for 4 more"):
        llm.generate(random_prompts(509), greedy(min_tokens=4))


def test_special_tokens_and_text_can_be_switched(llm):
    only_bos = {"allowed_token_ids": [checkpoints.BOS]}
    assert run(llm, greedy(2, **only_bos)).text == ""
    assert run(llm, greedy(2, skip_special_tokens=False, **only_bos)).text == "<s><s>"
    silent = run(llm, greedy(2, allowed_token_ids=[70], detokenize=False))
    assert (silent.text, silent.token_ids, silent.logprobs[0][70].decoded_token) == ("", [70, 70], None)
