"""How requests are shared among replicas, and what becomes of them when one dies. The replicas are in this process."""

import asyncio
import copy
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from hotshoe import LLM, EngineError, SamplingParams, StructuredOutputsParams
from hotshoe._api.async_engine import AsyncEngine
from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import EngineDeadError
from hotshoe.engine.load import loads_of
from hotshoe.engine.parallel.replicated_engine import ReplicatedEngine
from tests.engine.parallel.processes import wait_until
from tests.support import minicpmv
from tests.support.reference import answers, greedy, random_prompts

OPTIONS = {"device": "cpu", "dtype": "float32", "additional_config": {"threads": 1}, "max_num_seqs": 4}
POISON = [250, 251, 252, 253]


class Slot:
    """A replica's place, with a real worker in it and the switches that make it fail."""

    def __init__(self, worker):
        self.worker = worker
        self.steps_to_live = None
        self.restart_error = None
        self.may_restart = threading.Event()
        self.may_restart.set()
        self.may_step = threading.Event()
        self.may_step.set()


class Life:
    """Stands in for a `RankExecutor`."""

    def __init__(self, slot):
        self.slot = slot
        self.death = None

    def submit(self, step, swaps):
        if self.slot.steps_to_live is not None:
            self.slot.steps_to_live -= 1
        if self.slot.steps_to_live == -1 or step.token_ids.tolist() == POISON:
            self.close("it was killed")
        self.handle = None if self.death else self.slot.worker.submit(step, swaps)
        return copy.copy(self)

    def result(self):
        assert self.slot.may_step.wait(60)
        if self.death:
            raise EngineDeadError(self.death)
        return self.handle.result()

    def failure(self):
        return self.death

    def close(self, reason="closed"):
        self.death = self.death or reason

    def successor(self):
        assert self.slot.may_restart.wait(60)
        if self.slot.restart_error:
            raise OSError(self.slot.restart_error)
        return Life(self.slot)

    def resume(self, plan):
        self.slot.worker.recover()


@contextmanager
def replicated(engines):
    """Puts the workers of these `LLM`s behind one new `LLM`."""
    runtimes = [each._factory.runtime for each in engines]
    for runtime in runtimes:
        runtime.engine.reset()
    slots = [Slot(runtime.engine._executor) for runtime in runtimes]
    first = runtimes[0]
    handler = copy.deepcopy(first.engine.handler)
    engine = ReplicatedEngine(handler, list(map(Life, slots)), first.plan, lambda: None, overlaps_steps=False)
    llm = copy.copy(engines[0])
    llm._loaded = RequestFactory(replace(first, engine=engine))
    llm.slots = slots
    llm.engine = engine
    try:
        yield llm
    finally:
        engine.close()
        for slot in slots:
            slot.may_step.set()
            slot.may_restart.set()
        for runtime in runtimes:
            runtime.engine.reset()


@pytest.fixture(scope="module")
def singles(tiny_llama):
    return [LLM(tiny_llama, **OPTIONS) for _ in range(2)]


@pytest.fixture
def pair(singles):
    with replicated(singles) as llm:
        yield llm


def finished_by(llm):
    return [load.finished_requests for load in loads_of(llm.engine)]


def test_load_is_shared_even_among_prompts_that_start_alike(pair):
    (start,) = random_prompts(32)
    pair.generate(start, greedy(1))
    prompts = [{"prompt_token_ids": [*start["prompt_token_ids"], last]} for last in range(3, 23)]
    pair.generate(prompts, greedy(30))
    assert min(finished_by(pair)) >= 5


def test_a_conversation_stays_where_its_prefix_is_cached(pair):
    first_turns = pair.generate(random_prompts(60, 60, 60, 60), greedy(8))
    assert finished_by(pair) == [2, 2]
    for before in first_turns:
        tokens = [*before.prompt_token_ids, *before.outputs[0].token_ids, 5, 6]
        assert pair.generate({"prompt_token_ids": tokens}, greedy(8))[0].num_cached_tokens == 64
    assert finished_by(pair) == [4, 4]


@pytest.mark.parametrize("steps_to_live", [0, 1, 6])
def test_a_dead_replicas_requests_go_on_elsewhere_with_the_same_answers(singles, llm, steps_to_live):
    grammar = StructuredOutputsParams(regex="[a-z ]{30}")
    params = [
        greedy(12, prompt_logprobs=1),
        SamplingParams(n=3, seed=1, max_tokens=14, repetition_penalty=1.3, stop=["e"], logprobs=1),
        SamplingParams(seed=2, max_tokens=40, structured_outputs=grammar, logprobs=1),
    ] * 4
    prompts = random_prompts(*range(10, 46, 3))
    expected = llm.generate(prompts, params)
    with replicated(singles) as pair:
        pair.slots[1].steps_to_live = steps_to_live
        results = pair.generate(prompts, params)
        assert answers(results) == answers(expected)
        assert [each.prompt_logprobs for each in results] == [each.prompt_logprobs for each in expected]
        assert [each.outputs[-1].text for each in results] == [each.outputs[-1].text for each in expected]
        wait_until(lambda: loads_of(pair.engine)[1].up)
        assert [(load.restarts, load.cache_usage) for load in loads_of(pair.engine)] == [(0, 0), (1, 0)]


def test_a_replica_that_comes_back_takes_over_waiting_requests(pair):
    pair.slots[1].steps_to_live = 0
    pair.slots[1].may_restart.clear()
    requests = pair._factory.generate(random_prompts(*[10] * 24), greedy(6), None)
    for _ in pair.engine.run(requests):
        if finished_by(pair)[0] and not pair.slots[1].may_restart.is_set():
            pair.slots[1].may_restart.set()
            wait_until(lambda: loads_of(pair.engine)[1].up)
    assert sum(finished_by(pair)) == 24
    assert finished_by(pair)[1] >= 4


def test_a_request_that_kills_its_replica_fails_at_the_second_death(pair):
    with pytest.raises(EngineError, match="two replicas have died while running this request: it was killed"):
        pair.generate({"prompt_token_ids": POISON}, greedy())
    assert pair.generate("the", greedy())[0].error is None
    wait_until(lambda: sum(load.restarts for load in loads_of(pair.engine)) == 2)


def test_the_engine_ends_only_when_no_replica_can_be_restarted(pair):
    for slot in pair.slots:
        slot.restart_error = "no such file"
    pair.slots[0].steps_to_live = 0
    assert pair.generate("the", greedy())[0].error is None
    assert pair.engine.failure() is None
    pair.slots[1].steps_to_live = 0
    with pytest.raises(EngineError, match="none could be restarted: OSError: no such file"):
        pair.generate("the", greedy())


def test_a_stuck_replica_holds_up_no_other_and_its_requests_can_be_aborted(pair):
    async def scenario():
        engine = AsyncEngine(pair._factory)
        pair.slots[0].may_step.clear()
        stuck, other = pair._factory.generate(random_prompts(10, 10), greedy(), None)
        job = engine.submit([stuck])
        await engine.submit([other]).wait()
        assert not stuck.finished
        job.abort()
        await job.wait()
        engine.background.stop()
        return [each.take_delta().outputs[0].finish_reason for each in (stuck, other)]

    assert asyncio.run(asyncio.wait_for(scenario(), 60)) == ["abort", "length"]


def test_ctrl_c_at_any_line_of_a_step_leaves_the_replicas_usable(pair, llm):
    prompts = random_prompts(20, 30)
    expected = answers(llm.generate(prompts, greedy(2)))
    interrupted_at = set()

    def interrupt_at_a_new_line(frame, event, argument):
        if frame.f_globals["__name__"] != ReplicatedEngine.__module__:
            return None
        if event == "line" and frame.f_lineno not in interrupted_at:
            interrupted_at.add(frame.f_lineno)
            raise KeyboardInterrupt  # which also ends the tracing
        return interrupt_at_a_new_line

    lines = -1
    while lines < len(interrupted_at):
        lines = len(interrupted_at)
        sys.settrace(interrupt_at_a_new_line)
        with suppress(KeyboardInterrupt):
            pair.generate(prompts, greedy(2))
        sys.settrace(None)
        assert answers(pair.generate(prompts, greedy(2))) == expected
    assert lines > 40


def test_embeddings_outlive_a_replica(tiny_bert):
    singles = [LLM(tiny_bert, **OPTIONS) for _ in range(2)]
    texts = [f"the cat {index}" for index in range(20)]
    expected = [each.outputs for each in singles[0].embed(texts)]
    with replicated(singles) as pair:
        pair.slots[0].steps_to_live = 1
        assert [each.outputs for each in pair.embed(texts)] == expected
        wait_until(lambda: loads_of(pair.engine)[0].restarts)


def test_images_outlive_a_replica(tmp_path):
    folder = minicpmv.save_minicpmv(tmp_path)
    singles = [LLM(folder, **OPTIONS, enforce_eager=True) for _ in range(2)]
    prompts = [minicpmv.about(minicpmv.picture(30, 20, seed=seed)) for seed in range(2)]
    expected = answers(singles[0].generate(prompts, greedy(6)))
    with replicated(singles) as pair:
        pair.slots[1].steps_to_live = 3
        assert answers(pair.generate(prompts, greedy(6))) == expected
        wait_until(lambda: loads_of(pair.engine)[1].restarts)
