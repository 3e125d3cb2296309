"""The image encoder runs on a device that is not the host, through the same ops."""

import pytest

from hotshoe import LLM
from hotshoe.conformance import simulate
from hotshoe.plugin import StepSize
from tests.support import vision
from tests.support.minicpmv import about, picture, save_minicpmv_int4
from tests.support.reference import greedy

simulator = simulate()


def test_minicpm_v_int4_answers_as_the_reference_does_within_its_plan_and_without_waiting(tmp_path):
    reference, images = save_minicpmv_int4(tmp_path / "int4"), [picture(230, 150), picture(400, 2)]
    llm = LLM(tmp_path / "int4", device="sim", dtype="float32", max_num_batched_tokens=32)
    (feeder,) = llm._factory.runtime.engine._executor._feeders
    costs = []
    feed = feeder.feed

    def watched(step):
        syncs, simulator.peak = simulator.syncs, (before := simulator.allocated)
        feed(step)
        costs.append((simulator.peak - before, simulator.syncs - syncs))

    feeder.feed = watched
    reference.check(llm.generate(about(*images), greedy(4))[0], images)
    peaks, syncs = zip(*costs, strict=True)
    assert 0 < max(peaks) <= feeder.workspace_bytes(StepSize(tokens=32, sequences=1, context=1))
    assert set(syncs) == {0}


@pytest.mark.parametrize("name", sorted(vision.FAMILIES.keys() - {"qwen2_vl", "llava"}))
def test_a_transformers_tower_answers_as_it_does_there_within_its_plan(tmp_path, name):
    reference = vision.Reference(tmp_path, name)
    llm = vision.load(tmp_path, device="sim")
    feeder = llm._factory.runtime.engine._executor._feeders[0]
    peaks = []
    feed = feeder.feed

    def watched(step):
        simulator.peak = before = simulator.allocated
        feed(step)
        peaks.append(simulator.peak - before)

    feeder.feed = watched
    messages = vision.ask("the", picture(230, 200), "cat")
    assert reference.largest_error(messages, llm.chat(messages, vision.every_logprob(max_tokens=2))[0]) < 1e-3
    assert 0 < max(peaks) <= feeder.workspace_bytes(llm._factory.runtime.plan.size)
