"""The table in docs/models.md says what is registered, no more and no less."""

import importlib
import re
from collections import defaultdict
from pathlib import Path

from hotshoe.checkpoint.formats import hotshoe_weight_formats
from hotshoe_models import hotshoe_models

ROOT = Path(__file__).parents[2]
TABLE = re.search(r"\| Architecture or format .*?\n\n", (ROOT / "docs/models.md").read_text(), re.DOTALL)[0]
HEADER, _, *ROWS = ([cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.strip().splitlines())


def test_it_lists_every_architecture_and_format_with_its_tasks():
    registered = defaultdict(set, {spec.method: {"any"} for spec in hotshoe_weight_formats()})
    for spec in hotshoe_models():
        family = re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", spec.architecture)
        registered[family.replace("LLaMA", "Llama")].update(spec.tasks)
    assert {name: set(row[2].split(", ")) for row in ROWS for name in re.findall("`(.+?)`", row[1])} == registered


def test_it_claims_for_each_platform_what_its_plugin_does(monkeypatch):
    claims = {}
    for folder in (ROOT / "platforms").iterdir():
        if folder.name != "triton":
            monkeypatch.syspath_prepend(folder)
            (spec,) = importlib.import_module(f"hotshoe_{folder.name}").hotshoe_platforms()
            claims[spec.name] = {"hardware": "yes", "simulation": "simulated"}[spec.tested_on]
    for row in ROWS:
        assert dict(zip(HEADER[3:], row[3:], strict=True)) == claims
