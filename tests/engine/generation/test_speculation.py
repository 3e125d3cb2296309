"""Speculation changes how many steps a text takes, and nothing else."""

import random
from dataclasses import replace

import pytest

from hotshoe import LLM, ConfigurationError, SamplingParams, StructuredOutputsParams
from hotshoe._types.speculative_config import SpeculativeConfig
from hotshoe.engine.generation import task
from hotshoe.engine.generation.ngram_drafter import NgramDrafter
from hotshoe.plugin import SchedulingLimits
from hotshoe.portable import PortableGenerationRunner
from tests.support import checkpoints
from tests.support.platforms import HostPlatform
from tests.support.reference import assert_all_blocks_returned, assert_matches_reference, greedy, scheduler_of, tokens

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
A, B, C = checkpoints.byte_level_tokenizer().encode("abc")
PROMPT = {"prompt_token_ids": [A, B, C, A, A, B] * 3}
# A random model repeats itself only if it has few tokens to choose from.
FEW = {"logit_bias": {A: 12, B: 10, C: 9}, "max_tokens": 60, "seed": 1}
RULES = [
    {"temperature": 0, "logprobs": 3, "prompt_logprobs": 1},
    {"temperature": 1.5, "top_p": 0.95, "n": 3, "logprobs": 0},
    {"stop": ["abab", "cc"]},
    {"stop_token_ids": [C], "min_tokens": 17},
    {"logit_bias": {A: 12, B: 9, checkpoints.EOS: 15}, "min_tokens": 23},
    {"frequency_penalty": 0.1, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"allowed_token_ids": [A, B], "logit_bias": None},
    {"structured_outputs": StructuredOutputsParams(regex="(a{3}[bc]){9}a")},
    {"structured_outputs": StructuredOutputsParams(regex="(ab)+"), "min_tokens": 31, "logit_bias": {2: 100}},
    {"structured_outputs": StructuredOutputsParams(grammar='start: run "!"\nrun[max_tokens=40]: /[ab]+/')},
    *({"max_tokens": count, "logit_bias": {A: 100}} for count in (1, 2, 7, 8, 9)),
]
PARAMS = [SamplingParams(**{**FEW, **rules}) for rules in RULES]


def handler_of(llm):
    return llm._factory.runtime.engine.handler


@pytest.fixture(scope="module")
def speculating(tiny_llama):
    return LLM(tiny_llama, device="cpu", dtype="float32", speculative_config=NGRAM)


@pytest.fixture
def bold(monkeypatch):
    """Draft every guess, however poor, so that many are wrong."""
    monkeypatch.setattr(task, "least_odds", lambda *_: 0)


@pytest.mark.parametrize("params", PARAMS)
def test_tokens_text_and_logprobs_are_the_same_bit_for_bit(llm, speculating, bold, params):
    accepted = handler_of(speculating).accepted
    (expected,), (actual,) = llm.generate(PROMPT, params), speculating.generate(PROMPT, params)
    assert (actual.outputs, actual.prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)
    assert handler_of(speculating).accepted > accepted or params.max_tokens < 3
    assert_all_blocks_returned(speculating)


def test_it_matches_transformers(speculating, tiny_llama, bold):
    assert_matches_reference(tiny_llama, speculating.generate(PROMPT, greedy(80))[0])


def test_the_prefix_cache_holds_no_rejected_token(llm, speculating, bold):
    (first,) = speculating.generate(PROMPT, SamplingParams(**FEW, temperature=2))
    longer = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}
    (again,) = speculating.generate(longer, greedy())
    assert again.num_cached_tokens == 64
    assert again.outputs == llm.generate(longer, greedy())[0].outputs


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ({}, {"num_gpu_blocks_override": 9}),
        ({"overlaps_steps": True, "drafts_as_decodes": True}, {"num_gpu_blocks_override": 9, "swap_space": 0.01}),
        ({"mixed_steps": False, "decode_blocks": 30}, {"max_num_seqs": 7}),
    ],
)
def test_any_runner_gets_it_within_its_limits(llm, tiny_llama, on_platform, bold, limits, options):
    steps = []

    class Runner(PortableGenerationRunner):
        def limits(self):
            return SchedulingLimits(**limits)

        def submit(self, step):
            steps.append(step)
            return super().submit(step)

    class Platform(HostPlatform):
        def generation_runner(self, setup):
            return Runner(setup)

    engine = on_platform(Platform, tiny_llama, speculative_config=NGRAM, **options)
    prompts = [PROMPT] * len(PARAMS)
    assert tokens(engine.generate(prompts, PARAMS)) == tokens(llm.generate(prompts, PARAMS))
    assert 0 < handler_of(engine).accepted < handler_of(engine).drafted
    assert bool(scheduler_of(engine).preemptions) == ("num_gpu_blocks_override" in options)
    assert any(step.carried for step in steps) == ("overlaps_steps" in limits)
    if limits:
        assert all(len(step.sampling.rows) <= len(step.query_lens) <= options.get("max_num_seqs", 64) for step in steps)
    assert_all_blocks_returned(engine)


def test_failed_steps_and_aborts_among_drafts_change_no_other_answer(llm, tiny_llama, on_platform, bold):
    rng, failures = random.Random(0), []

    class Runner(PortableGenerationRunner):
        def limits(self):
            return SchedulingLimits(overlaps_steps=True)

        def submit(self, step):
            handle = super().submit(step)
            sequences = len({table.tobytes() for table in step.block_tables})
            if len(step.sampling.rows) > sequences > 1 and rng.random() < 0.3:
                failures.append(step)
                raise RuntimeError("a passing fault")
            return handle

    class Platform(HostPlatform):
        def generation_runner(self, setup):
            return Runner(setup)

    cramped = on_platform(Platform, tiny_llama, speculative_config=NGRAM, num_gpu_blocks_override=9, swap_space=0.01)
    requests = cramped._factory.generate([PROMPT] * len(PARAMS), PARAMS, None)
    doomed = {requests[1], requests[5], requests[7]}
    for _ in cramped._factory.runtime.engine.run(requests):
        for request in doomed:
            if len(request.samples[0].tokens) > 30:
                handler_of(cramped).abort(request)

    assert failures
    assert scheduler_of(cramped).preemptions
    for request, expected in zip(requests, llm.generate([PROMPT] * len(PARAMS), PARAMS), strict=True):
        for ours, theirs in zip(request.take_delta().outputs, expected.outputs, strict=True):
            if request in doomed:
                assert (ours.finish_reason, ours.token_ids) == ("abort", theirs.token_ids[: len(ours.token_ids)])
            else:
                assert replace(ours, logprobs=theirs.logprobs, cumulative_logprob=theirs.cumulative_logprob) == theirs
                assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
    assert_all_blocks_returned(cramped)


def test_a_text_that_repeats_takes_few_steps_and_a_crowd_drafts_nothing(speculating):
    handler, params = handler_of(speculating), SamplingParams(max_tokens=100, logit_bias={A: 100})
    accepted = handler.accepted
    speculating.generate(PROMPT, params)
    assert handler.accepted - accepted > 70
    drafted = handler.drafted
    speculating.generate([{"prompt_token_ids": [A] * 3}] * 40, params)
    assert handler.drafted == drafted


def latest_longest_match(text, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                return end
    return None


def test_lookup_finds_the_latest_longest_match():
    rng, config = random.Random(0), SpeculativeConfig(num_speculative_tokens=1, prompt_lookup_min=2)
    for _ in range(300):
        text = rng.choices([0, 7, 0xD800, 150_000], k=rng.randint(1, 60))
        end = latest_longest_match(text, 2, 5)
        assert NgramDrafter(config).draft(text, 0) == ([] if end is None else [text[end]])


def test_lookup_backs_off_where_its_guesses_fail_and_returns_where_they_hold():
    rng, lookup, text, drafted = random.Random(0), NgramDrafter(SpeculativeConfig()), [], 0
    for _ in range(2000):
        text.append(rng.randrange(30))
        drafted += len(lookup.draft(text, 0.2))
    assert drafted < 60
    for token in text[100:120]:
        text.append(token)
        draft = lookup.draft(text, 0.2)
    assert draft == text[120:125]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"method": "eagle"}, "method.*eagle"),
        ({"method": "ngram", "model": "a/draft"}, "model is for the method .draft_model."),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_max"),
        ({"prompt_lookup_maxx": 4}, "did you mean 'prompt_lookup_max'"),
    ],
)
def test_a_bad_config_is_refused_by_name(tiny_llama, config, named):
    with pytest.raises(ConfigurationError, match=f"speculative_config: .*{named}"):
        LLM(tiny_llama, speculative_config=config)
