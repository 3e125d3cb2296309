"""What replicas gain, and what the death of one costs. It needs Linux and two cores.

    python -m benchmarks.replicas speed [--model MODEL] [--quantization int8]
    python -m benchmarks.replicas kill

`speed` compares one engine on one core with two replicas on two. The server and this client are confined to those same
cores each time, and each replica gets the same number of clients and requests. It fails below 1.8 times.

`kill` sends the same requests twice, and the second time kills a replica while they run. It fails if any request fails
or gets other tokens, or if the replica does not come back.
"""

import argparse
import json
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import psutil

from benchmarks.contestant import Job
from benchmarks.hotshoe_server import HotshoeServer

GOAL = 1.8
PATIENCE = 300


def draw_jobs(args: argparse.Namespace, count: int, seed: int) -> list[Job]:
    rng = random.Random(seed)
    return [(rng.choices(range(100, 10_000), k=args.input_len), args.output_len) for _ in range(count)]


def start(args: argparse.Namespace, replicas: int) -> HotshoeServer:
    flags = ["-dp", str(replicas), "--disable-uvicorn-access-log"]
    if args.quantization:
        flags += ["--quantization", args.quantization]
    return HotshoeServer(args.model, 1, *flags)


def metric(server: HotshoeServer, name: str) -> list[float]:
    """Return each replica's value."""
    text = httpx.get(f"{server.url}/metrics", trust_env=False, verify=False).text  # or it loads certificates
    return [float(value) for value in re.findall(rf"^{name}{{.*}} (\S+)$", text, re.MULTILINE)]


def wait_for(server: HotshoeServer, name: str, least: float) -> None:
    deadline = time.monotonic() + PATIENCE
    while min(metric(server, name)) < least:
        if time.monotonic() > deadline:
            sys.exit(f"{name} never reached {least}")
        time.sleep(0.1)


def speed(args: argparse.Namespace) -> None:
    cores = args.cores or sorted(os.sched_getaffinity(0))[:2]
    rates = []
    for replicas in (1, 2):
        os.sched_setaffinity(0, cores[:replicas])  # the clients' threads and the server inherit it
        clients = args.clients * replicas
        with closing(start(args, replicas)) as server:
            server.generate([(prompt[:8], 2) for prompt, _ in draw_jobs(args, clients, seed=0)], clients)
            jobs = draw_jobs(args, args.requests * replicas, seed=1)
            rates.append(len(jobs) * args.output_len / server.generate(jobs, clients).seconds)
    ratio = rates[1] / rates[0]
    print(json.dumps({"one": round(rates[0], 1), "two": round(rates[1], 1), "ratio": round(ratio, 2)}))
    if ratio < GOAL:
        sys.exit(f"two replicas made less than {GOAL} times the output tokens a second of one")


def kill(args: argparse.Namespace) -> None:
    clients = 2 * args.clients
    jobs = draw_jobs(args, 2 * args.requests, seed=1)
    with closing(start(args, 2)) as server, ThreadPoolExecutor(1) as load:
        calm = server.generate(jobs, clients)
        running = load.submit(server.generate, jobs, clients)
        generated = metric(server, "vllm:generation_tokens_total")[0]
        wait_for(server, "vllm:generation_tokens_total", generated + clients * args.output_len // 2)
        wait_for(server, "vllm:num_requests_running", 1)
        at_stake = metric(server, "vllm:num_requests_running")
        psutil.Process(server.process.pid).children()[0].kill()
        killed_at = time.monotonic()
        while not any(metric(server, "hotshoe:replica_restarts_total")) and time.monotonic() < killed_at + PATIENCE:
            time.sleep(0.1)
        restart_seconds = time.monotonic() - killed_at
        disturbed = running.result()  # raises if a request failed
    changed = sum(ours != theirs for ours, theirs in zip(disturbed.result, calm.result, strict=True))
    report = {
        "requests": len(jobs),
        "running_at_the_kill": at_stake,
        "changed_answers": changed,
        "seconds_to_restart": round(restart_seconds, 1),
    }
    print(json.dumps(report))
    if changed or restart_seconds >= PATIENCE:
        sys.exit("answers changed, or the replica did not come back")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("demonstration", choices=("speed", "kill"))
    parser.add_argument("--model", type=Path, default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--cores", type=int, nargs=2, help="two CPUs of different cores; default: the first two")
    parser.add_argument("--clients", type=int, default=8, help="for each replica")
    parser.add_argument("--requests", type=int, default=32, help="for each replica")
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=64)
    args = parser.parse_args()
    {"speed": speed, "kill": kill}[args.demonstration](args)


if __name__ == "__main__":
    main()
