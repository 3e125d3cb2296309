import os
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import hotshoe_xla
from hotshoe import LLM, LoRARequest, SamplingParams
from hotshoe._discovery import Plugins
from hotshoe.conformance import run_checks
from tests.server.process import Server
from tests.support import adapters, hybrids
from tests.support.reference import assert_matches_reference, greedy, random_prompts, tokens
from tests.support.watching import mixed_requests

FEW_BUCKETS = {"bucket_growth": 16}
SMALL = {"device": "xla", "additional_config": FEW_BUCKETS, "max_model_len": 60, "max_num_batched_tokens": 32}
# Compiling is slow, so these stand for the rest. The xla column of the table in docs/models.md follows from them.
PARTS = [
    "platform/*",
    "ops/sample",
    "ops/rotary/float32",
    "ops/routed_experts/4bit/float32",
    "ops/add_*/*",
    "ops/head_linear/float32",
    "ops/selective_scan/float32",
    "weights/*/float32",
    "weights/4bit/bfloat16",
    "attention/paged/stale-slots",
    "features/fp8_cache/generate/swap",
    "models/Llama/generate/bfloat16",
    "models/Mixtral/generate/*",
    "models/Bert/*/float32",
]


def test_it_is_chosen_by_itself_only_where_there_is_a_tpu(monkeypatch, tmp_path):
    assert Plugins().choose(None).spec.name == "cpu"
    (tmp_path / "libtpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hotshoe_xla, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS")
    assert Plugins().choose(None).spec.name == "cpu"
    (tmp_path / "accel0").touch()
    assert Plugins().choose(None).spec.name == "xla"
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert Plugins().choose(None).spec.name == "cpu"


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_it_conforms_and_no_model_compiles_after_warm_up(quick_compiles, traced_in_steps):
    report = run_checks(
        "xla", additional_config=FEW_BUCKETS, only="*" if os.environ.get("HOTSHOE_WHOLE_SUITE") else PARTS
    )
    assert [result for result in report.results if result.status != "passed"] == []
    assert traced_in_steps == []


@pytest.mark.slow
def test_attention_reads_only_the_tiles_that_the_mask_shows(quick_compiles):
    from hotshoe_xla._attention import _attend, _attend_op

    torch.manual_seed(0)
    query, key, value = torch.randn(6, 37, 8), torch.randn(2, 70, 8), torch.randn(2, 70, 8)
    # Two sequences that straddle tiles. No query sees the second tile of keys, or the last.
    rows, columns = torch.arange(37)[:, None], torch.arange(70)
    visible = torch.where(rows < 13, columns <= rows, (columns >= 35) & (columns <= rows + 24))
    scores = (query @ key.repeat_interleave(3, 0).mT * 0.3).masked_fill(~visible, -torch.inf)
    expected = scores.softmax(-1) @ value.repeat_interleave(3, 0)
    np.testing.assert_allclose(_attend_op(query, key, value, visible, 0.3, 16), expected, atol=1e-5)  # on the host
    value[:, 16:32] = value[:, 64:] = torch.nan
    arrays = (each.numpy() for each in (query, key, value, visible))
    np.testing.assert_allclose(_attend(*arrays, 0.3, 16), expected, atol=1e-5)


@pytest.mark.slow
def test_nothing_compiles_after_warm_up_and_the_cache_is_written_in_place(quick_compiles, tiny_llama, llm, caplog):
    import jax

    engine = LLM(tiny_llama, **SMALL, max_num_seqs=3, num_gpu_blocks_override=5, swap_space=0.001)
    layer = vars(engine._factory.runtime.engine._executor._cache.layers[0])["_hotshoe_device_copy"]
    address = layer.value.unsafe_buffer_pointer()
    prompts, params = mixed_requests(40, 50)
    with jax.log_compiles():
        assert tokens(engine.generate(prompts, params)) == tokens(llm.generate(prompts, params))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(np.ones(3))
        assert "Compiling" in caplog.text
    assert layer.value.unsafe_buffer_pointer() == address


@pytest.mark.slow
def test_no_step_copies_the_cache_even_for_one_token(quick_compiles, traced_in_steps, tiny_llama):
    engine = LLM(tiny_llama, **SMALL, num_gpu_blocks_override=4096, enforce_eager=True)
    engine.generate(random_prompts(9), SamplingParams(max_tokens=3, ignore_eos=True))
    worker = engine._factory.runtime.engine._executor
    temporary = [program.memory_analysis().temp_size_in_bytes for program in worker._platform._programs.values()]
    assert len(temporary) == len(traced_in_steps) == 2
    assert max(temporary) < worker._cache.layers[0].nbytes / 4


@pytest.mark.slow
def test_a_hybrid_keeps_its_state_through_swaps_and_compiles_nothing_for_them(
    quick_compiles, traced_in_steps, tmp_path
):
    folder = hybrids.save(tmp_path, next(iter(hybrids.HYBRIDS)))
    engine = LLM(
        folder,
        **SMALL | {"max_model_len": 32},
        max_num_seqs=2,
        num_gpu_blocks_override=2,
        swap_space=0.01,
    )
    for result in engine.generate(random_prompts(14, 13), greedy(8)):
        assert_matches_reference(folder, result)
    assert engine._factory.runtime.engine.handler.scheduler.preemptions
    assert traced_in_steps == []


@pytest.mark.slow
def test_an_adapter_that_takes_anothers_slot_reaches_the_device(quick_compiles, tiny_llama, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny_llama).eval()
    engine = LLM(tiny_llama, **SMALL, enforce_eager=True, enable_lora=True, max_loras=1, max_lora_rank=8)
    for number in (1, 2):
        reference = adapters.save_adapter(folder := tmp_path / str(number), base, number)
        results = adapters.generate(engine, [LoRARequest(folder.name, number, folder), None], random_prompts(9, 5), 1)
        assert adapters.largest_error(results, [reference, base]) < 1e-3


def serving(folder, cache_home, model, *flags):
    plugin = Path(hotshoe_xla.__file__).parents[1]
    environment = {
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{plugin}",
        "XDG_CACHE_HOME": str(cache_home),
        "HF_HOME": huggingface_hub.constants.HF_HOME,
    }
    return Server(folder, model, "--device", "xla", "--enforce-eager", *flags, environment=environment)


@pytest.mark.slow
def test_smollm2_is_served_with_the_cpus_answer(tmp_path):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    with serving(tmp_path, tmp_path / "cache", name, "--max-model-len", 64, "--max-num-seqs", 1) as server:
        server.ready()
        text = server.client.completions.create(model=name, prompt=prompt, max_tokens=12, temperature=0).choices[0].text
    params = SamplingParams(max_tokens=12, temperature=0)
    assert text == LLM(name, device="cpu", dtype="float32").generate(prompt, params)[0].outputs[0].text
    assert len(list((tmp_path / "cache/hotshoe/xla").glob("*-cache"))) == 2  # a prompt's program, and a decode's


@pytest.mark.slow
def test_minilm_is_served_with_the_cpus_vectors_and_a_second_start_compiles_nothing(cache_home, tmp_path, caplog):
    import jax

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Hello, this is a test", "a long text " * 20]
    with serving(tmp_path, cache_home, name) as server:
        server.ready()
        ours = [each.embedding for each in server.client.embeddings.create(model=name, input=texts).data]
    hosts = [each.outputs.embedding for each in LLM(name, device="cpu", dtype="float32").embed(texts)]
    np.testing.assert_allclose(ours, hosts, atol=1e-5)

    with jax.log_compiles():
        again = [each.outputs.embedding for each in LLM(name, device="xla", enforce_eager=True).embed(texts)]
    assert caplog.text.count("Persistent compilation cache hit") == caplog.text.count("Compiling") == 1
    np.testing.assert_allclose(again, hosts, atol=1e-5)
