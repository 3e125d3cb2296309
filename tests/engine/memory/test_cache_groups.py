"""Layers with a window hold only their window, and give the same answers."""

import json

import pytest

from hotshoe.engine.memory.cache_groups import group_layers
from hotshoe.plugin import AttentionSpec
from tests.support import families, tiny
from tests.support.reference import (
    answers,
    assert_all_blocks_returned,
    assert_matches_reference,
    greedy,
    random_prompts,
    scheduler_of,
)

SMALL = {"block_size": 16, "max_num_batched_tokens": 16, "max_model_len": 256}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer that sees whole contexts, and three with a window of nine."""
    return families.save(tmp_path_factory.mktemp("windowed"), "qwen2", num_hidden_layers=4)


@pytest.mark.parametrize(
    ("full", "windowed", "window_heads", "context", "groups"),
    [
        (10, 52, 4, 131072, 6),  # as in Gemma 3
        (10, 50, 8, 131072, 8),  # layers of two sizes, as in Gemma 4
        (12, 12, 4, 131072, 1),
        (0, 32, 4, 32768, 8),
        (12, 12, 4, 2048, None),  # the window is half the context
        (23, 1, 4, 131072, None),  # its blocks would be mostly empty
    ],
)
def test_layers_are_grouped_where_it_pays(full, windowed, window_heads, context, groups):
    specs = [AttentionSpec(heads=8, kv_heads=4, head_size=64, scale=1)] * full
    specs += [AttentionSpec(heads=8, kv_heads=window_heads, head_size=64, scale=1, window=1024)] * windowed
    found = group_layers(specs, context)
    assert (found and found[1].groups) == groups


@pytest.mark.parametrize("kernels", [{}, {"kernels": "portable"}])
def test_a_context_longer_than_the_cache_and_its_next_turn(model, kernels):
    llm = families.load(model, num_gpu_blocks_override=7, additional_config=kernels, **SMALL)  # 112 tokens a layer
    (first,) = llm.generate(random_prompts(200), greedy(20, prompt_logprobs=0))
    assert_matches_reference(model, first)
    next_turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, 5]
    branch = [*first.prompt_token_ids[:70], 5]  # the window there is long gone
    for prompt, cached in ((next_turn, 208), (branch, 0)):
        (result,) = llm.generate({"prompt_token_ids": prompt}, greedy(3))
        assert result.num_cached_tokens == cached
        assert_matches_reference(model, result)
    assert_all_blocks_returned(llm)


def test_with_room_to_spare_any_prefix_of_a_long_prompt_is_cached(model):
    llm = families.load(model, num_gpu_blocks_override=64, **SMALL)
    (prompt,) = random_prompts(200)
    llm.generate(prompt, greedy(1))
    (result,) = llm.generate({"prompt_token_ids": [*prompt["prompt_token_ids"][:70], 5]}, greedy(3))
    assert result.num_cached_tokens == 64
    assert_matches_reference(model, result)


def test_swaps_and_drafts_change_no_bit(model):
    prompts = [{"prompt_token_ids": [5, 6] * length} for length in (20, 7, 15)]
    params = greedy(70, allowed_token_ids=[5, 6], temperature=1, seed=0)
    speculation = {"prompt_lookup_min": 1}
    llm = families.load(model, num_gpu_blocks_override=7, swap_space=0.01, speculative_config=speculation, **SMALL)
    roomy = families.load(model, num_gpu_blocks_override=64, **SMALL)
    assert answers(llm.generate(prompts, params)) == answers(roomy.generate(prompts, params))
    assert scheduler_of(llm).preemptions
    assert llm._factory.runtime.engine.handler.accepted


def test_a_recurrent_models_windows_are_held_and_resumed_with_its_states(tmp_path):
    kinds = ["conv", "sliding_attention", "full_attention"]
    tiny.save(tmp_path, "lfm3", num_hidden_layers=3, layer_types=kinds)
    llm = tiny.load(tmp_path, num_gpu_blocks_override=10, **SMALL)  # 160 tokens a layer
    (first,) = llm.generate(random_prompts(200), greedy(20))
    assert_matches_reference(tmp_path, first)
    (second,) = llm.generate({"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}, greedy(3))
    assert second.num_cached_tokens == 208
    assert_matches_reference(tmp_path, second)
    assert_all_blocks_returned(llm)


def test_a_plugin_from_before_cache_groups_holds_whole_contexts(model, released_device, caplog):
    llm = families.load(model, device=released_device)
    families.assert_generates_like_transformers(llm, model)
    assert scheduler_of(llm).windows is None
    assert "portable attention" not in caplog.text


def test_plan_counts_only_the_windows(hotshoe, model):
    flags = ("--block-size", 16, "--max-num-batched-tokens", 16, "--num-gpu-blocks-override", 28)
    found = json.loads(hotshoe("plan", model, "--device", "cpu", *flags, "--json").out)
    # Sixteen blocks in one layer and three in each of the others make 25, which is seven for each of the four layers.
    assert (found["context"], found["requests_at_full_context"]) == (256, 4)
