"""Lists the checks for a device, runs them, and reports."""

from __future__ import annotations

import fnmatch
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from hotshoe._discovery import Plugins
from hotshoe._types.errors import ConfigurationError, one_line

if TYPE_CHECKING:
    from hotshoe.conformance._subject import Check, Subject


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    name: str
    """A path that starts with the part: ops, weights, attention, cache, models, engine, features or platform."""
    status: Literal["passed", "failed", "skipped"]
    """A check is skipped only for something that the platform does not declare."""
    detail: str = ""
    """Why it failed or was skipped. A feature's check that passes says "native" or "portable"."""
    seconds: float = 0


@dataclass(frozen=True, kw_only=True)
class Report:
    device: str
    results: tuple[CheckResult, ...]
    complete: bool
    """False if only some of the checks were asked for."""

    @property
    def failures(self) -> list[CheckResult]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def conforms(self) -> bool:
        return self.complete and not self.failures


def run_checks(
    device: str | None = None,
    *,
    additional_config: Mapping[str, Any] | None = None,
    only: str | Sequence[str] = "*",
    on_result: Callable[[CheckResult], None] | None = None,
) -> Report:
    """Check a device against the portable path on the host. `only` is a shell-style pattern of names, or several."""
    subject = open_subject(device, additional_config)
    checks = _list_checks(subject)
    patterns = [only] if isinstance(only, str) else only
    chosen = [check for check in checks if any(fnmatch.fnmatchcase(check.name, each) for each in patterns)]
    for pattern in patterns or [""]:
        if not any(fnmatch.fnmatchcase(check.name, pattern) for check in chosen):
            raise ConfigurationError(f"no check matches {pattern!r}; names look like {checks[-1].name!r}")
    results = []
    for check in chosen:
        results.append(_run(check))
        if on_result:
            on_result(results[-1])
    return Report(device=subject.name, results=tuple(results), complete=len(chosen) == len(checks))


def pytest_suite(device: str, *, additional_config: Mapping[str, Any] | None = None) -> Callable[..., None]:
    """Return a test with one case for each check: `test_conformance = pytest_suite("acme")`."""
    import pytest

    checks = _list_checks(open_subject(device, additional_config))

    @pytest.mark.parametrize("check", checks, ids=[check.name for check in checks])
    def test_conformance(check: Check) -> None:
        if check.run is None:
            pytest.skip(check.skipped_because)
        _run_seeded(check.name, check.run)

    return test_conformance


def open_subject(device: str | None, options: Mapping[str, Any] | None) -> Subject:
    plugins = Plugins()
    name, platform = plugins.open(device, options or {}, under_test=True)
    # This imports torch, so it comes after the platform has set its environment.
    from hotshoe.conformance._subject import Subject

    return Subject(name, platform, plugins)


def _list_checks(subject: Subject) -> list[Check]:
    from hotshoe.conformance._attention_checks import attention_checks
    from hotshoe.conformance._engine_checks import engine_checks
    from hotshoe.conformance._expert_checks import expert_checks
    from hotshoe.conformance._feature_checks import feature_checks
    from hotshoe.conformance._lora_checks import lora_checks
    from hotshoe.conformance._op_checks import op_checks
    from hotshoe.conformance._platform_checks import platform_checks
    from hotshoe.conformance._recurrent_checks import recurrent_checks

    checks = list(platform_checks(subject))
    if subject.capabilities.dtypes and subject.capabilities.block_sizes:
        checks += [*op_checks(subject), *expert_checks(subject), *recurrent_checks(subject), *attention_checks(subject)]
        checks += [*lora_checks(subject), *engine_checks(subject), *feature_checks(subject)]
    return checks


def _run(check: Check) -> CheckResult:
    from hotshoe.conformance._compare import MismatchError

    if check.run is None:
        return CheckResult(name=check.name, status="skipped", detail=check.skipped_because)
    start = time.perf_counter()
    try:
        _run_seeded(check.name, check.run)
    except Exception as error:
        detail = str(error) if isinstance(error, MismatchError) else one_line(error)
        return CheckResult(name=check.name, status="failed", detail=detail, seconds=time.perf_counter() - start)
    return CheckResult(name=check.name, status="passed", detail=check.note, seconds=time.perf_counter() - start)


def _run_seeded(name: str, run: Callable[[], None]) -> None:
    import torch

    with torch.no_grad(), torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.default_generator.manual_seed(zlib.crc32(name.encode()))
        run()
