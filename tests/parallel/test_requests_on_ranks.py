"""Images and drafts reach every rank, each of which holds the whole image encoder."""

import pytest

from hotshoe import LLM
from tests.support.minicpmv import about, picture, save_minicpmv_int4
from tests.support.reference import greedy


@pytest.mark.slow
def test_minicpm_v_int4_on_two_ranks_answers_as_the_reference_does(tmp_path):
    reference, image = save_minicpmv_int4(tmp_path / "int4"), picture(230, 150)
    options = {"tensor_parallel_size": 2, "max_num_batched_tokens": 32, "speculative_config": {"prompt_lookup_min": 1}}
    with LLM(tmp_path / "int4", device="cpu", dtype="float32", **options) as llm:
        reference.check(llm.generate(about(image), greedy(40))[0], [image])
        assert llm._calls.runtime.engine.flow.drafted
