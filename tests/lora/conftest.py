from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from hotshoe import LLM
from hotshoe.lora.request import LoRARequest
from tests.support.adapters import save_adapter

SETTINGS = {
    "everywhere": {"r": 8},
    "stabilised": {"r": 5, "use_rslora": True, "target_modules": ["k_proj", "up_proj", "down_proj"]},
    "patterned": {
        "rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\..*": 1},
        "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 20, "gate_proj": 2.5},
    },
}


@pytest.fixture(scope="package")
def llama(tmp_path_factory, tiny_llama):
    """Three adapters of `tiny_llama` and then None, beside the reference model of each."""
    base = AutoModelForCausalLM.from_pretrained(tiny_llama).eval()
    requests, references = [], []
    for number, (name, settings) in enumerate(SETTINGS.items(), 1):
        folder = tmp_path_factory.mktemp(name)
        references.append(save_adapter(folder, base, number, **settings))
        requests.append(LoRARequest(name, number, folder))
    return SimpleNamespace(base=base, requests=[*requests, None], references=[*references, base])


@pytest.fixture(scope="package")
def options():
    """Steps are small, so that the longest prompt is cut into chunks."""
    small = {"max_num_batched_tokens": 32, "max_model_len": 128, "num_gpu_blocks_override": 48}
    return {"dtype": "float32", "enable_lora": True, "max_loras": 2, "max_lora_rank": 8, **small}


@pytest.fixture(scope="package")
def llm(tiny_llama, options):
    with LLM(tiny_llama, device="cpu", **options) as loaded:
        yield loaded
