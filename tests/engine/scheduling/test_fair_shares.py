"""A small call waits a few short steps beside a large one. Everything is counted in steps and tokens."""

import numpy as np
import pytest

from hotshoe.engine.pooling.task import PoolingHandler, PoolingRequest
from hotshoe.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from hotshoe.engine.scheduling.sequence import TokenSequence
from hotshoe.engine.scheduling.share import Share
from hotshoe.plugin import PoolingResult, SchedulingLimits


class Engine:
    def __init__(self, sequences=128, blocks=100_000, **limits):
        self.scheduler = Scheduler(
            SchedulerConfig(
                step_tokens=512, sequences=sequences, blocks=blocks, block_size=16, limits=SchedulingLimits(**limits)
            )
        )
        self.prompts = 0

    def call(self, count, prompt_tokens, new_tokens, **share):
        share = Share(**share)
        sequences = []
        for _ in range(count):
            self.prompts += 1
            sequence = TokenSequence([self.prompts] * prompt_tokens, prompt_tokens + new_tokens)
            sequence.share = share
            self.scheduler.add(sequence)
            sequences.append(sequence)
        return sequences

    def step(self):
        chunks = self.scheduler.schedule()
        for chunk in chunks:
            if chunk.sample is not None:
                self.scheduler.confirm(chunk)
                chunk.sequence.tokens.append(0)
                if len(chunk.sequence.tokens) == chunk.sequence.max_length:
                    self.scheduler.remove(chunk.sequence)
        return [chunk.sequence for chunk in chunks]

    def run(self, steps):
        return [self.step() for _ in range(steps)]

    def finish(self, sequences):
        """Return each step's members."""
        steps = []
        while any(len(each.tokens) < each.max_length for each in sequences):
            steps.append(self.step())
        return steps


@pytest.mark.parametrize("small_count", [1, 4])
def test_a_small_call_takes_seats_from_a_wide_one_and_its_steps_are_short(small_count):
    engine = Engine()
    wide = engine.call(256, 4, 1000)
    assert len(engine.run(3)[-1]) == 128
    steps = engine.finish(engine.call(small_count, 4, 10))
    assert len(steps) == 10 + small_count - 1  # it gains a seat in each step
    assert max(map(len, steps)) == 16 + small_count
    assert all(wide[0] in members for members in steps)
    assert engine.scheduler.preemptions == small_count
    assert len(engine.step()) == 128


def test_a_small_call_takes_blocks_from_one_that_fills_the_cache():
    engine = Engine(blocks=40)
    large = engine.call(20, 150, 9)
    engine.run(3)
    assert engine.scheduler.pool.available == 0
    steps = engine.finish(engine.call(1, 20, 4))
    assert len(steps) == 4
    assert all(large[0] in members for members in steps)


@pytest.mark.parametrize("limits", [{}, {"prompts_per_step": 1}, {"mixed_steps": False}])
def test_a_short_prompt_overtakes_a_long_one_which_still_advances(limits):
    engine = Engine(**limits)
    long = engine.call(1, 20 * 512, 1)
    engine.run(2)
    assert len(engine.finish(engine.call(1, 10, 1))) == 1
    for _ in range(2 * 19):
        engine.call(1, 100, 1)
        engine.step()
    assert not engine.finish(long)


def test_costly_samples_are_held_back_only_beside_a_cheaper_call():
    engine = Engine()
    engine.call(8, 4, 100, weight=21)
    assert len(engine.step()) == 8
    assert [len(members) for members in engine.finish(engine.call(1, 4, 3))] == [2, 2, 2]


def test_equal_calls_fill_every_step_in_order_of_arrival_and_preempt_nobody():
    engine = Engine(sequences=4)
    sequences = [engine.call(1, 200 if index % 2 else 3, 5)[0] for index in range(12)]
    steps = engine.finish(sequences)
    assert list(dict.fromkeys(each for members in steps for each in members)) == sequences
    assert [len(members) for members in steps] == [4] * 15
    assert engine.scheduler.preemptions == 0


def test_a_brief_call_borrows_a_seat_from_calls_of_one_sequence_however_many_wait():
    engine = Engine(sequences=4)
    long = [engine.call(1, 40, 500)[0] for _ in range(200)]
    engine.run(3)
    (open_ended,) = engine.call(1, 4, 500)
    (brief,) = engine.call(1, 4, 8)
    assert [set(members) for members in engine.finish([brief])] == [{*long[:3], brief}] * 8
    (resumed,) = [chunk for chunk in engine.scheduler.schedule() if chunk.sequence is long[3]]
    assert (resumed.start, resumed.end, open_ended.cached_tokens) == (32, 43, None)


def test_brief_calls_without_end_keep_only_a_few_seats_from_the_others():
    engine = Engine(sequences=16)
    long = {engine.call(1, 4, 500)[0] for _ in range(16)}
    engine.run(2)
    for _ in range(100):
        engine.call(1, 4, 5)
    assert {(len(members), len(long.intersection(members))) for members in engine.run(50)} == {(16, 14)}


def test_two_wide_calls_come_to_share_the_seats_and_leave_none_empty():
    engine = Engine()
    first = engine.call(1000, 2, 4)
    engine.step()
    engine.call(1000, 2, 4)
    members = engine.run(12)[-1]
    assert (len(members), len(set(members) & set(first))) == (128, 64)


def test_a_better_priority_takes_a_seat_and_a_worse_one_waits():
    engine = Engine(sequences=2)
    first, second = (engine.call(1, 4, 10)[0] for _ in range(2))
    engine.step()
    (late,) = engine.call(1, 4, 1, priority=1)
    (urgent,) = engine.call(1, 4, 2, priority=-1)
    assert [set(members) for members in engine.run(3)] == [{first, urgent}, {first, urgent}, {first, second}]
    assert late.cached_tokens is None


@pytest.mark.parametrize("text_tokens", [60, 600])
def test_one_text_is_embedded_between_the_steps_of_many(text_tokens):
    handler = PoolingHandler(512, 128, SchedulingLimits())

    def call(count, tokens):
        fields = {"request_id": "", "token_ids": [1] * tokens, "token_types": [0] * tokens, "skipped": 0}
        share = Share()
        requests = [PoolingRequest(**fields, finalise=np.copy, vector=np.zeros(1), share=share) for _ in range(count)]
        for request in requests:
            handler.add(request)
        return requests

    def step():
        work = handler.next_work(in_flight=False)
        return handler.update(work, PoolingResult(vectors=np.zeros((len(work.members), 1), np.float32)))

    many = call(128, text_tokens)
    per_step = max(1, 512 // text_tokens)
    assert step() == many[:per_step]
    one = call(1, 5)
    assert step() == one
    another = call(1, 5)
    assert step() == many[per_step : 2 * per_step]
    assert step() == another


def test_later_inputs_of_a_call_fill_the_room_that_a_long_one_leaves():
    handler = PoolingHandler(100, 128, SchedulingLimits())
    for length in (60, 70, 50, 30, 10, 50):
        fields = {"request_id": "", "token_ids": [1] * length, "token_types": [0] * length, "skipped": 0}
        handler.add(PoolingRequest(**fields, finalise=np.copy, vector=np.zeros(1)))
    steps = [handler.next_work(in_flight=True).step.query_lens.tolist() for _ in range(3)]
    assert steps == [[60, 30, 10], [70], [50, 50]]
