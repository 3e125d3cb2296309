"""The conformance suite on simulated cards. All of it takes minutes in the interpreter, so this is a part."""

import os

import pytest

from hotshoe.conformance import run_checks

pytestmark = pytest.mark.slow

# The cuda and rocm columns of the table in docs/models.md follow from this list.
PARTS = [
    ("cuda", "sm75", "platform/*"),
    ("cuda", "sm75", "weights/*/float16"),
    ("rocm", "gfx942", "weights/*/bfloat16"),
    ("cuda", "sm90", "ops/*"),
    ("cuda", "sm90", "cache/*"),
    ("cuda", "sm90", "attention/*/bfloat16"),
    ("rocm", "gfx942", "attention/paged/stale-slots"),
    ("rocm", "gfx942", "models/Llama/generate/bfloat16"),
    ("cuda", "sm80", "models/Llama/generate/float16"),
    ("cuda", "sm80", "models/Mixtral/generate/*"),
    ("cuda", "sm80", "models/Fallback/generate/*"),
    ("cuda", "sm80", "engine/p*"),
]
WHOLE = [("cuda", "sm90", "*"), ("rocm", "gfx942", "*")]


@pytest.mark.parametrize(("device", "card", "only"), WHOLE if os.environ.get("HOTSHOE_WHOLE_SUITE") else PARTS)
def test_conformance(simulate, device, card, only):
    simulate(card)
    report = run_checks(device, only=only)
    assert [result for result in report.results if result.status != "passed"] == []
