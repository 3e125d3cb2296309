"""What calls share and what they keep apart: priorities, the prefix cache, and one copy of their parameters."""

import asyncio
import itertools
import threading

import pytest

from hotshoe import LLM, AsyncLLM, InvalidRequestError, SamplingParams
from hotshoe.engine.generation.step_builder import StepBuilder
from hotshoe.text import grammar

ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, device="cpu", max_num_seqs=1, scheduling_policy="priority", enforce_eager=True) as loaded:
        yield loaded


@pytest.fixture
def steps(monkeypatch):
    """Each step's sequences."""
    seen, build = [], StepBuilder.build

    def watched(self, chunks):
        seen.append([chunk.sequence for chunk in chunks])
        return build(self, chunks)

    monkeypatch.setattr(StepBuilder, "build", watched)
    return seen


def test_prompts_run_by_priority_and_then_in_order(llm, steps):
    llm.generate(["a", "b", "c", "d"], ONE_TOKEN, priority=[1, 0, -5, 0])
    assert [sequence.request.prompt for (sequence,) in steps] == ["c", "b", "d", "a"]


@pytest.mark.parametrize(("priority", "words"), [([1], "2 prompts but 1"), ("high", "whole number"), (1.5, "whole")])
def test_a_bad_priority_is_refused(llm, priority, words):
    with pytest.raises(InvalidRequestError, match=words):
        llm.generate(["a", "b"], ONE_TOKEN, priority=priority)


def test_only_prompts_with_the_same_salt_share_the_prefix_cache(llm):
    def cached(**salt):
        return llm.generate({"prompt_token_ids": [7] * 40, **salt}, ONE_TOKEN)[0].num_cached_tokens

    assert [cached(cache_salt="ann"), cached(), cached(cache_salt="bob")] == [0, 0, 0]
    assert [cached(cache_salt="ann"), cached(cache_salt=None)] == [32, 32]
    with pytest.raises(InvalidRequestError, match="cache_salt must be a non-empty string"):
        cached(cache_salt=5)


def test_a_calls_prompts_share_one_copy_of_its_lists_with_no_repeats(llm, steps):
    params = SamplingParams(max_tokens=1, n=2, stop_token_ids=[5, 6] * 100, allowed_token_ids=[9] * 100)
    assert {each.token_ids[0] for result in llm.generate(["a", "b"], params) for each in result.outputs} == {9}
    (checked,) = {sequence.request.checked for (sequence,) in steps}
    assert (checked.params.stop_token_ids, checked.params.allowed_token_ids) == ([5, 6], [9])


def test_a_call_with_costly_masks_is_held_back_beside_another(tiny_llama, steps, monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(
        grammar.time, "thread_time", lambda: next(ticks) * 0.0019
    )  # just quick enough to stay in the step
    slow = SamplingParams(n=8, max_tokens=400, structured_outputs={"regex": "[a-z]{2000}"})

    async def run(llm):
        with pytest.raises(InvalidRequestError, match="priority needs scheduling_policy='priority'"):
            await anext(llm.generate("a", ONE_TOKEN, priority=1))
        stream = llm.generate("slow", slow)
        await anext(stream)
        async for _ in llm.generate("small", SamplingParams(max_tokens=4, ignore_eos=True)):
            pass
        await stream.aclose()

    llm = AsyncLLM(tiny_llama, device="cpu", enforce_eager=True)
    try:
        asyncio.run(run(llm))
    finally:
        llm.close()
    assert [len(step) for step in steps if any(each.request.prompt == "small" for each in step)] == [4] * 4


def test_a_slow_mask_holds_up_no_other_call_and_fails_nothing(tiny_llama, monkeypatch):
    ticks = itertools.count()
    gate, choices = threading.Event(), grammar.Matcher.choices
    monkeypatch.setattr(grammar.time, "thread_time", lambda: next(ticks))  # each mask takes a second

    def held_beside_the_steps(self):
        assert threading.current_thread().name != "hotshoe-masks" or gate.wait(60)
        return choices(self)

    async def last(stream):
        return [each async for each in stream][-1].outputs

    async def run(llm):
        slow = llm.generate("slow", SamplingParams(n=2, max_tokens=6, structured_outputs={"regex": "[a-z]{2000}"}))
        await anext(slow)
        rest = asyncio.ensure_future(last(slow))
        (small,) = await last(llm.generate("small", SamplingParams(max_tokens=40, ignore_eos=True)))
        assert (len(small.token_ids), rest.done()) == (40, False)
        gate.set()
        assert [(len(each.token_ids), each.finish_reason) for each in await rest] == [(6, "length")] * 2

    monkeypatch.setattr(grammar.Matcher, "choices", held_beside_the_steps)
    llm = AsyncLLM(tiny_llama, device="cpu", enforce_eager=True)
    try:
        asyncio.run(run(llm))
    finally:
        gate.set()
        llm.close()
