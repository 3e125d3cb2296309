"""`hotshoe bench`: the load to send, and the report on how it went."""

import json
import random
import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from hotshoe._types.errors import ConfigurationError, HotshoeError
from hotshoe.cli import options
from hotshoe.cli.bench_targets import ENDPOINTS, InProcess, OverHttp, Timing
from hotshoe.cli.flags import with_flags

# Words that every tokenizer has whole, so that a prompt of N words has about N tokens.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem "
    "hand part place case week company system program question work number night point home water room area money"
)
_PERCENTILES = (50, 90, 99)
_LATENCIES = {
    "time_to_first_token_ms": "time to first token",
    "inter_token_latency_ms": "inter-token latency",
    "request_latency_ms": "request latency",
}
_ENGINE_FLAGS = options.TASK_FLAGS | options.ENGINE_FLAGS | options.GENERATION_FLAGS | options.POOLING_FLAGS


@with_flags(engine=_ENGINE_FLAGS)
def bench(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The model to load or, with --url, to ask for.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Time this OpenAI-compatible server instead.")] = None,
    endpoint: Annotated[str | None, typer.Option(help="With --url: completions, chat or embeddings.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="HOTSHOE_API_KEY", help="With --url: a bearer token.")] = None,
    num_prompts: Annotated[int, typer.Option(min=1, help="How many requests to send.")] = 32,
    max_concurrency: Annotated[int, typer.Option(min=1, max=4096, help="How many are under way at once.")] = 8,
    input_len: Annotated[int, typer.Option(min=1, help="Words in a prompt, each about one token.")] = 128,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens to generate for each.")] = 64,
    as_json: options.AsJson = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Measure throughput and latency, of a model in this process or of a server."""
    target: InProcess | OverHttp
    if url is not None:
        options.refuse_beside_url(engine)
        if endpoint not in (None, *ENDPOINTS):
            raise ConfigurationError(f"--endpoint must be one of {', '.join(ENDPOINTS)}, not {endpoint!r}")
        target = OverHttp(url, endpoint or "completions", model, api_key)
    elif model is None or endpoint is not None:
        raise ConfigurationError("give a MODEL to load, or a --url, which --endpoint needs")
    else:
        target = InProcess(options.load(model, engine))

    # New prompts every time, so that no prefix cache can help.
    warm_up, *prompts = (" ".join(random.choices(_WORDS.split(), k=input_len)) for _ in range(1 + num_prompts))
    target.warm_up(warm_up, min(output_len, 4))
    start = time.perf_counter()
    timings = target.run(prompts, output_len, max_concurrency)
    seconds = time.perf_counter() - start
    report = {"model": target.model, "concurrency": max_concurrency, **summarise(timings, seconds)}
    print(json.dumps(report, indent=2) if as_json else _table(report))
    if errors := [timing.error for timing in timings if timing.error]:
        raise HotshoeError(f"{len(errors)} of {len(timings)} requests failed; the first: {errors[0]}")


def summarise(timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    done = [timing for timing in timings if not timing.error]
    prompt_tokens = sum(timing.prompt_tokens for timing in done)
    output_tokens = sum(timing.output_tokens for timing in done)
    return {
        "requests": len(done),
        "failed": len(timings) - len(done),
        "seconds": round(seconds, 3),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "requests_per_second": round(len(done) / seconds, 2),
        "prompt_tokens_per_second": round(prompt_tokens / seconds, 1),
        "output_tokens_per_second": round(output_tokens / seconds, 1),
        "time_to_first_token_ms": _spread([t.arrivals[0][0] - t.start for t in done if t.arrivals]),
        "inter_token_latency_ms": _spread([gap for timing in done for gap in timing.gaps()]),
        "request_latency_ms": _spread([timing.end - timing.start for timing in done]),
    }


def _spread(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    figures = {"mean": np.mean(seconds), **{f"p{rank}": np.percentile(seconds, rank) for rank in _PERCENTILES}}
    return {name: round(1000 * float(value), 2) for name, value in figures.items()}


def _table(report: dict[str, Any]) -> str:
    generated = f", {report['output_tokens_per_second']} output tokens/s" if report["output_tokens"] else ""
    lines = [
        f"{report['model']}: {report['requests']} requests in {report['seconds']} s, {report['concurrency']} at a time",
        f"{report['requests_per_second']} requests/s, {report['prompt_tokens_per_second']} prompt tokens/s{generated}",
        "",
        f"{'ms':<20}" + "".join(f"{name:>10}" for name in ("mean", *(f"p{rank}" for rank in _PERCENTILES))),
    ]
    for key, label in _LATENCIES.items():
        if report[key]:
            lines.append(f"{label:<20}" + "".join(f"{value:>10.2f}" for value in report[key].values()))
    return "\n".join(lines)
