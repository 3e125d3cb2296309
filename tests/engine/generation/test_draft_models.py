"""A draft model changes how many steps of the target a text takes, and nothing else."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from hotshoe import LLM, ConfigurationError, SamplingParams
from hotshoe.engine.draft_worker import DraftWorker
from hotshoe.engine.load import loads_of
from hotshoe.plugin import SchedulingLimits
from hotshoe.portable import PortableGenerationRunner
from hotshoe_cpu._platform import CpuPlatform
from tests.engine.generation.test_speculation import PARAMS, PROMPT, handler_of
from tests.support import checkpoints, families, hybrids, vision
from tests.support.drafts import draft_at_no_cost
from tests.support.minicpmv import picture
from tests.support.platforms import HostPlatform
from tests.support.reference import (
    answers,
    assert_all_blocks_returned,
    assert_matches_reference,
    greedy,
    random_prompts,
    scheduler_of,
    tokens,
)

OWN_COPY = {"quantization": "int4", "num_speculative_tokens": 3}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
PROMPTS = random_prompts(40, 7, 21)
SAMPLED = greedy(40, temperature=1, top_p=0.9, seed=2, repetition_penalty=1.3, frequency_penalty=0.4)


def load(folder, speculation=None, **options):
    defaults = {"device": "cpu", "dtype": "float32", "additional_config": {"threads": 1}}
    return LLM(folder, speculative_config=speculation, **{**defaults, **options})


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("target"), **SIZES)


@pytest.fixture(scope="module")
def twin(target, tmp_path_factory):
    """The target's weights in another folder: a model with a cache of its own, whose every guess should be right."""
    return shutil.copytree(target, tmp_path_factory.mktemp("twin") / "twin")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A small model that knows nothing of the target, with a padded vocabulary and few positions."""
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 300}
    return checkpoints.save_llama(tmp_path_factory.mktemp("stranger"), vocab_size=288, **sizes)


@pytest.fixture(scope="module")
def plain(target):
    return load(target)


@pytest.fixture
def bold(monkeypatch):
    draft_at_no_cost(monkeypatch)


@pytest.fixture
def draft_steps(monkeypatch):
    """Collects the steps that draft models run."""
    steps, submit = [], DraftWorker.submit

    def watched(self, step, swaps):
        steps.append(step)
        return submit(self, step, swaps)

    monkeypatch.setattr(DraftWorker, "submit", watched)
    return steps


@pytest.mark.parametrize("kind", ["own copy", "stranger"])
def test_every_rule_gives_the_same_bits_alone_and_together(target, stranger, plain, bold, kind):
    llm = load(target, OWN_COPY if kind == "own copy" else {"model": stranger, "num_speculative_tokens": 2})
    expected = plain.generate([PROMPT] * len(PARAMS), PARAMS)
    alone = [llm.generate(PROMPT, params)[0] for params in PARAMS[:2]]
    for actual in (alone, llm.generate([PROMPT] * len(PARAMS), PARAMS)):
        for ours, theirs in zip(actual, expected, strict=False):
            assert (ours.outputs, ours.prompt_logprobs) == (theirs.outputs, theirs.prompt_logprobs)
    assert 0 < handler_of(llm).accepted < handler_of(llm).drafted
    assert_matches_reference(target, llm.generate(PROMPT, greedy(20))[0])
    assert_all_blocks_returned(llm)


def test_a_draft_that_agrees_draws_the_targets_tokens_through_preemption(target, twin, plain, bold):
    llm = load(target, {"model": twin}, num_gpu_blocks_override=9, swap_space=0.01, max_num_batched_tokens=24)
    grammar = SamplingParams(seed=1, max_tokens=50, structured_outputs={"regex": "([a-f]{3}[0-9]){9}"})
    params = [SAMPLED, replace(SAMPLED, n=2), grammar]
    assert answers(llm.generate(PROMPTS, params)) == answers(plain.generate(PROMPTS, params))
    assert scheduler_of(llm).preemptions
    assert handler_of(llm).accepted == handler_of(llm).drafted > 0
    assert_all_blocks_returned(llm)


def test_the_draft_reads_a_cached_prefix_only_once(target, twin, bold, draft_steps):
    llm, (prompt,) = load(target, {"model": twin}), random_prompts(70)
    llm.generate(prompt, greedy(1))  # the target caches it, and the draft never sees it
    for first_position in (0, 64):
        draft_steps.clear()
        assert llm.generate(prompt, greedy())[0].num_cached_tokens == 64
        assert draft_steps[0].positions[0] == first_position
    assert handler_of(llm).accepted == handler_of(llm).drafted


def test_an_own_copy_reads_no_prompt_and_leaves_no_trace_in_the_prefix_cache(target, plain, bold, draft_steps):
    llm = load(target, OWN_COPY)
    (first,) = llm.generate(PROMPTS[0], SAMPLED)
    assert min(step.positions.min() for step in draft_steps) == 40
    longer = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}
    (again,) = llm.generate(longer, greedy())
    assert again.num_cached_tokens == 64
    assert again.outputs == plain.generate(longer, greedy())[0].outputs


@pytest.mark.parametrize("cache", [None, torch.bfloat16], ids=["as the CPU chooses", "another type for the target"])
def test_an_own_copy_keeps_the_cache_as_the_target_does_at_the_default_dtype(target, bold, monkeypatch, cache):
    def precision_for(self, dtype, model):
        return replace(self.precision(dtype), cache=torch.float16 if model.integer_products else cache)

    if cache:
        monkeypatch.setattr(CpuPlatform, "precision_for", precision_for)
    llm, params = load(target, {"quantization": "int8"}, dtype="auto"), greedy(30, logprobs=1)
    assert (
        llm.generate(PROMPTS[1], params)[0].outputs
        == load(target, dtype="auto").generate(PROMPTS[1], params)[0].outputs
    )
    assert handler_of(llm).accepted > 15


def test_it_backs_off_under_load_and_from_a_poor_draft_and_comes_back(target, stranger, draft_steps):
    llm = load(target, {"model": stranger})
    llm.generate(random_prompts(*[5] * 16), greedy(20))
    assert not draft_steps
    llm.generate(PROMPTS[1], greedy(280))
    assert 0 < len(draft_steps) < 100
    accepted = handler_of(llm).accepted
    llm.generate(PROMPTS[1], greedy(400, logit_bias={70: 100}))  # and on past the draft's last position
    assert handler_of(llm).accepted - accepted > 180


def test_a_long_prompt_is_not_read_again_for_a_short_reply(target, stranger, draft_steps):
    load(target, {"model": stranger}).generate(random_prompts(280), greedy(5))
    assert not draft_steps


@pytest.mark.parametrize("limits", [{"overlaps_steps": True, "drafts_as_decodes": True}, {"decode_blocks": 12}])
def test_any_runner_and_a_draft_that_throws(target, twin, plain, on_platform, bold, draft_steps, limits):
    class Runner(PortableGenerationRunner):
        def limits(self):
            return SchedulingLimits(**limits)

        def submit(self, step):
            if len(draft_steps) == 9 and step is draft_steps[-1]:
                raise RuntimeError("a passing fault")
            return super().submit(step)

    platform = type("Platform", (HostPlatform,), {"generation_runner": lambda self, setup: Runner(setup)})
    llm, params = on_platform(platform, target, speculative_config={"model": twin}), greedy(30)
    assert tokens(llm.generate(PROMPTS, params)) == tokens(plain.generate(PROMPTS, params))
    assert "a passing fault" in llm._factory.runtime.engine.last_step_error
    assert handler_of(llm).accepted == handler_of(llm).drafted > 20
    if "drafts_as_decodes" in limits:
        assert not any((step.query_lens == 2).any() for step in draft_steps)
    assert_all_blocks_returned(llm)


def test_the_released_plugin(target, twin, plain, released_device, bold):
    for speculation in ({"quantization": "int8"}, {"model": twin}):
        llm = LLM(target, device=released_device, dtype="float32", max_num_seqs=8, speculative_config=speculation)
        assert tokens(llm.generate(PROMPTS[:2], greedy(20))) == tokens(plain.generate(PROMPTS[:2], greedy(20)))
        assert handler_of(llm).accepted > 20


def test_a_draft_with_fewer_logits_than_the_target(stranger, twin, bold):
    params = [greedy(20, logit_bias={287: 1, 70: 9}), greedy(20, allowed_token_ids=[70, 287], temperature=1, seed=0)]
    llm = load(stranger, {"model": twin})
    assert answers(llm.generate(PROMPTS[:2], params)) == answers(load(stranger).generate(PROMPTS[:2], params))
    assert handler_of(llm).accepted


@pytest.mark.parametrize("own_copy", [True, False])
def test_a_target_with_cache_groups(tmp_path, bold, own_copy):
    folder = families.save(tmp_path / "windowed", "qwen2", num_hidden_layers=4)
    speculation = {"model": folder if own_copy else shutil.copytree(folder, tmp_path / "twin")}
    options = {"max_num_batched_tokens": 16, "max_model_len": 256}
    llm = load(folder, speculation, num_gpu_blocks_override=7, **options)
    assert answers(llm.generate(PROMPTS, SAMPLED)) == answers(load(folder, **options).generate(PROMPTS, SAMPLED))
    assert scheduler_of(llm).windows
    assert handler_of(llm).accepted == handler_of(llm).drafted > 20
    assert_all_blocks_returned(llm)


@pytest.mark.slow
def test_a_hybrid_may_be_the_target_but_not_the_draft(tmp_path, stranger, bold):
    folder = hybrids.save(tmp_path, "qwen3.5")
    llm, params = load(folder, {"model": stranger}), replace(SAMPLED, allowed_token_ids=[5, 6])
    assert answers(llm.generate(PROMPTS, params)) == answers(load(folder).generate(PROMPTS, params))
    assert 0 < handler_of(llm).accepted < handler_of(llm).drafted
    with pytest.raises(ConfigurationError, match="cannot be the draft model: it has recurrent layers"):
        load(folder, OWN_COPY)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_an_own_copy_sees_images_through_the_cache(tmp_path, bold, name):
    folder = vision.Reference(tmp_path, name).folder
    conversation = vision.ask("the", picture(57, 33), "cat")
    llm = vision.load(folder, speculative_config={"method": "draft_model"})
    assert answers(llm.chat(conversation, greedy(20))) == answers(vision.load(folder).chat(conversation, greedy(20)))
    assert handler_of(llm).accepted == handler_of(llm).drafted > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "speculation"),
    [
        ("tensor_parallel_size", {"quantization": "int8"}),
        ("tensor_parallel_size", {"model": "twin", "draft_tensor_parallel_size": 1}),
        ("data_parallel_size", OWN_COPY),
    ],
)
def test_in_two_workers(target, twin, plain, bold, monkeypatch, option, speculation):
    monkeypatch.chdir(twin.parent)
    with load(target, speculation, **{option: 2}) as llm:
        assert tokens(llm.generate(PROMPTS, SAMPLED)) == tokens(plain.generate(PROMPTS, SAMPLED))
        assert all(each.accepted_tokens for each in loads_of(llm._factory.runtime.engine))


def test_plan_counts_both_models(hotshoe, target, twin):
    def plan(*speculation):
        flags = ["--speculative-config", json.dumps(*speculation)] if speculation else []
        fixed = ("--device-memory", "1GiB", "--num-gpu-blocks-override", 40)
        return json.loads(hotshoe("plan", target, *fixed, "--json", *flags).out)["bytes"]

    alone, with_twin, with_copy = plan(), plan({"model": str(twin)}), plan(OWN_COPY)
    assert with_twin["total"] == 2 * alone["total"]
    assert (with_twin["cache"], with_copy["cache"]) == (2 * alone["cache"], alone["cache"])
    assert alone["activations"] < with_copy["draft"] < with_twin["draft"]


def test_another_vocabulary_is_refused_before_any_weights_are_read(hotshoe, target, tmp_path):
    other = checkpoints.save_llama(tmp_path, tokenizer=checkpoints.sentencepiece_style_tokenizer())
    (other / "model.safetensors").unlink()
    message = f"{other} cannot be the draft model: it has another vocabulary than the target: token 3 is '<0x00>'"
    with pytest.raises(ConfigurationError, match=message):
        load(target, {"model": other})
    assert message in hotshoe("plan", target, "--speculative-config", json.dumps({"model": str(other)})).err


def test_a_draft_that_is_no_smaller_is_reported(target, caplog, draft_steps):
    load(target, {"model": target}).generate(PROMPT, greedy())
    assert "the draft model's weights are 100% of the target's" in caplog.text
    assert not draft_steps


@pytest.mark.parametrize(
    ("speculation", "named"),
    [
        ({"model": 3}, "model must be a name"),
        ({"quantization": "fp4"}, "cannot be the draft model: quantization must be 'int8' or 'int4'"),
        ({"quantization": "int4", "prompt_lookup_max": 3}, "prompt_lookup_max is for the method 'ngram'"),
        ({"quantization": "int4", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size must be 1 or"),
    ],
)
def test_a_bad_config_is_refused_by_name(target, speculation, named):
    with pytest.raises(ConfigurationError, match=f"speculative_config: .*{named}"):
        load(target, speculation)


def test_both_models_must_generate(target, tiny_bert):
    with pytest.raises(ConfigurationError, match="does not generate, so it needs no draft"):
        load(tiny_bert, OWN_COPY)
    with pytest.raises(ConfigurationError, match="cannot be the draft model: it does not generate"):
        load(target, {"model": tiny_bert})
