"""The table in docs/models.md says what is registered and what CI checks, no more and no less."""

import importlib
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from hotshoe.checkpoint.formats import hotshoe_weight_formats
from hotshoe.conformance._suite import _list_checks, open_subject
from hotshoe_models import hotshoe_models
from tests.platforms.gpu.test_gpu_conformance import PARTS as GPU_PARTS
from tests.platforms.xla.test_xla import PARTS as XLA_PARTS

ROOT = Path(__file__).parents[2]
TABLE = re.search(r"\| Architecture or format .*?\n\n", (ROOT / "docs/models.md").read_text(), re.DOTALL)[0]
HEADER, _, *ROWS = ([cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.strip().splitlines())

# test_the_cpu_conforms and test_it_conforms_in_lazy_mode each require a complete run.
RUN_THE_WHOLE_SUITE = ("cpu", "hpu")
PARTS = [*((device, only) for device, _, only in GPU_PARTS), *(("xla", only) for only in XLA_PARTS)]


def family_of(spec):
    return re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", spec.architecture).replace("LLaMA", "Llama")


def test_it_lists_every_architecture_and_format_with_its_tasks():
    registered = defaultdict(set, {spec.method: {"any"} for spec in hotshoe_weight_formats()})
    for spec in hotshoe_models():
        registered[family_of(spec)].update(spec.tasks)
    assert {name: set(row[2].split(", ")) for row in ROWS for name in re.findall("`(.+?)`", row[1])} == registered


def checks_run_on(device, names):
    """The conformance checks that CI runs on a device, without the dtype that ends their names."""
    patterns = ["*"] if device in RUN_THE_WHOLE_SUITE else [only for name, only in PARTS if name == device]
    return {name.rpartition("/")[0] for name in names if any(fnmatchcase(name, only) for only in patterns)}


def checks_behind(row, task, names):
    if task == "any":  # formats are decoded on the host, into the kinds of weight that these checks cover
        return {name.rpartition("/")[0] for name in names if name.startswith("weights/")}
    models = {spec.model for spec in hotshoe_models() if f"`{family_of(spec)}`" in row[1] and task in spec.tasks}
    return {f"models/{model.rpartition(':')[2]}/{task}" for model in models}


def expected_cell(row, platform, names):
    claim = {"hardware": "yes", "simulation": "simulated"}[platform.tested_on]
    tasks = row[2].split(", ")
    checked = [task for task in tasks if checks_behind(row, task, names) <= checks_run_on(platform.name, names)]
    if checked == tasks:
        return claim
    return f"{claim} ({', '.join(checked)})" if checked else "unchecked"


def test_each_cell_follows_from_the_checks_that_ci_runs(monkeypatch):
    names = [check.name for check in _list_checks(open_subject("cpu", None)) if check.run]
    platforms = []
    for folder in (ROOT / "platforms").iterdir():
        if folder.name not in ("triton", "accelerator"):  # the latter runs whatever the portable parts do
            monkeypatch.syspath_prepend(folder)
            platforms += importlib.import_module(f"hotshoe_{folder.name}").hotshoe_platforms()
    for row in ROWS:
        expected = {platform.name: expected_cell(row, platform, names) for platform in platforms}
        assert dict(zip(HEADER[3:], row[3:], strict=True)) == expected, row[0]
