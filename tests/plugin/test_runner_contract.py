"""Simulated devices that need more than the portable defaults, built from the plugin API alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hotshoe import LLM, SamplingParams
from hotshoe.plugin import SchedulingLimits
from hotshoe.portable import PortableCache, PortableGenerationRunner, PortableOps, PortablePoolingRunner
from tests.support.platforms import HostPlatform
from tests.support.reference import (
    assert_all_blocks_returned,
    assert_matches_reference,
    greedy,
    random_prompts,
    scheduler_of,
    tokens,
)

PROMPTS = random_prompts(5, 70, 33, 1, 18)


def with_limits(limits, steps):
    class Runner(PortableGenerationRunner):
        def limits(self):
            return limits

        def submit(self, step):
            steps.append(step)
            return super().submit(step)

    return type("Limited", (HostPlatform,), {"generation_runner": lambda self, setup: Runner(setup)})


def test_a_static_shape_runner_pads_into_its_spare_block(on_platform, tiny_llama):
    buckets, seen = (8, 16, 32), set()

    class Cache(PortableCache):
        spare_blocks = 2

    class Runner(PortableGenerationRunner):
        def limits(self):
            return SchedulingLimits(mixed_steps=False, prompts_per_step=1, prompt_buckets=buckets)

        def submit(self, step):
            assert len(step.query_lens) == 1 or set(step.query_lens) == {1}
            size = self.limits().prompt_cost(len(step.token_ids))
            seen.add(size)
            extra, spare = size - len(step.token_ids), len(self.setup.cache.layers[0]) - 2
            if extra:
                table = np.zeros((1, step.block_tables.shape[1] + 1), np.int32)
                table[0, :2] = spare, spare + 1
                step = replace(
                    step,
                    token_ids=np.pad(step.token_ids, (0, extra)),
                    positions=np.pad(step.positions, (0, extra)),
                    slots=np.append(step.slots, spare * 16 + np.arange(extra)),
                    query_lens=np.append(step.query_lens, extra),
                    context_lens=np.append(step.context_lens, extra),
                    block_tables=np.vstack([np.pad(step.block_tables, ((0, 0), (0, 1))), table]),
                )
            return super().submit(step)

    class Static(HostPlatform):
        def cache_engine(self, spec):
            return Cache(spec)

        def generation_runner(self, setup):
            return Runner(setup)

    llm = on_platform(Static, tiny_llama, max_num_batched_tokens=40, num_gpu_blocks_override=9)
    for result in llm.generate([*PROMPTS, *random_prompts(12)], greedy()):
        assert_matches_reference(tiny_llama, result)
    assert seen == set(buckets)


@pytest.mark.parametrize(
    "options", [{}, {"num_gpu_blocks_override": 7}, {"num_gpu_blocks_override": 7, "swap_space": 0.01}]
)
def test_overlapped_steps_use_tokens_that_the_host_has_not_seen(on_platform, tiny_llama, llm, options):
    steps = []
    overlapping = on_platform(with_limits(SchedulingLimits(overlaps_steps=True), steps), tiny_llama, **options)
    stop = llm.generate(PROMPTS[2], greedy())[0].outputs[0].token_ids[5]
    params = [
        greedy(40),
        SamplingParams(seed=1, n=2, max_tokens=30, min_tokens=9, prompt_logprobs=0),
        greedy(30, stop_token_ids=[stop]),
        greedy(20, repetition_penalty=1.5),
        greedy(1),
    ]
    assert tokens(overlapping.generate(PROMPTS, params)) == tokens(llm.generate(PROMPTS, params))
    assert sum(step.carried is not None for step in steps) > 10
    assert bool(scheduler_of(overlapping).preemptions) == bool(options)
    assert_all_blocks_returned(overlapping)


@pytest.mark.parametrize("by_runner", [True, False])
def test_a_prompt_that_cannot_be_chunked_runs_alone(on_platform, tiny_llama, llm, by_runner):
    steps = []
    platform = with_limits(SchedulingLimits(chunked_prefill=not by_runner), steps)
    whole = on_platform(platform, tiny_llama, max_num_batched_tokens=40, enable_chunked_prefill=by_runner)
    assert tokens(whole.generate(PROMPTS, greedy())) == tokens(llm.generate(PROMPTS, greedy()))
    assert [step.query_lens.tolist() for step in steps if len(step.token_ids) > 40] == [[70]]


def test_a_pooling_runner_can_ask_for_one_input_a_step(on_platform, tiny_bert):
    lengths = []

    class Runner(PortablePoolingRunner):
        def limits(self):
            return SchedulingLimits(prompts_per_step=1, overlaps_steps=True)

        def submit(self, step):
            lengths.append(step.query_lens.tolist())
            return super().submit(step)

    platform = type("OneAtATime", (HostPlatform,), {"pooling_runner": lambda self, setup: Runner(setup)})
    texts = ["the cat", "a", "the dog ran"]
    for ours, theirs in zip(on_platform(platform, tiny_bert).embed(texts), LLM(tiny_bert).embed(texts), strict=True):
        assert ours.outputs.embedding == pytest.approx(theirs.outputs.embedding, abs=1e-5)
    assert lengths == [[4], [3], [5]]


def test_one_op_can_be_replaced(on_platform, tiny_llama, caplog):
    calls = []

    class Ops(PortableOps):
        def rms_norm(self, x, weight, eps):
            calls.append(len(x))
            return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    platform = type("OneOp", (HostPlatform,), {"ops": lambda self, precision: Ops(self.device, precision)})
    with caplog.at_level("INFO", "hotshoe"):
        assert_matches_reference(tiny_llama, on_platform(platform, tiny_llama).generate(PROMPTS[0], greedy(1))[0])
    assert calls == [5] * 5
    assert "log_softmax, rotary" in caplog.text


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_sixteen_bit_arithmetic_stays_near_float32(on_platform, tiny_llama, llm, dtype):
    def scores(engine):
        result = engine.generate(PROMPTS[1], greedy(0, prompt_logprobs=0))[0]
        return torch.tensor([entry.logprob for row in result.prompt_logprobs[1:] for entry in row.values()])

    assert 0 < (scores(on_platform(HostPlatform, tiny_llama, dtype=dtype)) - scores(llm)).abs().mean() < 0.05
