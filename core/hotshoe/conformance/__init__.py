"""Proves a backend: the conformance suite, and a simulated accelerator to run it on. Importing it imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hotshoe.conformance._suite import CheckResult, Report, pytest_suite, run_checks

if TYPE_CHECKING:
    from hotshoe.conformance._simulator import Simulator

__all__ = ["CheckResult", "Report", "pytest_suite", "run_checks", "simulate"]


def simulate(name: str = "sim") -> Simulator:
    """Give torch a simulated device of this name, or return the one it has. A process can have only one."""
    from hotshoe.conformance._simulator import Simulator

    return Simulator.install(name)
