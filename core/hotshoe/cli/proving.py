"""`hotshoe conformance` and `hotshoe verify`: is this device giving right answers?"""

import json
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any

import typer

from hotshoe._discovery import Plugins
from hotshoe.cli import options
from hotshoe.conformance import CheckResult, run_checks
from hotshoe.conformance._suite import open_subject

_DEVICE_FLAGS = {name: options.ENGINE_FLAGS[name] for name in ("device", "additional_config")}
_PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest to look for its 3 cubs."


@options.with_flags(chosen=_DEVICE_FLAGS)
def conformance(
    only: Annotated[str, typer.Option(metavar="PATTERN", help="Run only the checks that match, as in 'ops/*'.")] = "*",
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="If all pass, time a model with random weights.")
    ] = False,
    as_json: options.AsJson = False,
    *,
    chosen: dict[str, Any],
) -> None:
    """Check every part of a device's plugin against the portable path on the host. Needs no network."""
    report = run_checks(**chosen, only=only, on_result=None if as_json else _print_result)
    counts = Counter(result.status for result in report.results)
    if not as_json:
        verdict = "conforms" if report.conforms else "does not conform" if report.failures else "was checked in part"
        tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        print(f"\n{report.device} {verdict}: {tally}")

    rates: dict[str, float] = {}
    try:
        if benchmark and not report.failures:
            _time_workloads(chosen, rates, quiet=as_json)
    finally:  # the checks' results stand even if the benchmark's model does not fit
        if as_json:
            extras = {"conforms": report.conforms, "tokens_per_second": rates or None}
            print(json.dumps(asdict(report) | extras, indent=2))
    if report.failures:
        raise typer.Exit(1)


def _time_workloads(chosen: dict[str, Any], rates: dict[str, float], *, quiet: bool) -> None:
    from hotshoe.conformance import _benchmark

    for workload, rate in _benchmark.benchmark(open_subject(chosen.get("device"), chosen.get("additional_config"))):
        rates[workload] = round(rate, 1)
        if not quiet:
            print(f"{workload}: {rate:.1f} tokens/s with random weights of {_benchmark.SHAPE_NAME}'s shape", flush=True)


def _print_result(result: CheckResult) -> None:
    status = "FAILED" if result.status == "failed" else result.status
    print(f"{status:<8}{result.name}{': ' * bool(result.detail)}{result.detail}", flush=True)


@options.with_flags(engine=options.ENGINE_FLAGS)
def verify(
    model: options.Model,
    prompt: Annotated[str, typer.Option(help="The text to run, such as one that fails.", show_default=False)] = _PROMPT,
    as_json: options.AsJson = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Run a model on a device beside the portable float32 path, and name the first layer and op that go wrong."""
    # One short sequence needs no large shapes, which some devices would spend minutes warming up.
    args = options.engine_args(model, {"max_num_seqs": 1, **engine})
    plugins = Plugins()
    name, platform = plugins.open(args.device, args.additional_config or {})
    from hotshoe.conformance import _verify

    verdict = _verify.verify(args, name, platform, plugins, prompt)
    if as_json:
        print(json.dumps({"model": model, "agrees": verdict.divergence is None, **asdict(verdict)}, indent=2))
    elif divergence := verdict.divergence:
        print(f"{model} on {name} first goes wrong in {divergence.layer}, at {divergence.op}: {divergence.detail}")
    else:
        print(
            f"{model} on {name} agrees with the portable float32 path, in {verdict.ops_checked} op calls and as a whole"
        )
    if verdict.divergence:
        raise typer.Exit(1)
