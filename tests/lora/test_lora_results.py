"""Adapters give PEFT's results, however they are batched and wherever the model runs."""

import asyncio
import copy
import shutil

import peft
import pytest
import torch
import transformers

from hotshoe import LLM, AsyncLLM, LoRARequest
from hotshoe.engine.worker import Worker
from hotshoe_cpu._replay import Replay
from tests.support import checkpoints, tiny
from tests.support.adapters import PROMPTS, generate, largest_error, save_adapter
from tests.support.hub import Hub
from tests.support.reference import answers, assert_all_blocks_returned, greedy, random_prompts


@pytest.fixture
def steps(monkeypatch):
    """The steps that workers in this process are given."""
    seen = []
    submit = Worker.submit
    monkeypatch.setattr(Worker, "submit", lambda self, step, swaps: seen.append(step) or submit(self, step, swaps))
    return seen


def test_three_adapters_and_the_base_share_two_slots_in_recorded_steps(llm, llama, steps):
    results = generate(llm, llama.requests)
    assert largest_error(results, llama.references) < 1e-3
    assert largest_error(results[:1], [llama.base]) > 0.1
    assert any(step.lora and set(step.lora.slots) == {-1, 0, 1} for step in steps)
    replay = llm._factory.runtime.engine._executor._runner.model
    assert isinstance(replay, Replay)
    assert replay.segments == 1
    assert_all_blocks_returned(llm)


def test_a_request_gets_the_same_bits_in_any_batch_and_slot(llm, llama, tiny_llama):
    prompts = random_prompts(*[9, 30, 3] * 4)
    requests = llama.requests * 3
    together = generate(llm, requests, prompts)
    alone = [generate(llm, [request], [prompt])[0] for request, prompt in zip(requests, prompts, strict=True)]
    assert answers(together) == answers(alone)
    plain = LLM(tiny_llama, device="cpu", dtype="float32")
    assert answers(together[3:4]) == answers(generate(plain, [None], prompts[3:4]))


def test_an_adapter_is_written_to_the_device_only_when_it_lacks_a_slot(llm, llama, steps):
    first, second, third, _ = llama.requests
    generate(llm, [first, second])
    steps.clear()
    for request in (second, first, third, first):
        generate(llm, [request])
    assert sum(len(step.lora.loads) for step in steps) == 1


def test_prefixes_are_shared_only_by_equal_weights(llm, llama, tmp_path):
    (prompt,) = random_prompts(70, seed=5)

    def run(request):
        return llm.generate(prompt, greedy(3), lora_request=request)[0]

    for cached in (0, 64):
        results = [run(request) for request in llama.requests]
        assert [result.num_cached_tokens for result in results] == [cached] * 4
        assert largest_error(results, llama.references) < 1e-3

    # Other weights under a name and a number that have been seen: at another path, and then at the same one.
    first = llama.requests[0]
    for seed, load_inplace in ((10, False), (11, True)):
        reference = save_adapter(tmp_path, llama.base, seed)
        result = run(LoRARequest(first.lora_name, first.lora_int_id, tmp_path, load_inplace=load_inplace))
        assert result.num_cached_tokens == 0
        assert largest_error([result], [reference]) < 1e-3


def test_slots_are_written_again_after_a_step_fails(llm, llama, monkeypatch):
    generate(llm, llama.requests[:2])
    submit = Worker.submit

    def fail_once(*_):
        monkeypatch.setattr(Worker, "submit", submit)
        raise RuntimeError("before the adapter has reached its slot")

    monkeypatch.setattr(Worker, "submit", fail_once)
    prompts = random_prompts(5, 6)
    assert largest_error(generate(llm, llama.requests[2:], prompts), llama.references[2:]) < 1e-3


def test_drafts_and_preemption_keep_each_token_with_its_adapter(tiny_llama, llama, options):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    tight = {"num_gpu_blocks_override": 9, "block_size": 16, "speculative_config": drafts}
    llm = LLM(tiny_llama, device="cpu", **options | tight)
    prompts = [{"prompt_token_ids": [5, 6, 7] * 5}] * 4
    assert largest_error(generate(llm, llama.requests, prompts, max_tokens=60), llama.references) < 1e-3
    handler = llm._factory.runtime.engine.handler
    assert handler.drafted
    assert handler.scheduler.preemptions


@pytest.mark.slow
def test_a_draft_model_that_shares_the_cache_changes_no_result(tmp_path):
    folder = checkpoints.save_llama(
        tmp_path / "base", hidden_size=64, intermediate_size=96, num_attention_heads=4, head_dim=16
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    reference = save_adapter(tmp_path / "adapter", base, target_modules=["k_proj", "v_proj"])
    drafts = {"quantization": "int4", "num_speculative_tokens": 3}
    llm = LLM(tmp_path / "adapter", device="cpu", dtype="float32", speculative_config=drafts)
    assert largest_error(generate(llm, [None], max_tokens=20), [reference]) < 1e-3
    assert llm._factory.runtime.engine.handler.drafted


def test_streams_take_adapters(tiny_llama, llama, options):
    async def run():
        async with AsyncLLM(tiny_llama, device="cpu", enforce_eager=True, **options | {"max_loras": 1}) as engine:

            async def last(prompt, request):
                return [each async for each in engine.generate(prompt, greedy(4), lora_request=request)][-1]

            return await asyncio.gather(*map(last, PROMPTS, llama.requests))

    assert largest_error(asyncio.run(run()), llama.references) < 1e-3


def test_a_plugin_from_before_lora_serves_adapters(tiny_llama, llama, options, released_device):
    llm = LLM(tiny_llama, device=released_device, **options)
    assert largest_error(generate(llm, llama.requests), llama.references) < 1e-3


@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "phi3",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt_neox", "gemma3", "qwen3_5_text")),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_fused_and_split_matrices_of_both_tiers(family, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    reference = save_adapter(tmp_path / "adapter", base, exclude_modules=r".*vision.*" if family == "gemma3" else None)
    llm = tiny.load(tmp_path / "base", device="cpu", enable_lora=True)
    assert largest_error(generate(llm, [LoRARequest("a", 1, tmp_path / "adapter"), None]), [reference, base]) < 1e-3


def test_embedders_take_adapters(tiny_bert, tmp_path):
    base = transformers.AutoModel.from_pretrained(tiny_bert).eval()
    # "dense" matches the pooler too, which an embedding does not use.
    references = [save_adapter(tmp_path / f"{n}", base, n, target_modules=["query", "dense"]) for n in (1, 2)]
    requests = [LoRARequest(f"{n}", n, tmp_path / f"{n}") for n in (1, 2)]
    llm = LLM(tiny_bert, device="cpu", dtype="float32", enable_lora=True, pooler_config={"pooling_type": "MEAN"})
    results = llm.embed(["the cat sat", "a dog", "the cat", "it ran"], lora_request=[*requests, None, requests[0]])
    for result, reference in zip(results, [*references, base, references[0]], strict=True):
        with torch.no_grad():
            mean = reference(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm(), atol=1e-4, rtol=0)
    (score,) = llm.score("the cat sat", "it ran", lora_request=requests[0])
    expected = torch.tensor(results[0].outputs.embedding) @ torch.tensor(results[3].outputs.embedding)
    assert score.outputs.score == pytest.approx(float(expected), abs=1e-5)


def test_an_adapters_folder_as_the_model_loads_its_base(llama, tmp_path):
    folder = shutil.copytree(llama.requests[2].lora_path, tmp_path / "adapter")
    checkpoints.edit_json(folder / "generation_config.json", top_k=3)
    (folder / "chat_template.jinja").write_text("tuned: {{ messages[0].content }}")
    llm = LLM(folder, device="cpu", dtype="float32")
    assert largest_error(generate(llm, [None]), llama.references[2:3]) < 1e-3
    assert llm.get_default_sampling_params().top_k == 3
    assert llm.chat([{"role": "user", "content": "hi"}], greedy(1))[0].prompt == "tuned: hi"


@pytest.mark.slow
def test_an_adapter_that_sentence_transformers_saved_keeps_its_pooling(tiny_bert, tmp_path):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(str(tiny_bert), device="cpu")
    reference.add_adapter(peft.LoraConfig(r=4, target_modules=["query", "dense"], init_lora_weights=False))
    reference.eval().save(str(tmp_path))
    (result,) = LLM(tmp_path, device="cpu", dtype="float32").embed("the cat sat")
    expected = torch.tensor(reference.encode("the cat sat"))
    assert torch.cosine_similarity(torch.tensor(result.outputs.embedding), expected, dim=0) > 1 - 1e-6


def test_an_adapter_beside_the_weights_applies_as_in_transformers(llama, tiny_llama, tmp_path, options):
    folder = shutil.copytree(tiny_llama, tmp_path / "both")
    shutil.copytree(llama.requests[1].lora_path, folder, dirs_exist_ok=True)
    checkpoints.edit_json(folder / "adapter_config.json", base_model_name_or_path="/nowhere")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    results = generate(LLM(folder, device="cpu", **options), [None, llama.requests[0]])
    assert largest_error(results, [reference, llama.references[0]]) < 1e-3
    assert largest_error(results[:1], [llama.base]) > 0.1


def test_an_adapter_on_the_hub_is_not_applied_again_to_the_weights_it_was_merged_into(
    llm, llama, tmp_path, monkeypatch
):
    repository = shutil.copytree(llama.requests[1].lora_path, tmp_path / "repository")
    copy.deepcopy(llama.references[1]).merge_and_unload().save_pretrained(repository, max_shard_size="100KB")
    with Hub("acme/tuned", {"main": repository}).in_use(monkeypatch, tmp_path / "cache") as hub:
        results = generate(llm, [LoRARequest("tuned", 9, "acme/tuned")])
        results += generate(LLM("acme/tuned", device="cpu", dtype="float32", enforce_eager=True), [None])
        assert [name for name in hub.downloaded if name.endswith(".safetensors")] == ["adapter_model.safetensors"]
        assert largest_error(results, [transformers.AutoModelForCausalLM.from_pretrained("acme/tuned")] * 2) < 1e-3
        hub.reachable = False
        assert largest_error(generate(llm, [LoRARequest("cached", 10, "acme/tuned")]), llama.references[1:2]) < 1e-3


def test_settings_that_change_nothing_are_taken(llm, llama, tmp_path):
    reference = save_adapter(tmp_path, llama.base, bias="lora_only")  # of a base that has none
    checkpoints.edit_json(tmp_path / "adapter_config.json", runtime_config={"ephemeral_gpu_offload": False})
    assert largest_error(generate(llm, [LoRARequest("a", 1, tmp_path)]), [reference]) < 1e-3


def test_a_pickled_adapter_of_16_bits_loads(llm, llama, tmp_path):
    save_adapter(tmp_path, llama.base).to(torch.bfloat16).save_pretrained(tmp_path / "bin", safe_serialization=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(llama.base.name_or_path)
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "bin").eval()
    assert largest_error(generate(llm, [LoRARequest("a", 1, tmp_path / "bin")]), [reference]) < 1e-3
