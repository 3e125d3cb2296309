"""Replicas in real processes: behind a server on the CPU, and with tensor parallelism on a simulated device."""

import json
import os
from types import SimpleNamespace

import psutil
import pytest

from hotshoe import LLM, ConfigurationError, InsufficientMemoryError
from hotshoe.engine.load import loads_of
from tests.engine.parallel.processes import is_gone, wait_until, workers_behind
from tests.server.process import Server, eventually
from tests.support import checkpoints
from tests.support.reference import assert_matches_reference, greedy, random_prompts, tokens


@pytest.mark.slow
def test_a_server_loses_no_stream_when_a_replica_is_killed(tmp_path):
    model = checkpoints.save_llama(tmp_path / "model", max_position_embeddings=2048)
    prompts = random_prompts(9, 9)
    expected = tokens(LLM(model, device="cpu", dtype="float32").generate(prompts, greedy(1500, logprobs=None)))
    flags = ("-dp", 2, "--device", "cpu", "--dtype", "float32", "--served-model-name", "m")
    with Server(tmp_path, model, *flags) as server:
        workers = psutil.Process(server.ready().process.pid).children()
        assert len(workers) == 2
        if len(os.sched_getaffinity(0)) > 1:
            assert not set(workers[0].cpu_affinity()) & set(workers[1].cpu_affinity())

        def per_replica(name):
            return [server.metric(name, "m", engine=str(index)) for index in range(2)]

        body = {"max_tokens": 1500, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        stream = server.events("/v1/completions", prompt=[each["prompt_token_ids"] for each in prompts], **body)
        received = [[], []]
        killed = False
        for event in stream:
            for choice in event["choices"]:
                received[choice["index"]] += choice["token_ids"]
            if all(received) and not killed:
                workers[1].kill()
                killed = True
        assert [[each] for each in received] == expected
        assert per_replica("hotshoe:replica_requests_total") == [2, 0]
        assert server.http.get("/health").status_code == 200

        eventually(lambda: per_replica("hotshoe:replica_restarts_total") == [0, 1])
        eventually(lambda: per_replica("hotshoe:replica_up") == [1, 1])
        server.ask("/v1/completions", prompt=["a cat", "a dog"], max_tokens=4)
        assert per_replica("hotshoe:replica_requests_total") == [3, 1]
        assert per_replica("vllm:num_requests_running") == [0, 0]

        workers = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: all(map(is_gone, workers)))
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.usefixtures("rigged_devices")
def test_replicas_of_two_ranks_outlive_a_rank_that_hangs(tiny_llama):
    options = {"device": "rigged:2", "dtype": "float32", "tensor_parallel_size": 2, "data_parallel_size": 2}
    llm = LLM(tiny_llama, **options)
    engine = llm._factory.runtime.engine
    executors = [route.engine._executor for route in engine.routes]
    devices = [[each.device for each in executor._workers.processes.placements] for executor in executors]
    assert devices == [["rigged:2", "rigged:3"], ["rigged:4", "rigged:5"]]
    workers = [worker for executor in executors for worker in workers_behind(executor)]

    prompts = random_prompts(20, 20)
    params = greedy(6)
    for result in llm.generate(prompts, params):
        assert_matches_reference(tiny_llama, result)
    assert [load.finished_requests for load in loads_of(engine)] == [1, 1]

    executors[1]._args.step_timeout = 1
    workers[3].suspend()
    for result in llm.generate(prompts, params):
        assert_matches_reference(tiny_llama, result)
    assert [load.finished_requests for load in loads_of(engine)] == [3, 1]

    del llm, engine
    wait_until(lambda: all(map(is_gone, workers)))


def test_one_process_cannot_hold_replicas(tiny_llama):
    with pytest.raises(ConfigurationError, match="cannot have 2 replicas"):
        LLM(tiny_llama, data_parallel_size=2, distributed_executor_backend="uni")


def test_more_workers_than_the_host_can_hold_are_refused_before_any_starts(tiny_llama, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 << 20))
    with pytest.raises(InsufficientMemoryError, match=r"3 workers need .* lower data_parallel_size"):
        LLM(tiny_llama, device="cpu", data_parallel_size=3)


def test_the_plan_divides_a_hosts_memory_among_replicas(hotshoe, tiny_llama):
    alone, shared = (json.loads(hotshoe("plan", tiny_llama, "--json", "-dp", count).out) for count in (1, 4))
    assert (shared["data_parallel_size"], shared["device_memory"]) == (4, alone["device_memory"] // 4)
    assert "each of 4 replicas" in hotshoe("plan", tiny_llama, "-dp", 4).out
