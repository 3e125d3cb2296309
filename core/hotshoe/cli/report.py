"""`hotshoe report`: checks and times a device, and writes one file to attach to a bug report."""

import json
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hotshoe._types.errors import ConfigurationError
from hotshoe.cli import options
from hotshoe.cli.flags import with_flags
from hotshoe.conformance._report.models import models
from hotshoe.conformance._report.run import ENGINES, Reporter

_DEVICE_FLAGS = {name: options.ENGINE_FLAGS[name] for name in ("device", "additional_config")}
_MODELS = list(models(small=True))
_FAULTS = ("failed", "crashed", "timed out")


@with_flags(chosen=_DEVICE_FLAGS)
def report(
    output: Annotated[Path, typer.Option(metavar="FILE", help="Write JSON here.")] = Path("hotshoe-report.json"),
    minutes: Annotated[float, typer.Option(min=0.1, max=1440, help="The most that it may take.")] = 8,
    check_timeout: Annotated[float, typer.Option(min=1, max=86400, help="The seconds that one check may take.")] = 90,
    only: Annotated[str, typer.Option(metavar="PATTERN", help="Run only the checks that match, as in 'ops/*'.")] = "*",
    timed: Annotated[
        str, typer.Option("--models", metavar="NAMES", help="The random models to time, or none.")
    ] = ",".join(_MODELS),
    small: Annotated[bool, typer.Option("--small", help="Time toy models, to try the command out.")] = False,
    *,
    chosen: dict[str, Any],
) -> None:
    """Check a device, time it beside transformers and vLLM, and write it all to one file. Needs no network."""
    names = [] if timed == "none" else [name.strip() for name in timed.split(",")]
    if unknown := [name for name in names if name not in _MODELS]:
        raise ConfigurationError(f"--models takes none, or some of {','.join(_MODELS)}, not {unknown[0]!r}")
    output.touch()  # a path that cannot be written must not come to light after the work
    scratch = tempfile.TemporaryDirectory(prefix="hotshoe-")
    reporter = Reporter(
        chosen.get("additional_config") or {},
        names,
        Path(scratch.name),
        small=small,
        seconds=60 * minutes,
        check_seconds=check_timeout,
        say=partial(print, flush=True),
    )
    findings = reporter.findings
    try:
        reporter.open(chosen.get("device"))
        print(f"{findings['machine']['device']}: {findings['machine']['hardware']}", flush=True)
        reporter.check(only)
        counts = Counter(check["status"] for check in findings["checks"].values())
        print("checks:", ", ".join(f"{count} {status}" for status, count in counts.most_common()), flush=True)
        if names:
            reporter.time()
    finally:
        output.write_text(json.dumps(findings, indent=1))
        scratch.cleanup()
    if names:
        _print_timings(findings)
    print(f"\nWrote {output}")
    ours = [row for row in findings["timings"] if row["engine"] == "hotshoe"]
    if any(row["status"] in _FAULTS for row in (*findings["checks"].values(), *ours)):
        raise typer.Exit(1)


def _print_timings(findings: dict[str, Any]) -> None:
    if limits := findings["limits"]:
        bandwidth, rate = limits["bytes_per_second"] / 1e9, limits["flops_per_second"] / 1e12
        print(f"\nMeasured with torch: {bandwidth:.4g} GB/s read, {rate:.4g} TFLOPS in {findings['machine']['dtype']}")
    print("Tokens a second, and the share of that bandwidth (batches) or of that rate (prompts):\n")
    lines: dict[tuple[str, str], list[str]] = {("MODEL", "WORKLOAD"): [engine.upper() for engine in ENGINES]}
    for row in findings["timings"]:
        lines.setdefault((row["model"], row["workload"]), []).append(_cell(row))
    for (model, workload), cells in lines.items():
        print(f"{model:<9}{workload:<11}" + "".join(f"{cell:>18}" for cell in cells))
    for warning in {row["detail"]: None for row in findings["timings"] if row["status"] == "measured"}:
        if warning:
            print(f"warning: {warning}")


def _cell(row: dict[str, Any]) -> str:
    if row["status"] != "measured":
        return str(row["status"])
    share = "" if row["share"] is None else f" ({row['share']:.0%})"
    return f"{row['tokens_per_second']:,.0f}{share}"
