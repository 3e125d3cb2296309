"""Ranks that throw, disagree, hang or die, and engines that end abruptly. The devices are simulated."""

import asyncio
import os
import signal
import subprocess
import sys
from dataclasses import replace
from multiprocessing import Pipe
from types import SimpleNamespace

import psutil
import pytest

from hotshoe import LLM, AsyncLLM, ConfigurationError, EngineError
from hotshoe.engine.parallel import local
from hotshoe.engine.parallel.worker_group import WorkerGroup
from tests.engine.parallel import rigged
from tests.engine.parallel.processes import SECONDS_TO_NOTICE, is_gone, listening_addresses, wait_until, workers_of
from tests.support.reference import answers, assert_all_blocks_returned, greedy, random_prompts, tokens

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rigged_devices")]

HEALTHY = random_prompts(20, 40)
PARAMS = greedy(8, allowed_token_ids=range(3, 200))


def cued(cue):
    return {"prompt_token_ids": [7, 8, cue, 9]}


@pytest.fixture(scope="module")
def engines():
    started = []
    yield started
    for llm in started:
        llm.close()


@pytest.fixture
def pair(engines, tiny_llama):
    """Tests share it until one of them ends it."""
    if not engines or engines[-1]._factory.runtime.engine.failure():
        engines.append(LLM(tiny_llama, device="rigged", dtype="float32", tensor_parallel_size=2))
    return engines[-1]


@pytest.fixture(scope="module")
def expected(llm):
    return tokens(llm.generate(HEALTHY, PARAMS))


def test_all_ranks_go_on_from_the_first_ones_tokens(pair, expected):
    assert tokens(pair.generate(HEALTHY, PARAMS)) == expected


def test_all_ranks_follow_the_plan_of_the_tightest(pair):
    plan = pair._factory.runtime.plan
    assert plan.budget == int(0.92 * min(rigged.MEMORY))
    assert 0 <= plan.budget - plan.total < plan.block_bytes


def test_only_the_collectives_listen_and_only_on_loopback(pair):
    assert listening_addresses(workers_of(pair)) == {"127.0.0.1"}


def test_logits_that_one_rank_finds_not_finite_fail_the_request(pair):
    with pytest.raises(EngineError, match="NaN or infinite"):
        pair.generate(cued(rigged.ONE_SEES_NAN), PARAMS)


@pytest.mark.parametrize("cue", [rigged.ALL_THROW, rigged.ONE_THROWS_LATE])
def test_a_step_that_throws_fails_only_the_guilty_request(pair, expected, cue, monkeypatch):
    monkeypatch.setattr("hotshoe.engine.parallel.executor._SETTLING_SECONDS", 120)
    before = workers_of(pair)
    first, failed, second = pair.generate([HEALTHY[0], cued(cue), HEALTHY[1]], PARAMS)
    assert "RuntimeError: bad kernel launch" in failed.error
    assert tokens([first, second]) == expected
    assert workers_of(pair) == before
    assert_all_blocks_returned(pair)


def test_ranks_left_waiting_in_a_collective_are_replaced(pair, expected, monkeypatch):
    monkeypatch.setattr("hotshoe.engine.parallel.executor._SETTLING_SECONDS", 0.5)
    pair.generate(HEALTHY, PARAMS)  # fills a prefix cache that the new ranks will not have
    before = workers_of(pair)
    with pytest.raises(EngineError, match="on rank 1, RuntimeError: bad kernel launch"):
        pair.generate(cued(rigged.ONE_THROWS_EARLY), PARAMS)
    assert all(map(is_gone, before))
    assert tokens(pair.generate(HEALTHY, PARAMS)) == expected


def test_ctrl_c_at_any_line_leaves_the_ranks_in_step(pair):
    short, params = random_prompts(5, 9), greedy(3, allowed_token_ids=range(3, 200))
    right = answers(pair.generate(short, params))
    for worker in workers_of(pair):
        worker.send_signal(signal.SIGINT)

    def interrupted_after(lines):
        def trace(frame, event, argument):
            nonlocal lines
            if "hotshoe/engine/parallel" not in frame.f_code.co_filename:
                return None
            lines -= event == "line"
            if lines == 0:
                raise KeyboardInterrupt
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            pair.generate(short, params)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
        return False

    interruptions = 0
    while interrupted_after(1 + 5 * interruptions):
        interruptions += 1
        assert answers(pair.generate(short, params)) == right
    assert interruptions > 20


def test_a_worker_that_hangs_ends_the_engine_after_the_step_timeout(pair):
    workers, executor = workers_of(pair), pair._factory.runtime.engine._executor
    executor._args = replace(executor._args, step_timeout=1)
    for prompt in (cued(rigged.ONE_HANGS), HEALTHY[0]):
        with pytest.raises(EngineError, match="has hung: ranks 0, 1 did not finish a step within step_timeout=1 s"):
            pair.generate(prompt, PARAMS)
    assert all(map(is_gone, workers))


def test_a_worker_killed_in_mid_generation_fails_every_request(tiny_llama):
    async def main():
        async with AsyncLLM(tiny_llama, device="cpu", tensor_parallel_size=2) as llm:
            workers = workers_of(llm)
            streams = [llm.generate(prompt, greedy(400)) for prompt in HEALTHY]
            await asyncio.gather(*map(anext, streams))
            workers[1].kill()

            async def drain(stream):
                with pytest.raises(EngineError, match=rf"rank 1 has died: process {workers[1].pid}.* signal 9"):
                    async for _ in stream:
                        pass

            await asyncio.wait_for(asyncio.gather(*map(drain, streams)), SECONDS_TO_NOTICE)
            await drain(llm.generate("the", greedy()))
            wait_until(lambda: is_gone(workers[0]))

    asyncio.run(main())


def test_a_script_needs_no_main_guard_and_its_death_leaves_no_worker(tiny_llama, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys, hotshoe\n"
        "llm = hotshoe.LLM(sys.argv[1], device='cpu', distributed_executor_backend='mp')\n"
        "print(llm.generate('the', hotshoe.SamplingParams(max_tokens=1))[0].finished, flush=True)\n"
        "input()\n"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, script, tiny_llama], **options) as engine:
        assert engine.stdout.readline() == b"True\n"
        (worker,) = psutil.Process(engine.pid).children(recursive=True)
        if sys.platform == "linux":
            worker.suspend()  # so that it cannot notice anything for itself
        engine.kill()
    wait_until(lambda: is_gone(worker))


def test_a_process_that_is_bound_to_one_device_gets_a_worker_for_another(tiny_llama, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("hotshoe.engine.startup.launch._bindings", {})
    here, elsewhere, also_here = (LLM(tiny_llama, device=f"bound:{i}", dtype="float32") for i in (3, 5, 3))
    assert all(hasattr(each._factory.runtime.engine._executor, "model") for each in (here, also_here))
    assert elsewhere._factory.runtime.plan.budget == int(0.92 * (21 << 20))
    assert tokens(elsewhere.generate(HEALTHY, PARAMS)) == expected

    (worker,) = workers_of(elsewhere)
    del elsewhere
    assert is_gone(worker)


def test_a_reply_that_cannot_be_read_ends_the_engine():
    ours, theirs = Pipe()
    workers = WorkerGroup(SimpleNamespace(connections=[ours], end=lambda: None))
    theirs.send_bytes(b"cno_such_module\nReport\n.")
    with pytest.raises(EngineError, match=r"from rank 0 could not be read: .*no_such_module"):
        workers.call("build", seconds=SECONDS_TO_NOTICE)


class StartedError(BaseException):
    pass


@pytest.fixture
def no_processes(monkeypatch):
    def refuse(devices, environment):
        raise StartedError(devices)

    monkeypatch.setattr(local, "LocalProcesses", refuse)


def test_ranks_count_up_from_the_users_index_and_the_engine_opens_no_device(tiny_llama, no_processes):
    with pytest.raises(StartedError, match=r"\['bound:4', 'bound:5'\]"):
        LLM(tiny_llama, device="bound:4", tensor_parallel_size=2)
    assert "BOUND_TO" not in os.environ


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4}, "=4 does not divide the model's 6 attention heads. The sizes .*: 1, 2$"),
        ({"tensor_parallel_size": 3}, "=3 does not divide the model's 2 key-value heads. The sizes .*: 1, 2$"),
        ({"tensor_parallel_size": 6}, "=6 does not divide the model's 70 .*: 1, 2$"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "uni"}, "'uni' is one process"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"device": "cpu:1", "distributed_executor_backend": "ray"}, "Ray chooses the devices"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(tiny_llama, no_processes, options, message):
    with pytest.raises(ConfigurationError, match=message):
        LLM(tiny_llama, **options)
