"""Models shared by CPU ranks over gloo give the answers of one rank, and of transformers."""

import logging

import pytest
import transformers

from hotshoe import LLM, LoRARequest, ModelLoadError, SamplingParams
from hotshoe.engine.parallel import executor
from tests.engine.parallel.agreement import assert_same_logprobs
from tests.engine.parallel.processes import is_gone, workers_behind, workers_of
from tests.support import (
    adapters,
    checkpoints,
    exports,
    families,
    hybrids,
    layouts,
    mechanisms,
    minicpmv,
    quantised,
    tiny,
)
from tests.support.reference import answers, greedy, random_prompts, scheduler_of, tokens

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORED = greedy(6, prompt_logprobs=1)


@pytest.fixture(scope="module")
def two_processes():
    crews = []
    yield crews
    for workers in crews:
        executor.WorkerGroup.close(workers)


@pytest.fixture
def on_two_ranks(two_processes, monkeypatch, caplog):
    """Loads each model into the same two workers, in place of the last, since starting them takes seconds."""
    assemble = executor.assemble

    def reuse(*arguments):
        if not two_processes or two_processes[-1].failure:
            two_processes.append(workers := assemble(*arguments))
            # Only a worker's death comes with a reason.
            workers.close = lambda reason=None: reason and executor.WorkerGroup.close(workers, reason)
        return two_processes[-1]

    monkeypatch.setattr(executor, "assemble", reuse)
    monkeypatch.setattr(executor.RankExecutor, "close", lambda *_: None)
    yield lambda folder, **options: families.load(folder, device="cpu", tensor_parallel_size=2, **options)
    complaints = [each.message for each in caplog.get_records("call") if each.levelno >= logging.WARNING]
    assert not [each for each in complaints if "eagerly" in each or "step failed" in each]


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "lfm2", "granite-4-h", "falcon-h1"])
def test_recurrent_layers(on_two_ranks, tmp_path, name):
    folder = hybrids.save(tmp_path, name)
    families.assert_generates_like_transformers(on_two_ranks(folder), folder)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "qwen3_5_text"])
def test_lora_adapters_are_cut_as_their_layers_are(on_two_ranks, tmp_path, family):
    base = tiny.save(tmp_path / "base", family)
    base.name_or_path = str(tmp_path / "base")
    references = [adapters.save_adapter(tmp_path / f"{number}", base, number) for number in (1, 2)]
    llm = on_two_ranks(tmp_path / "1", enable_lora=True, max_loras=2)
    results = adapters.generate(llm, [None, LoRARequest("other", 2, tmp_path / "2")])
    assert adapters.largest_error(results, references) < 1e-3


@pytest.mark.parametrize("name", families.DECODERS)
def test_every_decoder(on_two_ranks, tmp_path, name):
    folder = families.save(tmp_path, name)
    families.assert_generates_like_transformers(on_two_ranks(folder), folder)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
        ("olmo2", {"num_key_value_heads": 1}),
        ("llama", {"vocab_size": 301}),
        ("llama", {"vocab_size": 301, "tie_word_embeddings": True}),
    ],
)
def test_repeated_heads_and_a_vocabulary_that_does_not_divide(on_two_ranks, tmp_path, name, fields):
    folder = families.save(tmp_path, name, **fields)
    llm = on_two_ranks(folder)
    families.assert_generates_like_transformers(llm, folder)
    seam = [{"prompt_token_ids": [0, 149, 150, 151, 152, 266]}]
    assert_same_logprobs(llm.generate(seam, SCORED), families.load(folder).generate(seam, SCORED))


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_encoders_embed(on_two_ranks, tmp_path, name):
    folder = families.save(tmp_path, name, transformers.AutoModel)
    families.assert_embeds_like_transformers(on_two_ranks(folder, pooler_config=families.RAW_MEAN), folder)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_classifiers(on_two_ranks, tmp_path, name):
    folder = families.save(tmp_path, name, transformers.AutoModelForSequenceClassification, num_labels=3)
    families.assert_classifies_like_transformers(on_two_ranks(folder), folder)


def test_a_bidirectional_decoder_embeds(on_two_ranks, tmp_path):
    folder, texts = layouts.save_gte_qwen2(tmp_path), ["the cat sat", "a"]
    for ours, alone in zip(on_two_ranks(folder).embed(texts), families.load(folder).embed(texts), strict=True):
        assert ours.outputs.embedding == pytest.approx(alone.outputs.embedding, abs=1e-5)


@pytest.mark.parametrize("name", quantised.FORMATS)
def test_every_weight_format(on_two_ranks, tmp_path, name):
    folder, twin = quantised.save_quantised_llama(tmp_path / "model", name)
    families.assert_generates_like_transformers(on_two_ranks(folder), twin)


@pytest.mark.parametrize("name", ["modelopt-nvfp4-stacked", "modelopt-fp8", "auto-round", "quark-fp8-row"])
def test_what_vendors_libraries_wrote(on_two_ranks, tmp_path, name):
    exports.assert_answers_as_its_library(on_two_ranks(exports.copy(name, tmp_path)), name)


def test_replay_with_collectives_has_the_bits_of_eager(on_two_ranks, tiny_llama):
    replayed, eager = (
        answers(on_two_ranks(tiny_llama, enforce_eager=eager).generate(families.PROMPTS, SCORED))
        for eager in (False, True)
    )
    assert replayed == eager


def test_sampling_and_swapping(on_two_ranks, tiny_llama, llm):
    prompts = random_prompts(20, 40, 30)
    params = SamplingParams(n=2, seed=3, top_k=20, repetition_penalty=1.2, max_tokens=20, ignore_eos=True)
    shared = on_two_ranks(tiny_llama, num_gpu_blocks_override=6, swap_space=0.001)
    assert tokens(shared.generate(prompts, params)) == tokens(llm.generate(prompts, params))
    assert scheduler_of(shared).preemptions


def test_speculation(on_two_ranks, tiny_llama, llm):
    prompt, params = {"prompt_token_ids": [70, 71, 72] * 6}, greedy(30, logit_bias={70: 12, 71: 10, 72: 9})
    speculating = on_two_ranks(tiny_llama, speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    assert tokens(speculating.generate(prompt, params)) == tokens(llm.generate(prompt, params))
    assert speculating._factory.runtime.engine.handler.accepted


def test_a_grammar_with_speculation(on_two_ranks, tiny_llama, llm):
    params = SamplingParams(n=2, seed=1, max_tokens=60, structured_outputs={"regex": "(a{3}[bc]){9}a"})
    speculating = on_two_ranks(tiny_llama, speculative_config={"prompt_lookup_min": 1})
    assert tokens(speculating.generate("aaab", params)) == tokens(llm.generate("aaab", params))
    assert speculating._factory.runtime.engine.handler.accepted


def test_an_image_in_chunks_with_4_bit_weights_and_speculation(on_two_ranks, tmp_path):
    reference, picture = minicpmv.save_minicpmv_int4(tmp_path / "int4"), minicpmv.picture(230, 150)
    llm = on_two_ranks(tmp_path / "int4", max_num_batched_tokens=32, speculative_config={"prompt_lookup_min": 1})
    reference.check(llm.generate(minicpmv.about(picture), greedy(40))[0], [picture])
    assert llm._factory.runtime.engine.handler.drafted


def test_on_the_simulated_accelerator_with_weights_quantised_as_they_load(tmp_path):
    # Every cut is between groups, so the ranks round their weights as one would.
    folder = families.save(tmp_path, "llama", hidden_size=64, intermediate_size=128)
    alone = families.load(folder, device="cpu", quantization="int8", additional_config={"kernels": "portable"})
    with families.load(folder, device="sim", quantization="int8", tensor_parallel_size=2) as shared:
        assert_same_logprobs(shared.generate(families.PROMPTS, SCORED), alone.generate(families.PROMPTS, SCORED))


def test_a_wide_tier_model_whose_projections_are_interleaved_by_head(on_two_ranks, tmp_path):
    folder = families.save(tmp_path, "gpt-neox")
    families.assert_generates_like_transformers(on_two_ranks(folder), folder)


def test_a_bad_value_in_one_ranks_slice_is_named(on_two_ranks, llama_copy):
    name = "model.layers.1.mlp.up_proj.weight"
    checkpoints.edit_tensors(llama_copy, lambda tensors: tensors[name][-1].fill_(float("nan")))
    with pytest.raises(ModelLoadError, match=f"{name} holds NaN"):
        on_two_ranks(llama_copy)


def test_a_real_model_on_three_ranks_takes_a_third_of_the_memory_on_each(monkeypatch):
    grown, load = [], executor.RankExecutor.load

    def measured_load(self, plan):
        workers = workers_behind(self)
        before = [each.memory_full_info().uss for each in workers]
        plan = load(self, plan)
        grown.extend(each.memory_full_info().uss - start for each, start in zip(workers, before, strict=True))
        return plan

    monkeypatch.setattr(executor.RankExecutor, "load", measured_load)
    prompts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n"]
    with LLM(SMOL, device="cpu", dtype="float32", tensor_parallel_size=3) as shared:
        results, workers = shared.generate(prompts, SCORED), workers_of(shared)
    assert all(map(is_gone, workers))
    assert_same_logprobs(results, LLM(SMOL, device="cpu", dtype="float32").generate(prompts, SCORED))
    whole = 2 * 134_515_008
    assert all(0.3 < size / whole < 0.4 for size in grown), grown


def test_sinks_are_shared_by_head(install_plugin, tmp_path):
    install_plugin("hotshoe-mechanisms", mechanisms.PLUGIN)
    folder = mechanisms.save_with_sinks(tmp_path / "sinks")
    with LLM(folder, device="cpu", dtype="float32", tensor_parallel_size=2) as llm:
        mechanisms.assert_matches_with_sinks(folder, llm.generate(random_prompts(3, 40), greedy(6)))


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gemma3_text", {"num_key_value_heads": 1}),
        ("gemma4_text", {}),
        ("gpt_oss", {}),
        ("llama4_text", {}),
        ("olmoe", {}),
        ("deepseek_v3", {}),
        ("phi3", {}),
    ],
)
def test_the_wide_tier(on_two_ranks, tmp_path, model_type, fields):
    reference = tiny.save(tmp_path, model_type, **fields)
    llm = on_two_ranks(tmp_path, max_logprobs=tiny.VOCABULARY)
    assert tiny.largest_error(llm, reference) < 1e-3
