import gc
import os

import numpy as np
import pytest
from torch._dynamo.utils import counters

from hotshoe import LLM
from hotshoe.conformance import run_checks
from tests.support import checkpoints, hybrids, layouts, mechanisms
from tests.support.reference import assert_matches_reference, greedy, random_prompts, scheduler_of, tokens
from tests.support.watching import mixed_requests, syncs_in_forward_passes

SMALL = {"device": "hpu", "dtype": "float32", "gpu_memory_utilization": 0.9}


def compiled_so_far(bridge):
    return len(bridge.simulator.shapes), bridge.calls["compilations"], bridge.calls["graph captures"]


def test_it_conforms_in_lazy_mode(bridge):
    bridge.Machine.lazy = True
    bridge.calls.clear()
    report = run_checks("hpu")
    assert report.failures == []
    assert report.conforms
    assert {result.status for result in report.results} == {"passed"}
    assert set(bridge.calls) == {"graph captures", "graph replays", "mark_step"}


# Only whole engines depend on the mode. Tracing is slow, so one model stands for each kind of block.
COMPILED = [
    "models/Llama/*",
    "models/Bert/*",
    "models/Mixtral/generate/*",
    "models/Fallback/generate/*",
    "engine/s*",
]


@pytest.mark.parametrize("only", ["*"] if os.environ.get("HOTSHOE_WHOLE_SUITE") else COMPILED)
def test_it_conforms_when_compiled_and_each_block_is_one_graph(bridge, only):
    bridge.calls.clear()
    counters.clear()
    assert [result for result in run_checks("hpu", only=only).results if result.status != "passed"] == []
    assert set(bridge.calls) <= {"compilations"}
    assert not counters["graph_break"]


def test_a_side_buffer_compiles_nothing_after_warm_up(mode, bridge, shallow_llama, install_plugin):
    install_plugin("hotshoe-mechanisms", mechanisms.PLUGIN)
    options = {"max_model_len": 80, "max_num_seqs": 2, "max_num_batched_tokens": 80, "block_size": 128}
    llm = LLM(shallow_llama, **SMALL, **options, **mechanisms.SIDE_BUFFERED, enable_chunked_prefill=False)
    compiled = compiled_so_far(bridge)
    for result in llm.generate(random_prompts(70, 5, 20), greedy(4)):
        assert_matches_reference(shallow_llama, result)
    assert compiled_so_far(bridge) == compiled


def test_200_mixed_requests_compile_nothing_new_and_never_sync_in_a_forward_pass(mode, bridge, shallow_llama):
    options = {"max_model_len": 90, "max_num_seqs": 4, "max_num_batched_tokens": 64, "block_size": 16}
    bridge.simulator.shapes.clear()
    llm = LLM(shallow_llama, **SMALL, **options, num_gpu_blocks_override=6, swap_space=0.001)
    warm, syncs = compiled_so_far(bridge), syncs_in_forward_passes(llm, bridge.simulator)
    prompts, params = mixed_requests(197, 90)
    # These fill the cache and then all grow. Short answers alone would only wait for the step in flight.
    prompts, params = random_prompts(30, 30, 30, seed=1) + prompts, [greedy(20)] * 3 + params
    results = llm.generate(prompts, params)
    assert compiled_so_far(bridge) == warm
    assert set(syncs) == {0}
    assert scheduler_of(llm).preemptions
    assert any(result.num_cached_tokens for result in results)
    assert tokens(results) == tokens(
        LLM(shallow_llama, device="cpu", dtype="float32", **options).generate(prompts, params)
    )


def test_embedding_compiles_nothing_new(mode, bridge, tiny_bert):
    bridge.simulator.shapes.clear()
    llm = LLM(tiny_bert, **SMALL, pooler_config={"pooling_type": "MEAN"}, max_num_batched_tokens=128)
    warm, syncs = compiled_so_far(bridge), syncs_in_forward_passes(llm, bridge.simulator)
    llm.embed(random_prompts(*range(1, 65, 3), vocabulary=range(5, 100)))
    assert compiled_so_far(bridge) == warm
    assert set(syncs) == {0}
    assert len(syncs) < 10  # 22 inputs, several to a step


def test_gte_qwen2_embeds_as_on_the_host(mode, bridge, tmp_path):
    """The request that once killed a Gaudi server: an embedding, from a model that is named as a decoder."""
    texts = ["the cat sat on the mat", "", "the cat " * 30]
    folder = layouts.save_gte_qwen2(tmp_path / "gte")
    expected = LLM(folder, device="cpu", dtype="float32").embed(texts)
    for ours, theirs in zip(
        LLM(folder, **SMALL, max_num_batched_tokens=128, max_model_len=128).embed(texts), expected, strict=True
    ):
        assert ours.outputs.embedding == pytest.approx(theirs.outputs.embedding, abs=1e-5)


def test_a_model_that_never_attends_compiles_nothing_after_warm_up(mode, bridge, tmp_path):
    hybrids.save(tmp_path, "mamba2", num_hidden_layers=1)
    llm = LLM(tmp_path, **SMALL, max_model_len=32, max_num_seqs=2, max_num_batched_tokens=32)
    compiled = compiled_so_far(bridge)
    for result in llm.generate(random_prompts(20, 5), greedy(4)):
        assert_matches_reference(tmp_path, result)
    assert compiled_so_far(bridge) == compiled


def test_a_dropped_engine_leaves_its_memory_to_the_next(bridge, shallow_llama):
    bridge.Machine.lazy = True  # whose graphs refer to themselves

    def blocks():
        llm = LLM(shallow_llama, **SMALL, max_model_len=16, max_num_seqs=1, max_num_batched_tokens=16)
        return llm._factory.runtime.plan.blocks

    gc.collect()
    gc.disable()  # or it might come round in time by luck
    try:
        assert blocks() == blocks()
    finally:
        gc.enable()


def test_warm_up_does_not_grow_with_depth(bridge, tmp_path):
    checkpoints.save_llama(tmp_path, num_hidden_layers=7, intermediate_size=11)
    before = bridge.calls["compilations"]
    LLM(tmp_path, **SMALL, runner="pooling", max_model_len=32, max_num_batched_tokens=32)
    assert bridge.calls["compilations"] - before == 2  # the first block has no residual yet


def test_lazy_mode_marks_a_step_after_each_layer_and_batches_prompts(bridge, tmp_path):
    bridge.Machine.lazy = True
    checkpoints.save_llama(tmp_path, num_hidden_layers=5)
    llm = LLM(tmp_path, **SMALL, enforce_eager=True, max_model_len=16, max_num_seqs=3, max_num_batched_tokens=32)
    bridge.calls.clear()
    llm.generate(random_prompts(9, 4, 12), greedy(1))
    assert bridge.calls["mark_step"] == 5 + 2  # one step, with a mark on each side of the model


def test_enforce_eager_compiles_and_captures_nothing(mode, bridge, tiny_gpt2):
    before = compiled_so_far(bridge)[1:]
    llm = LLM(tiny_gpt2, **SMALL, enforce_eager=True, max_model_len=32, max_num_seqs=1, num_gpu_blocks_override=1)
    assert_matches_reference(tiny_gpt2, llm.generate(random_prompts(9), greedy())[0])
    assert compiled_so_far(bridge)[1:] == before


def test_a_bidirectional_decoder_embeds_as_on_the_host(llama_copy):
    checkpoints.edit_json(llama_copy / "config.json", is_causal=False)
    options = {
        "runner": "pooling",
        "max_model_len": 64,
        "max_num_batched_tokens": 64,
        "pooler_config": {"pooling_type": "MEAN"},
    }
    ours, hosts = (
        LLM(llama_copy, **SMALL | {"device": device}, **options).embed(random_prompts(40, 7))
        for device in ("hpu", "cpu")
    )
    np.testing.assert_allclose(
        [each.outputs.embedding for each in ours], [each.outputs.embedding for each in hosts], atol=1e-5
    )


@pytest.mark.slow
def test_smollm2_generates_as_on_the_host(bridge):
    bridge.Machine.lazy = True
    name, prompts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["The capital of France is", "Water boils at"]
    with LLM(name, **SMALL, max_model_len=32, max_num_seqs=2, num_gpu_blocks_override=2) as llm:
        results = llm.generate(prompts, greedy(8))
    assert tokens(results) == tokens(LLM(name, device="cpu", dtype="float32").generate(prompts, greedy(8)))
    for result in results:
        assert_matches_reference(name, result)


@pytest.mark.slow
def test_minilm_embeds_as_on_the_host():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Hello, this is a test", "", "a long text " * 200]
    ours, hosts = (
        LLM(name, **SMALL | {"device": device}, max_num_batched_tokens=256).embed(texts) for device in ("hpu", "cpu")
    )
    np.testing.assert_allclose(
        [each.outputs.embedding for each in ours], [each.outputs.embedding for each in hosts], atol=1e-5
    )
