"""Times the standard workloads on a device, with random weights of a real model's shape and no download."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.params import SamplingParams
from hotshoe.conformance._agreement import generate
from hotshoe.conformance._subject import Subject
from hotshoe.conformance._workloads import WORKLOADS, Job

SHAPE_NAME = "Llama-3.2-1B"
SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}


def benchmark(subject: Subject, shape: Mapping[str, Any] = SHAPE) -> Iterator[tuple[str, float]]:
    """Yield each workload's name and its tokens a second, in the platform's default dtype."""
    clients = max(workload.clients for workload in WORKLOADS.values())
    factory = subject.engine(shape, "generate", max_num_seqs=clients, use_tqdm_on_load=True)
    for workload in WORKLOADS.values():
        # Kernels that compile on first use must not do so on the clock.
        _run(factory, [Job(job.prompt, 2) for job in workload.jobs(0)[: workload.clients]])
        jobs, start = workload.jobs(1), time.perf_counter()
        for together in [jobs] if workload.clients == clients else [[job] for job in jobs]:
            _run(factory, together)
        yield workload.name, workload.counted_tokens(jobs) / (time.perf_counter() - start)


def _run(factory: RequestFactory, jobs: list[Job]) -> None:
    params = [SamplingParams(temperature=0, max_tokens=job.new_tokens, ignore_eos=True) for job in jobs]
    generate(factory, [{"prompt_token_ids": job.prompt} for job in jobs], params)
