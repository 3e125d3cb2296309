"""The core and the models know no hardware."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VENDORS = re.compile(
    r"(?<![a-z])(cuda|nvidia|nccl|rocm|hip|amd|hpu|habana|gaudi|hccl|intel|xpu|tpu|mps|triton|gpu|avx|neon)(?![a-z])"
)
VLLMS_OPTIONS = re.compile(r"gpu_memory_utilization|num_gpu_blocks|gpu_cache_usage_perc")
EXEMPT = {"core/hotshoe/_util/vendor_packages.py"}


def vendor_names(text):
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", VLLMS_OPTIONS.sub("", text))
    return VENDORS.findall(words.lower())


@pytest.mark.parametrize("code", ["torch.cuda.synchronize()", "x.is_cuda", "class GaudiRunner:", "usesTriton", "AVX2"])
def test_the_check_sees_a_vendor(code):
    assert vendor_names(code)


def test_no_vendor_is_named():
    paths = [path for folder in ("core", "models") for path in (ROOT / folder).rglob("*.py")]
    named = {str(path.relative_to(ROOT)) for path in paths if vendor_names(path.read_text())}
    assert named == EXEMPT
