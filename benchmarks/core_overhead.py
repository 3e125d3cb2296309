"""What the core costs by itself: `python -m benchmarks.core_overhead`.

The model is replaced by one that answers at once, so the times are those of scheduling, building steps, stopping and
detokenising. They are this thread's processor time, which other programs on the machine disturb least.
"""

import argparse
import gc
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotshoe import LLM, SamplingParams, TokensPrompt
from hotshoe.plugin import GenerationResult, GenerationStep, TokenLogprobs

_CONTEXT = 1 << 15
_NARROW = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": _CONTEXT + 1,
}
_PROMPT_TOKENS = 128
_STEPS = 256
_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}


@dataclass
class _Answer:
    answer: GenerationResult

    def result(self) -> GenerationResult:
        return self.answer


class _IdleModel:
    """Continues every sequence with the tokens of a real text."""

    def __init__(self, text: Sequence[int]) -> None:
        self._text = np.resize(np.array(text, np.int32), 2 * len(text))
        self._finite = np.ones(len(text), np.bool_)
        self._steps = 0

    def submit(self, step: GenerationStep, swaps: object) -> _Answer:
        self._steps += 1
        count, first = len(step.sampling.rows), self._steps % len(self._finite)
        token_ids, logprobs = self._text[first : first + count], None
        if step.sampling.logprobs is not None:
            listed = (token_ids[:, None] + np.arange(1 + step.sampling.logprobs)).astype(np.int32)
            logprobs = TokenLogprobs(token_ids=listed, logprobs=-listed.astype(np.float32), ranks=token_ids)
        return _Answer(GenerationResult(token_ids=token_ids, finite=self._finite[:count], logprobs=logprobs))


def _prompts(count: int, length: int) -> list[TokensPrompt]:
    rows = np.random.default_rng(count).integers(100, 10_000, (count, length)).tolist()
    return [{"prompt_token_ids": row} for row in rows]


def step_microseconds(
    llm: LLM, running: int, *, streams: bool = False, length: int = _PROMPT_TOKENS, **fields: Any
) -> float:
    """Return the mean time of a decode step, in the least disturbed of several stretches."""
    engine, params = llm._factory.runtime.engine, SamplingParams(max_tokens=None, ignore_eos=True, **fields)
    requests = llm._factory.generate(_prompts(running, length), params, None)
    steps, stretches = engine.run(requests), []
    while len(next(steps)) < running:
        pass
    for _ in range(_STEPS // 16):
        start = time.thread_time()
        for _ in range(16):
            next(steps)
            for request in requests if streams else ():
                request.take_delta()
        stretches.append((time.thread_time() - start) / 16)
    steps.close()
    return min(stretches) * 1e6


def call_seconds(llm: LLM, count: int) -> float:
    llm.reset_prefix_cache()
    prompts, start = _prompts(count, 32), time.thread_time()
    llm.generate(prompts, SamplingParams(max_tokens=16, ignore_eos=True), use_tqdm=False)
    return time.thread_time() - start


def peak_mebibytes() -> float:
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, for its tokenizer")
    options: dict[str, Any] = dict(device="cpu", load_format="dummy", hf_overrides=_NARROW, use_tqdm_on_load=False)
    llm = LLM(parser.parse_args().model, max_num_seqs=1024, num_gpu_blocks_override=1 << 16, **options)

    print("Growth of peak memory for one prompt, with a real model of one narrow layer")
    llm.generate(_prompts(1, 1024), SamplingParams(max_tokens=1))
    before = peak_mebibytes()
    for length in (_CONTEXT // 4, _CONTEXT // 2, _CONTEXT):
        llm.reset_prefix_cache()
        llm.generate(_prompts(1, length), SamplingParams(max_tokens=1))
        print(f"  {length:>6} tokens {peak_mebibytes() - before:8.1f} MiB")

    text = llm.get_tokenizer().encode((Path(__file__).parents[1] / "docs" / "python-api.md").read_text())
    llm._factory.runtime.engine._executor = _IdleModel(text)  # type: ignore[attr-defined]
    cases: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0},
        "top-p": {"top_p": 0.9},
        "streamed": {"temperature": 0, "streams": True},
        "stop string": {"temperature": 0, "stop": "\n\nUser:"},
        "5 logprobs": {"temperature": 0, "logprobs": 5},
        "penalties": {"temperature": 0, **_PENALTIES},
    }
    print("Microseconds per step, by running requests\n" + " " * 8 + "".join(f"{name:>13}" for name in cases))
    for running in (1, 16, 64, 256, 1024):
        print(
            f"  {running:>6}" + "".join(f"{step_microseconds(llm, running, **case):13.0f}" for case in cases.values())
        )

    long = step_microseconds(llm, 64, length=4096, temperature=0, **_PENALTIES)
    print(f"Microseconds per step for 64 penalised sequences of 4,096 tokens: {long:.0f}")

    gc.collect()  # the millions of logprobs from above
    # Ten short calls against one long one, since Python's full garbage collections fall in only some of the short.
    for _ in range(3):
        few, many = statistics.mean(call_seconds(llm, 1000) for _ in range(10)), call_seconds(llm, 10_000)
        print(f"One call: {few:.2f} s for 1,000 prompts and {many:.2f} s for 10,000, which is {many / few:.1f} times")


if __name__ == "__main__":
    main()
