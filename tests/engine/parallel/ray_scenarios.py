"""Run by test_ray.py as the first process of its own network and process namespaces, which have no way out.

Whatever Ray starts therefore ends with it.
"""

import asyncio
import contextlib
import multiprocessing
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hotshoe import LLM, AsyncLLM, DeviceError, EngineError
from hotshoe.engine.load import loads_of
from tests.engine.parallel.agreement import assert_same_logprobs
from tests.engine.parallel.processes import SECONDS_TO_NOTICE, is_gone, listening_addresses, wait_until
from tests.support.reference import greedy, random_prompts

ARP = 0x0806
HEAD, SECOND = "10.77.0.1", "10.77.0.2"
PROMPTS, PARAMS = random_prompts(30, 7), greedy(prompt_logprobs=1)
ON_RAY = {"device": "cpu", "dtype": "float32", "tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
REPLICAS_ON_RAY = {**ON_RAY, "tensor_parallel_size": 1, "data_parallel_size": 2}
# The `ray` command. Even when told its address, it would look up the route to a public name server to find it.
RAY_AT = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda *_: "{}"
main()
"""


def ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def assert_close(results, model):
    assert_same_logprobs(results, LLM(model, device="cpu", dtype="float32").generate(PROMPTS, PARAMS))


async def last_of(stream):
    return [each async for each in stream][-1]


def actors_of(llm):
    return llm._factory.runtime.engine._executor._workers.processes._placed


def actor_of(engine, replica):
    (actor,) = engine.routes[replica].engine._executor._workers.processes._placed
    return actor


def two_nodes(model, folder):
    second = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    wait_until(lambda: Path(f"/proc/{second.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
    inside = ["nsenter", "--net", f"--target={second.pid}"]
    ip(f"link add name near type veth peer name far netns {second.pid}", f"addr add {HEAD}/24 dev near")
    ip("link set near up")
    ip("link set lo up", f"addr add {SECOND}/24 dev far", "link set far up", inside=inside)

    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head would ask for cloud metadata
    os.environ.update(
        RAY_AUTH_TOKEN=secrets.token_hex(), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_enable_worker_prestart="0"
    )
    common = ["start", "--num-cpus=1", "--disable-usage-stats", "--object-store-memory=80000000"]
    for prefix, address, role in (
        ([], HEAD, ["--head", "--include-dashboard=false"]),
        (inside, SECOND, [f"--address={HEAD}:6379"]),
    ):
        command = [
            *prefix,
            sys.executable,
            "-c",
            RAY_AT.format(address),
            *common,
            *role,
            f"--node-ip-address={address}",
        ]
        if subprocess.run(command, check=False, env={**os.environ, "HOME": str(folder)}).returncode:
            sys.exit(os.EX_TEMPFAIL)

    async def lose_the_second_rank(lose, *, compare):
        async with AsyncLLM(model, **ON_RAY) as llm:
            actors = actors_of(llm)
            assert [actor.host for actor in actors] == [HEAD, SECOND]
            processes = [psutil.Process(actor.pid) for actor in actors]
            if compare:
                assert_close([await last_of(llm.generate(prompt, PARAMS)) for prompt in PROMPTS], model)
            stream = llm.generate(PROMPTS[0], greedy(400))
            await anext(stream)
            lose(processes[1])
            with pytest.raises(EngineError, match=f"rank 1 has died: its Ray actor, process .* on {SECOND}"):
                await asyncio.wait_for(last_of(stream), SECONDS_TO_NOTICE)
            wait_until(lambda: all(map(is_gone, processes)))

    def cut_the_link(process):
        process.suspend()  # or the text might be finished before a busy host has run `ip`
        ip("link set far down", inside=inside)
        process.resume()

    with LLM(model, **REPLICAS_ON_RAY) as llm:
        assert_close(llm.generate(PROMPTS, PARAMS), model)
        engine = llm._factory.runtime.engine
        assert {actor_of(engine, replica).host for replica in range(2)} == {HEAD, SECOND}
        assert [load.finished_requests for load in loads_of(engine)] == [1, 1]

    # The first engine finds the cluster as `ray start` left it, and the second gets the cores that the first had.
    asyncio.run(lose_the_second_rank(psutil.Process.kill, compare=True))
    os.environ["RAY_ADDRESS"] = f"{HEAD}:6379"
    asyncio.run(lose_the_second_rank(cut_the_link, compare=False))


def replicas(model, folder):
    with LLM(model, **REPLICAS_ON_RAY) as llm:
        engine = llm._factory.runtime.engine
        assert listening_addresses(psutil.process_iter()) == {"127.0.0.1"}
        os.kill(actor_of(engine, 1).pid, signal.SIGKILL)
        assert_close(llm.generate(PROMPTS, PARAMS), model)
        wait_until(lambda: loads_of(engine)[1].restarts, 200)
        assert_close(llm.generate(PROMPTS, PARAMS), model)
        assert loads_of(engine)[1].finished_requests == 1
    wait_until(lambda: all(is_gone(each) for each in psutil.process_iter() if each.pid != os.getpid()), 120)


def private_cluster(model, folder):
    # A host with an address and a default route, both of which lead to a wire that this process watches.
    ip("link add name wire type veth peer name tap", f"addr add {HEAD}/24 dev wire", "link set wire up")
    ip("link set tap up", f"route add default via {SECOND}")
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ARP))  # no packet leaves before one of these
    tap.bind(("tap", 0))

    def engine():
        handler = signal.getsignal(signal.SIGTERM)
        llm = LLM(model, **ON_RAY)
        assert_close(llm.generate(PROMPTS, PARAMS), model)
        assert listening_addresses(psutil.process_iter()) == {"127.0.0.1"}
        assert signal.getsignal(signal.SIGTERM) == handler
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=engine)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    wait_until(lambda: all(is_gone(each) for each in psutil.process_iter() if each.pid != os.getpid()), 120)
    assert not select.select([tap], [], [], 0)[0]

    with contextlib.suppress(OSError):
        socket.create_connection((SECOND, 1), timeout=0.1)
    assert select.select([tap], [], [], 10)[0]  # so the tap does see what leaves

    os.environ["RAY_ADDRESS"] = "127.0.0.1:1"
    with pytest.raises(DeviceError, match=r"no Ray cluster answers at 127\.0\.0\.1:1"):
        LLM(model, **ON_RAY)


if __name__ == "__main__":
    ip("link set lo up")
    globals()[sys.argv[1]](sys.argv[2], Path(os.environ["RAY_TMPDIR"]))
