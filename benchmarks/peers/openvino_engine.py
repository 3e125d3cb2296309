"""OpenVINO GenAI's continuous batching as a contestant."""

import sys

import numpy as np
import openvino
import openvino_genai

from benchmarks.contestant import Job, serve


def main(folder: str, precision: str, threads: str) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_seqs, scheduler.max_num_batched_tokens = 1, 16, 512
    hint = {} if precision == "default" else {"INFERENCE_PRECISION_HINT": precision}
    properties = {"INFERENCE_NUM_THREADS": int(threads), **hint}
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def run(jobs: list[Job]) -> list[list[int]]:
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt, _ in jobs]
        configs = [openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True) for _, count in jobs]
        return [list(result.m_generation_ids[0]) for result in pipeline.generate(prompts, configs)]

    # Its scheduler seats 16 at a time, which is the number of clients wherever there are several.
    serve(generate=lambda jobs, clients: run(jobs) if clients > 1 else [run([job])[0] for job in jobs])


if __name__ == "__main__":
    main(*sys.argv[1:])
