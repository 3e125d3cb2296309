"""Run by test_ray.py as the first process of its own network and process namespaces, which have no way out.

Whatever Ray starts therefore ends with it.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from hotshoe import LLM, AsyncLLM, DeviceError, EngineError
from tests.parallel.agreement import assert_same_logprobs
from tests.parallel.processes import SECONDS_TO_NOTICE, is_gone, listening_addresses, wait_until
from tests.support.reference import greedy, random_prompts

HEAD, SECOND = "10.77.0.1", "10.77.0.2"
PROMPTS, PARAMS = random_prompts(30, 7), greedy(prompt_logprobs=1)
ON_RAY = {"device": "cpu", "dtype": "float32", "tensor_parallel_size": 2, "distributed_executor_backend": "ray"}


def ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def assert_close(results, model):
    assert_same_logprobs(results, LLM(model, device="cpu", dtype="float32").generate(PROMPTS, PARAMS))


def actors_of(llm):
    return llm._calls.runtime.engine._executor._crew.processes._placed


def two_nodes(model, folder):
    second = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    wait_until(lambda: Path(f"/proc/{second.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
    inside = ["nsenter", "--net", f"--target={second.pid}"]
    ip(f"link add name near type veth peer name far netns {second.pid}", f"addr add {HEAD}/24 dev near")
    ip("link set near up")
    ip("link set lo up", f"addr add {SECOND}/24 dev far", "link set far up", inside=inside)

    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head would ask for cloud metadata
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=1", "--disable-usage-stats"]
    start += ["--object-store-memory=80000000"]
    for command in (
        [*start, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false"],
        [*inside, *start, f"--address={HEAD}:6379", f"--node-ip-address={SECOND}"],
    ):
        subprocess.run(command, check=True, env={**os.environ, "HOME": str(folder)})

    async def lose_the_second_rank(lose, *, compare):
        async with AsyncLLM(model, **ON_RAY) as llm:
            actors = actors_of(llm)
            assert [actor.host for actor in actors] == [HEAD, SECOND]
            processes = [psutil.Process(actor.pid) for actor in actors]
            if compare:
                assert_close([[each async for each in llm.generate(prompt, PARAMS)][-1] for prompt in PROMPTS], model)
            stream = llm.generate(PROMPTS[0], greedy(400))
            await anext(stream)
            lose(processes[1])

            async def drain():
                async for _ in stream:
                    pass

            with pytest.raises(EngineError, match=f"rank 1 has died: its Ray actor, process .* on {SECOND}"):
                await asyncio.wait_for(drain(), SECONDS_TO_NOTICE)
            wait_until(lambda: all(map(is_gone, processes)))

    # The first engine finds the cluster as `ray start` left it, and the second gets the cores that the first had.
    asyncio.run(lose_the_second_rank(psutil.Process.kill, compare=True))
    os.environ["RAY_ADDRESS"] = f"{HEAD}:6379"
    asyncio.run(lose_the_second_rank(lambda _: ip("link set far down", inside=inside), compare=False))


def private_cluster(model, folder):
    # A host with an address and a default route, both of which lead to a wire that this process watches.
    ip("link add name wire type veth peer name tap", f"addr add {HEAD}/24 dev wire", "link set wire up")
    ip("link set tap up", f"route add default via {SECOND}")
    tap, frames = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x0806)), []  # any packet needs ARP
    tap.bind(("tap", 0))
    threading.Thread(target=lambda: frames.append(tap.recv(100)), daemon=True).start()

    os.environ["RAY_ADDRESS"] = "127.0.0.1:1"
    with pytest.raises(DeviceError, match=r"no Ray cluster answers at 127\.0\.0\.1:1"):
        LLM(model, **ON_RAY)
    del os.environ["RAY_ADDRESS"]

    handler = signal.getsignal(signal.SIGTERM)
    with LLM(model, **ON_RAY) as llm:
        assert_close(llm.generate(PROMPTS, PARAMS), model)
        processes = [each for each in psutil.process_iter() if each.pid != os.getpid()]
        assert listening_addresses(processes) == {"127.0.0.1"}
        assert signal.getsignal(signal.SIGTERM) == handler
    wait_until(lambda: all(map(is_gone, processes)))
    assert not frames

    with contextlib.suppress(OSError):
        socket.create_connection((SECOND, 1), timeout=0.1)
    wait_until(lambda: frames)  # so the tap does see what leaves


if __name__ == "__main__":
    ip("link set lo up")
    globals()[sys.argv[1]](sys.argv[2], Path(os.environ["RAY_TMPDIR"]))
