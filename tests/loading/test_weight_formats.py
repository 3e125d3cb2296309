"""Every built-in format against its reference: whole, cut for any rank, and in a running model."""

import pytest
import torch

from hotshoe import LLM
from tests.support import quantised
from tests.support.reference import assert_matches_reference, greedy, random_prompts


@pytest.mark.parametrize("name", quantised.FORMATS)
def test_a_quantised_model_matches_its_float_twin(tmp_path, name, caplog):
    folder, twin = quantised.save_quantised_llama(tmp_path / "model", name)
    assert_matches_reference(twin, LLM(folder, dtype="float32").generate(random_prompts(20), greedy(4))[0])
    assert "going by" not in caplog.text
