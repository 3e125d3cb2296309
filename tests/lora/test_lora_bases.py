"""Adapters on quantised bases, on replicas, and in the memory plan."""

import json

import pytest
from transformers import AutoModelForCausalLM

from hotshoe import LLM, LoRARequest
from hotshoe.engine.load import loads_of
from hotshoe.layers._lora import LoraStacks
from hotshoe_cpu._ops import CpuOps
from tests.engine.parallel.processes import wait_until, workers_behind
from tests.support import gguf_files, quantised
from tests.support.adapters import generate, largest_error, save_adapter
from tests.support.reference import random_prompts


@pytest.mark.parametrize("name", ["gptq-act-order", pytest.param("bnb-nf4", marks=pytest.mark.slow)])
def test_a_quantised_base(name, tmp_path, options):
    folder, twin = quantised.save_quantised_llama(tmp_path / "model", name)
    base = AutoModelForCausalLM.from_pretrained(twin).eval()
    reference = save_adapter(tmp_path / "adapter", base)
    results = generate(LLM(folder, device="cpu", **options), [LoRARequest("a", 1, tmp_path / "adapter"), None])
    assert largest_error(results, [reference, base]) < 1e-3


@pytest.mark.slow
def test_a_gguf_base_whose_file_reorders_queries_and_keys(tmp_path):
    base = gguf_files.tiny_model("llama")
    reference = save_adapter(tmp_path / "adapter", base)
    llm = gguf_files.load(gguf_files.write_gguf(tmp_path / "model.gguf", "llama", base), enable_lora=True)
    results = generate(llm, [LoRARequest("a", 1, tmp_path / "adapter")], random_prompts(12))
    assert largest_error(results, [reference]) < 1e-3


@pytest.mark.slow
def test_replicas_get_adapters_as_they_need_them_even_after_a_restart(tiny_llama, llama, options):
    with LLM(tiny_llama, device="cpu", data_parallel_size=2, **options) as llm:
        engine = llm._factory.runtime.engine
        prompts = random_prompts(20, 20)
        requests = llama.requests[:1] * 2
        assert largest_error(generate(llm, requests, prompts), llama.references[:1] * 2) < 1e-3
        workers_behind(engine.routes[1].engine._executor)[0].kill()
        wait_until(lambda: loads_of(engine)[1].restarts and loads_of(engine)[1].up)
        assert largest_error(generate(llm, requests, prompts), llama.references[:1] * 2) < 1e-3
        assert [load.finished_requests for load in loads_of(engine)] == [2, 2]


def test_the_plan_counts_the_slots(hotshoe, tiny_llama, llm):
    flags = ("plan", tiny_llama, "--json", "--device", "cpu", "--dtype", "float32")
    plain = json.loads(hotshoe(*flags).out)
    adapted = json.loads(hotshoe(*flags, "--enable-lora", "--max-loras", 2, "--max-lora-rank", 8).out)
    stacks = [each for each in llm._factory.runtime.engine._executor.model.modules() if isinstance(each, LoraStacks)]
    assert adapted["bytes"]["weights"] - plain["bytes"]["weights"] == sum(
        buffer.nbytes for each in stacks for buffer in each.buffers()
    )


@pytest.mark.slow
def test_verify_watches_the_lora_op(hotshoe, llama, monkeypatch):
    command = ("verify", llama.requests[0].lora_path, "--device", "cpu")
    assert hotshoe(*command).status == 0
    monkeypatch.setattr(CpuOps, "add_lora", lambda self, y, *_: y)
    assert "add_lora" in hotshoe(*command).out
