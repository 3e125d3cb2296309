"""OpenVINO GenAI's continuous batching as a contestant."""

import itertools
import sys
import time

import numpy as np
import openvino
import openvino_genai

from benchmarks.contestant import Job, serve


def main(folder: str, threads: str) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_seqs, scheduler.max_num_batched_tokens = 1, 16, 512
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def run(jobs: list[Job]) -> list[list[int]]:
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt, _ in jobs]
        configs = [openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True) for _, count in jobs]
        return [list(result.m_generation_ids[0]) for result in pipeline.generate(prompts, configs)]

    request_ids = itertools.count()

    def time_phases(prompt: list[int], new_tokens: int) -> list[float]:
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        handle = pipeline.add_request(next(request_ids), openvino.Tensor(np.array([prompt], np.int64)), config)
        # Each step takes one budget of the prompt, and the last of them gives the first token.
        for _ in range(0, len(prompt), scheduler.max_num_batched_tokens):
            pipeline.step()
        first = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        end = time.perf_counter()
        if len(handle.read_all()[0].generated_ids) != new_tokens:
            raise SystemExit("OpenVINO generated another number of tokens than it was asked for")
        return [first - start, end - first]

    def save_logits(passages: list[list[int]], path: str) -> None:
        request = (
            openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU", properties).create_infer_request()
        )
        rows = []
        for passage in passages:
            ids = np.array([passage], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
            request.reset_state()
            rows.append(request.infer({**inputs, "position_ids": np.arange(len(passage))[None]})["logits"][0].copy())
        np.save(path, rows)

    # Its scheduler seats 16 at a time, which is the number of clients wherever there are several.
    serve(
        generate=lambda jobs, clients: run(jobs) if clients > 1 else [run([job])[0] for job in jobs],
        time_phases=time_phases,
        save_logits=save_logits,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
