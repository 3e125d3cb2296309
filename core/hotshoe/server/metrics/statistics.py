"""What a model has done, as plain numbers. They change at every step, so each has one writer and takes no lock."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence


class Histogram:
    def __init__(self, description: str, bounds: Sequence[float]) -> None:
        self.description = description
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


def _decades(first: int, last: int, steps: Sequence[float]) -> list[float]:
    return [round(step * 10.0**power, 6) for power in range(first, last + 1) for step in steps]


_TOKEN_SECONDS = _decades(-3, 1, (1, 2.5, 5, 7.5))
_REQUEST_SECONDS = _decades(-2, 3, (1, 2.5, 5, 7.5))
_TOKENS = _decades(0, 5, (1, 2, 5))


class Statistics:
    """Each histogram is exported under its attribute's name."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.prompt_tokens_cached = 0
        self.prefix_cache_queries = 0
        self.admission_rejections = 0
        self.finished = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))

        self.time_to_first_token_seconds = Histogram("From arrival to the first token.", [0.005, *_REQUEST_SECONDS])
        self.inter_token_latency_seconds = Histogram("Between steps that give a request tokens.", _TOKEN_SECONDS)
        self.request_time_per_output_token_seconds = Histogram("A request's mean, after its first.", _TOKEN_SECONDS)
        self.e2e_request_latency_seconds = Histogram("From arrival to the last token.", _REQUEST_SECONDS)
        self.request_queue_time_seconds = Histogram("From admission to being scheduled.", _REQUEST_SECONDS)
        self.request_prefill_time_seconds = Histogram("From being scheduled to the first token.", _REQUEST_SECONDS)
        self.request_decode_time_seconds = Histogram("From the first token to the last.", _REQUEST_SECONDS)
        self.request_inference_time_seconds = Histogram("From being scheduled to the last token.", _REQUEST_SECONDS)
        self.request_prompt_tokens = Histogram("Tokens in a prompt.", _TOKENS)
        self.request_generation_tokens = Histogram("Tokens generated for a prompt.", _TOKENS)
        self.iteration_tokens_total = Histogram("Tokens a step made, and those of prompts it completed.", _TOKENS)
        self.request_params_n = Histogram("Samples asked for.", (1, 2, 5, 10, 20))
        self.request_params_max_tokens = Histogram("The most tokens that a sample was allowed.", _TOKENS)
