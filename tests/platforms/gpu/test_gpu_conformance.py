"""The conformance suite on simulated cards. All of it takes minutes in the interpreter, so this is a part."""

import os

import pytest

from hotshoe.conformance import run_checks

pytestmark = pytest.mark.slow

# The cuda and rocm columns of the table in docs/models.md follow from this list.
PARTS = [
    ("cuda", "sm75", "platform/*"),
    ("cuda", "sm75", "weights/[!p]*/float16"),
    ("cuda", "sm80", "weights/packed/float16"),
    ("rocm", "gfx942", "weights/*/bfloat16"),
    # The delta rule, the convolution and sampling are slow here. test_kernel_checks.py has smaller cases of them.
    ("cuda", "sm90", "ops/[!cgrs]*/bfloat16"),
    ("cuda", "sm90", "ops/r*/bfloat16"),
    ("cuda", "sm90", "ops/gated_[ar]*/bfloat16"),
    ("cuda", "sm90", "ops/selective_scan/bfloat16"),
    ("cuda", "sm90", "features/*/generate/window/bfloat16"),
    ("cuda", "sm90", "features/cache_groups/generate/window"),
    ("cuda", "sm90", "features/*/generate/*value_size=*/float16"),
    ("rocm", "gfx942", "features/chunked_attention/*/chunk=7/float16"),
    ("cuda", "sm90", "features/fp8_cache/generate/*/bfloat16"),
    ("cuda", "sm80", "features/fp8_cache/generate/swap"),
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
