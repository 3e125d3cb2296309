"""Every architecture, for every task, against transformers."""

import pytest
import torch
import transformers

from hotshoe import LLM
from tests.support import families
from tests.support.reference import assert_matches_reference, greedy, random_prompts

PROMPTS = random_prompts(45, 1, 14)
SMALL = {"dtype": "float32", "max_num_batched_tokens": 32, "num_gpu_blocks_override": 16}


def assert_replays_in_one_call(llm):
    assert llm._calls.runtime.engine._executor._runner.model.segments == 1


@pytest.mark.parametrize("name", families.DECODERS)
def test_a_decoder_generates_like_transformers(tmp_path, name):
    llm = LLM(families.save(tmp_path, name), **SMALL)
    for result in llm.generate(PROMPTS, greedy(prompt_logprobs=1)):
        assert_matches_reference(tmp_path, result)
