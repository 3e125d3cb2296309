"""Models with recurrent layers give transformers' answers, whatever the engine does with their states."""

import json

import pytest
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5

from hotshoe import LLM, ModelLoadError
from hotshoe.plugin import SchedulingLimits
from hotshoe.portable import PortableGenerationRunner, PortableOps
from tests.support import families, hybrids
from tests.support.platforms import HostPlatform
from tests.support.reference import (
    answers,
    assert_all_blocks_returned,
    assert_matches_reference,
    greedy,
    random_prompts,
    scheduler_of,
)

PROMPTS = random_prompts(30, 14, 29)
QUICK = ("qwen3.5", "lfm2", "granite-4-h")
BLOCKS_OF_16 = {"block_size": 16}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return hybrids.save(tmp_path_factory.mktemp("qwen"), "qwen3.5")


@pytest.fixture(scope="module")
def one_at_a_time(qwen):
    """An engine that never shares, cuts or reuses anything."""
    return LLM(qwen, dtype="float32", max_num_seqs=1, enable_prefix_caching=False)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in hybrids.HYBRIDS]
)
def test_it_generates_like_transformers(tmp_path, caplog, name):
    families.assert_generates_like_transformers(families.load(hybrids.save(tmp_path, name), max_model_len=64), tmp_path)
    assert not [record for record in caplog.records if record.name.startswith("hotshoe")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2", "mamba2"])
def test_recurrent_layers_never_return_to_python_in_a_recorded_step(tmp_path, name):
    def segments(layers):
        fields = {"layer_types": ["conv"] * (layers - 1) + ["full_attention"]} if name == "lfm2" else {}
        folder = hybrids.save(tmp_path / str(layers), name, num_hidden_layers=layers, **fields)
        return families.load(folder, device="cpu")._factory.runtime.engine._executor._runner.model.segments

    assert segments(3) == segments(2)


def test_it_embeds_like_transformers(qwen):
    families.assert_embeds_like_transformers(
        families.load(qwen, runner="pooling", pooler_config=families.RAW_MEAN), qwen
    )


def test_it_runs_inside_a_wrapper(tmp_path):
    folder = hybrids.save_qwen_with_tower(tmp_path)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    (result,) = families.load(folder, limit_mm_per_prompt={"image": 0}).generate(
        PROMPTS[0], greedy(1, prompt_logprobs=0)
    )
    ids = result.prompt_token_ids
    expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    ours = [row[token].logprob for row, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)]
    assert ours == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_plugin_from_before_recurrent_layers_runs_them_on_its_own_parts(qwen, released_device, caplog):
    families.assert_generates_like_transformers(families.load(qwen, device=released_device), qwen)
    assert "portable attention" not in caplog.text


@pytest.mark.parametrize("swap_space", [0, 0.01])
def test_preemption_changes_no_bit(qwen, one_at_a_time, swap_space):
    llm = families.load(qwen, num_gpu_blocks_override=5, swap_space=swap_space, **BLOCKS_OF_16)
    assert answers(llm.generate(PROMPTS, greedy(24))) == answers(one_at_a_time.generate(PROMPTS, greedy(24)))
    assert scheduler_of(llm).preemptions
    assert bool(scheduler_of(llm).states.host_pool._handed_out) == bool(swap_space)
    assert_all_blocks_returned(llm)


def test_samples_and_next_turns_start_from_saved_states(qwen, one_at_a_time):
    llm = families.load(qwen, **BLOCKS_OF_16)
    params = greedy(22, n=3, temperature=1, seed=1)
    (first,) = llm.generate(PROMPTS[0], params)
    assert answers([first]) == answers(one_at_a_time.generate(PROMPTS[0], params))

    prompt = first.prompt_token_ids
    turns = [{"prompt_token_ids": [*start, 9, 9]} for start in (prompt + first.outputs[1].token_ids, prompt[:-3])]
    results = llm.generate(turns, greedy())
    assert [result.num_cached_tokens for result in results] == [48, 16]
    assert answers(results) == answers(one_at_a_time.generate(turns, greedy()))


def test_wrong_drafts_are_rolled_back(qwen, one_at_a_time):
    llm = families.load(qwen, speculative_config={"prompt_lookup_min": 1})
    prompts = [{"prompt_token_ids": [5] * 20}, {"prompt_token_ids": [5, 6] * 9}]
    params = greedy(40, allowed_token_ids=[5, 6], logit_bias={5: 2}, temperature=1, seed=0)
    assert answers(llm.generate(prompts, params)) == answers(one_at_a_time.generate(prompts, params))
    handler = llm._factory.runtime.engine.handler
    assert 0 < handler.accepted < handler.drafted


def test_overlapped_steps_and_one_that_throws_after_changing_the_states(qwen, as_test_device):
    class Runner(PortableGenerationRunner):
        steps = 0

        def limits(self):
            return SchedulingLimits(overlaps_steps=True)

        def submit(self, step):
            handle = super().submit(step)
            self.steps += 1
            if self.steps == 7:
                raise RuntimeError("a glitch")
            return handle

    platform = type("Glitching", (HostPlatform,), {"generation_runner": lambda self, setup: Runner(setup)})
    llm = families.load(qwen, device=as_test_device(platform))
    for result in llm.generate(PROMPTS, greedy(8)):
        assert_matches_reference(qwen, result)
    assert "a glitch" in llm._factory.runtime.engine.last_step_error


@pytest.mark.slow
def test_verify_follows_the_states_and_quantised_weights(hotshoe, qwen, released_device):
    outcome = hotshoe("verify", qwen, "--device", released_device, "--quantization", "int4")
    assert outcome.status == 0, outcome


@pytest.mark.slow
def test_verify_names_an_op_that_forgets_its_state(hotshoe, qwen, as_test_device):
    class Ops(PortableOps):
        def gated_delta_rule(self, *arguments):
            arguments[-2].zero_()
            return super().gated_delta_rule(*arguments)

    platform = type("Forgetful", (HostPlatform,), {"ops": lambda self, precision: Ops(self.device, precision)})
    outcome = hotshoe("verify", qwen, "--device", as_test_device(platform))
    assert "linear_attn.hotshoe, at gated_delta_rule" in outcome.out


def test_plan_counts_the_states(hotshoe, qwen):
    found = json.loads(hotshoe("plan", qwen, "--device-memory", "1GiB", "--max-num-seqs", 10, "--json").out)
    # Three 16-bit inputs of the convolution, and four float32 heads; two slots a sequence, eight more, and slot 0.
    assert found["bytes"]["states"] == (3 * (2 * 24 + 64) * 2 + 4 * 12 * 16 * 4) * 29


def test_a_mixer_with_familiar_parts_and_other_arithmetic_is_refused(qwen, monkeypatch):
    monkeypatch.setattr(modeling_qwen3_5, "l2norm", lambda x, **_: x)
    with pytest.raises(ModelLoadError, match=r"recurrent layer of a kind that Hotshoe lacks \(Qwen3_5GatedDeltaNet"):
        LLM(qwen)
