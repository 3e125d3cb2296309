"""Penalties from the table on the device give the tokens of those that the host lists for every step."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotshoe import SamplingParams
from hotshoe.plugin import SchedulingLimits
from hotshoe.portable import PortableGenerationRunner
from hotshoe.sampling_params import StructuredOutputsParams
from tests.support.platforms import HostPlatform
from tests.support.reference import greedy, random_prompts, scheduler_of, tokens

PROMPTS = [*random_prompts(5, 70, 33, 1, 18), {"prompt_token_ids": [7, 8, 9] * 4}]
PARAMS = [
    greedy(40, repetition_penalty=1.5),
    SamplingParams(seed=1, n=2, max_tokens=20, min_tokens=9, frequency_penalty=1.5, presence_penalty=-1),
    greedy(30, logit_bias={7: 9, 8: 8}, frequency_penalty=0.5),
    SamplingParams(seed=2, n=2, max_tokens=20, min_tokens=5, logit_bias={i: i % 7 for i in range(150)}),
    greedy(25, presence_penalty=2, repetition_penalty=0.8),
    greedy(30, logit_bias={7: 20, 8: 20, 9: 20}, frequency_penalty=0.3),
]


def platform(steps, *, pad_to=None, fails=lambda: False, **limits):
    class Runner(PortableGenerationRunner):
        def limits(self):
            return SchedulingLimits(**limits)

        def submit(self, step):
            steps.append(step)
            handle = self.sample(self.model(self.prepare(step)), step, pad_to)
            if len(step.query_lens) > 1 and fails():
                raise RuntimeError("after the table was written")
            return handle

    return type("Counting", (HostPlatform,), {"generation_runner": lambda self, setup: Runner(setup)})


@pytest.mark.parametrize("pad_to", [None, 64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gpu_blocks_override": 8, "max_num_seqs": 3},
        {"speculative_config": {"prompt_lookup_min": 1}, "max_num_seqs": 2},
        {"failures": 0.1},
    ],
    ids=["plain", "preempted", "speculating", "retried"],
)
def test_the_table_gives_the_listed_penalties_tokens(on_platform, tiny_llama, options, pad_to):
    listed_steps, steps, rng, options = [], [], random.Random(0), dict(options)
    expected = tokens(on_platform(platform(listed_steps), tiny_llama).generate(PROMPTS, PARAMS))
    assert not any(step.sampling.counted or step.sampling.dense_biases for step in listed_steps)

    failures = options.pop("failures", 0)
    counting = platform(
        steps, pad_to=pad_to, fails=lambda: rng.random() < failures, overlaps_steps=True, penalties_on_device=True
    )
    llm = on_platform(counting, tiny_llama, **options)
    assert tokens(llm.generate(PROMPTS, PARAMS)) == expected
    assert sum(bool(step.carried and step.sampling.counted) for step in steps) > 10
    assert any(step.sampling.dense_biases for step in steps)
    assert all(len(step.sampling.bias.values) < 150 for step in steps if step.sampling.bias)
    assert any(step.sampling.penalties for step in steps) == ("speculative_config" in options)
    assert bool(scheduler_of(llm).preemptions) == ("num_gpu_blocks_override" in options)
    if not options and not failures:
        assert sum(step.sampling.counted.new_tokens is not None for step in steps) <= 2


def test_a_grammar_does_not_stop_the_other_sequences_from_overlapping(on_platform, tiny_llama, llm):
    steps = []
    overlapping = on_platform(platform(steps, overlaps_steps=True), tiny_llama)
    params = [greedy(12, structured_outputs=StructuredOutputsParams(regex="[a-z ]{80}")), *[greedy(20)] * 5]
    assert tokens(overlapping.generate(PROMPTS, params)) == tokens(llm.generate(PROMPTS, params))
    assert sum(bool(step.carried and step.sampling.allowed) for step in steps) >= 8


@pytest.mark.parametrize(("fields", "sorts"), [({"min_p": 0.1}, False), ({"top_p": 0.9}, True), ({"top_k": 4}, True)])
def test_portable_sampling_sorts_only_for_top_k_and_top_p(on_platform, tiny_llama, llm, fields, sorts):
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket)
            return func(*args, **(kwargs or {}))

    portable, params = on_platform(HostPlatform, tiny_llama), SamplingParams(seed=3, max_tokens=8, **fields)
    with Watching():
        drawn = tokens(portable.generate(PROMPTS[0], params))
    assert drawn == tokens(llm.generate(PROMPTS[0], params))  # by the C++ kernel
    assert (torch.ops.aten.sort in seen) == sorts
