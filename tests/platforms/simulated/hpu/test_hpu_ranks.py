"""Two simulated cards, each in a process of its own."""

import os

import pytest

from hotshoe import LLM
from tests.support.reference import assert_matches_reference, greedy, random_prompts

SMALL = {"dtype": "float32", "max_model_len": 32, "max_num_seqs": 1, "num_gpu_blocks_override": 1}


@pytest.mark.slow
def test_two_ranks_match_transformers(mode, shallow_llama):
    os.environ["PT_HPU_LAZY_MODE"] = str(int(mode == "lazy"))
    os.environ["HABANA_VISIBLE_MODULES"] = "4,6"
    with LLM(shallow_llama, device="hpu", tensor_parallel_size=2, **SMALL) as llm:
        for result in llm.generate(random_prompts(9, 20), greedy(4)):
            assert_matches_reference(shallow_llama, result)
    assert "HLS_MODULE_ID" not in os.environ
