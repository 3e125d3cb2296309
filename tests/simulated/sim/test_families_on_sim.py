"""Every architecture gives transformers' answers on a device that is not the host, without waiting for it."""

import pytest
import transformers

from hotshoe.conformance import simulate
from tests.support import families
from tests.support.watching import syncs_in_forward_passes

simulator = simulate()


@pytest.mark.parametrize("name", [*families.DECODERS, *families.FALLBACKS])
def test_a_decoder(tmp_path, name):
    llm = families.load(families.save(tmp_path, name), device="sim")
    syncs = syncs_in_forward_passes(llm, simulator)
    families.assert_generates_like_transformers(llm, tmp_path)
    assert set(syncs) == {0}


@pytest.mark.parametrize("name", families.ENCODERS)
def test_an_encoder(tmp_path, name):
    families.save(tmp_path, name, transformers.AutoModelForSequenceClassification)
    llm = families.load(tmp_path, device="sim")
    syncs = syncs_in_forward_passes(llm, simulator)
    families.assert_classifies_like_transformers(llm, tmp_path)
    assert set(syncs) == {0}
