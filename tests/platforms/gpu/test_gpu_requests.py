"""Images and drafts on a simulated card: neither takes a step away from the captured graphs."""

import math

import pytest

from hotshoe import LLM, SamplingParams
from tests.support.minicpmv import Reference, about, picture, save_minicpmv
from tests.support.reference import greedy, random_prompts, tokens

pytestmark = pytest.mark.slow

SMALL = dict(device="cuda", dtype="float32", max_model_len=64, max_num_batched_tokens=16, num_gpu_blocks_override=8)
SMALL["additional_config"] = {"check_kernels": False}


def test_an_image_is_answered_as_the_reference_does(simulate, tmp_path):
    reference, image, cuda = Reference.load(save_minicpmv(tmp_path)), picture(30, 20), simulate("sm80")
    (result,) = LLM(tmp_path, **SMALL, max_num_seqs=1).generate(about(image, question=""), greedy(3))
    reference.check(result, [image])
    assert len(cuda.replays) == 2 + math.ceil(len(result.prompt_token_ids) / 16)


def test_drafts_are_replayed_with_the_decodes(simulate, tiny_llama, llm):
    prompts, params = random_prompts(14, vocabulary=(7, 8)), SamplingParams(seed=0, logit_bias={7: 14, 8: 12})
    expected, cuda = tokens(llm.generate(prompts, params)), simulate("sm80")
    engine = LLM(tiny_llama, **SMALL, max_num_seqs=4, speculative_config={"num_speculative_tokens": 3})
    assert tokens(engine.generate(prompts, params)) == expected
    handler = engine._factory.runtime.engine.handler
    assert 0 < handler.accepted < handler.drafted
    assert len(cuda.replays) == params.max_tokens - handler.accepted
