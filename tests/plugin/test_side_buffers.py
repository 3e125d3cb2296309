"""New per-step data comes in side buffers, since `Batch` cannot grow."""

from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from hotshoe import LLM, EngineError
from hotshoe.conformance import run_checks
from hotshoe.plugin import Batch
from hotshoe.portable import PortableGenerationRunner
from hotshoe_cpu._recording import inputs_of
from tests.support import mechanisms
from tests.support.platforms import HostPlatform
from tests.support.reference import assert_matches_reference, greedy, random_prompts

OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4, **mechanisms.SIDE_BUFFERED}


@pytest.fixture(autouse=True)
def models(install_plugin):
    install_plugin("hotshoe-mechanisms", mechanisms.PLUGIN)


def check_generation(llm, model):
    for result in llm.generate(random_prompts(3, 70, 14), [greedy(count) for count in (12, 3, 7)]):
        assert_matches_reference(model, result)


def test_batch_is_frozen():
    why = "released runners copy these fields by name into their graphs, and would drop another; use a SideBuffer"
    assert Batch._fields == ("token_ids", "positions", "attention", "cache", "token_types"), why


def test_the_cpus_replay_cannot_drop_a_field_in_silence():
    grown = namedtuple("Grown", (*Batch._fields, "adapters"))(*[torch.zeros(1)] * 6)
    with pytest.raises(ValueError, match="too many values"):
        inputs_of(grown)


@pytest.mark.parametrize("budget", [32, 4])
def test_it_survives_the_cpus_replay(tiny_llama, budget):
    llm = LLM(tiny_llama, device="cpu", **{**OPTIONS, "max_num_batched_tokens": budget})
    assert llm._factory.runtime.engine._executor._runner.model.segments > 0
    check_generation(llm, tiny_llama)


def test_it_works_when_pooling(tiny_llama):
    prompts = random_prompts(3, 30, 14)
    options = {"convert": "embed", "dtype": "float32"}
    assert LLM(tiny_llama, **options, **mechanisms.SIDE_BUFFERED).embed(prompts) == LLM(tiny_llama, **options).embed(
        prompts
    )


def test_it_survives_the_padding_of_a_runner_that_knows_nothing_of_it(tiny_llama, on_platform, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/acme")
    from hotshoe_acme.platform import AcmePlatform

    check_generation(on_platform(AcmePlatform, tiny_llama, **OPTIONS), tiny_llama)


def test_it_is_there_for_the_step_that_measures_memory(tiny_llama, on_platform):
    class Measuring(HostPlatform):
        def peak_bytes(self, work):
            work()
            return 0

    check_generation(on_platform(Measuring, tiny_llama, **OPTIONS), tiny_llama)


def test_rows_past_the_step_hold_padding(tiny_llama, on_platform):
    llm = on_platform(HostPlatform, tiny_llama, **OPTIONS)
    llm.generate(random_prompts(20), greedy(2))
    rows = llm._factory.runtime.engine._executor.model.axes(torch.empty(100))
    assert rows.tolist() == [[25, 50]] + [[0, 0]] * 99


def test_a_fill_of_the_wrong_shape_is_not_broadcast(tiny_llama, on_platform):
    llm = on_platform(HostPlatform, tiny_llama, **OPTIONS)
    llm._factory.runtime.engine._executor.model.axes._fill = lambda step: np.zeros(2)
    with pytest.raises(EngineError, match=r"rows of shape \(2,\), but its fill gave \(2,\)"):
        llm.generate(random_prompts(5), greedy(1))


class SplittingRunner(PortableGenerationRunner):
    """Runs each sequence by itself, so rows are not where the core put them."""

    def submit(self, step):
        hidden = []
        for index, end in enumerate(np.cumsum(step.query_lens)):
            rows, own = slice(end - step.query_lens[index], end), slice(index, index + 1)
            by_row = {name: getattr(step, name)[rows] for name in ("token_ids", "positions", "slots")}
            by_sequence = {name: getattr(step, name)[own] for name in ("query_lens", "context_lens", "block_tables")}
            hidden.append(self.model(self.prepare(replace(step, **by_row, **by_sequence))))
        return self.sample(torch.cat(hidden), step)


class Splitting(HostPlatform):
    def generation_runner(self, setup):
        return SplittingRunner(setup)


def test_a_runner_that_splits_steps_never_reads_other_rows(tiny_llama, on_platform, as_test_device, caplog):
    # The step fails, and its requests are retried alone, which leaves nothing to split.
    for result in on_platform(Splitting, tiny_llama, **OPTIONS).generate(random_prompts(5, 9), greedy(2)):
        assert_matches_reference(tiny_llama, result)
    assert "must run a step whole" in caplog.text
    (failure,) = run_checks(as_test_device(Splitting), only="engine/side-buffers/generate").failures
    assert "must run a step whole" in failure.detail
