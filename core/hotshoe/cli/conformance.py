"""`hotshoe conformance`: checks each part of a device's plugin."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any

import typer

from hotshoe.cli import options
from hotshoe.cli.flags import with_flags
from hotshoe.conformance import CheckResult, run_checks
from hotshoe.conformance._suite import open_subject

_DEVICE_FLAGS = {name: options.ENGINE_FLAGS[name] for name in ("device", "additional_config")}


@with_flags(chosen=_DEVICE_FLAGS)
def conformance(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Run only the checks that match, as in 'ops/*'. It may be repeated."),
    ] = None,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="If all pass, time a model with random weights.")
    ] = False,
    as_json: options.AsJson = False,
    *,
    chosen: dict[str, Any],
) -> None:
    """Check every part of a device's plugin against the portable path on the host. Needs no network."""
    report = run_checks(**chosen, only=only or "*", on_result=None if as_json else _print_result)
    counts = Counter(result.status for result in report.results)
    if not as_json:
        if report.conforms:
            verdict = "conforms"
        elif report.failures:
            verdict = "does not conform"
        else:
            verdict = "was checked in part"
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

    subject = open_subject(chosen.get("device"), chosen.get("additional_config"))
    for workload, rate in _benchmark.benchmark(subject):
        rates[workload] = round(rate, 1)
        if not quiet:
            print(f"{workload}: {rate:.1f} tokens/s with random weights of {_benchmark.SHAPE_NAME}'s shape", flush=True)


def _print_result(result: CheckResult) -> None:
    status = "FAILED" if result.status == "failed" else result.status
    detail = f": {result.detail}" if result.detail else ""
    print(f"{status:<8}{result.name}{detail}", flush=True)
