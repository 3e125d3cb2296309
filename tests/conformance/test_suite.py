import json
from pathlib import Path

import pytest

from hotshoe import ConfigurationError
from hotshoe.conformance import _benchmark, run_checks
from hotshoe.conformance._suite import open_subject
from hotshoe.plugin import Capabilities
from hotshoe_cpu._library import instruction_sets
from tests.conformance.planted import BUGS, Sound


@pytest.mark.parametrize("kernels", [*instruction_sets(), "portable"])
def test_the_cpu_conforms(kernels):
    report = run_checks("cpu", additional_config={"kernels": kernels})
    assert report.failures == []
    assert report.conforms
    assert {result.status for result in report.results} == {"passed"}


def test_the_platform_that_the_bugs_are_planted_in_conforms(as_test_device):
    assert run_checks(as_test_device(Sound)).conforms


@pytest.mark.parametrize(("platform", "checks", "words"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught_and_its_part_named(as_test_device, platform, checks, words):
    report = run_checks(as_test_device(platform), only=checks)
    assert any(words in failure.detail for failure in report.failures), report


def test_only_what_is_not_declared_is_skipped(as_test_device):
    class EmbedsOnly(Sound):
        def capabilities(self):
            return Capabilities(tasks=("embed",), dtypes=("float32",), weights=("dense",))

    report = run_checks(as_test_device(EmbedsOnly))
    statuses = {result.name: result.status for result in report.results}
    assert report.conforms
    assert statuses["cache/swap"] == statuses["weights/fp8/float32"] == statuses["models/Llama/generate"] == "skipped"
    assert statuses["models/Bert/embed/float32"] == statuses["weights/dense/float32"] == "passed"


def test_a_partial_run_does_not_count_as_conforming():
    report = run_checks("cpu", only="ops/add/*")
    assert (report.failures, report.conforms) == ([], False)
    with pytest.raises(ConfigurationError, match="no check matches"):
        run_checks("cpu", only="nothing")


def test_the_command(hotshoe, as_test_device):
    outcome = hotshoe(
        "conformance", "--device", as_test_device(BUGS["DroppedEpsilon"][0]), "--only", "ops/*_norm/float32"
    )
    assert outcome.status == 1
    manual = (Path(__file__).parents[2] / "docs/conformance.md").read_text().splitlines()
    (sample,) = (line for line in manual if line.startswith("FAILED"))
    assert sample in outcome.out.splitlines()
    assert outcome.out.endswith("test does not conform: 3 passed, 2 failed, 0 skipped\n")


def test_the_command_reports_in_json(hotshoe):
    outcome = hotshoe("conformance", "--device", "cpu", "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["device"], report["conforms"]) == (0, "cpu", True)
    assert {result["name"].split("/")[0] for result in report["results"]} == {
        *("platform", "ops", "weights", "attention", "cache", "models", "engine", "features")
    }


def test_the_benchmark_runs_every_workload():
    narrow = {
        **_benchmark.SHAPE,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "vocab_size": 30000,
        "head_dim": 4,
    }
    rates = dict(_benchmark.benchmark(open_subject("cpu", None), narrow))
    assert list(rates) == ["single", "prefill", "serve"]
    assert min(rates.values()) > 0


def test_a_benchmark_that_does_not_fit_loses_no_results(hotshoe, as_test_device):
    outcome = hotshoe("conformance", "--device", as_test_device(Sound), "--only", "platform/*", "--benchmark", "--json")
    assert outcome.status == 1
    assert "memory" in outcome.err
    assert [result["status"] for result in json.loads(outcome.out)["results"]] == ["passed"] * 3
