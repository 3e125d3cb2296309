"""The plugin's real code, on the simulator named hpu, with a stand-in for Intel's bridge."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import checkpoints

sys.path.insert(0, str(Path(__file__).with_name("stand_in")))
collect_ignore = ["stand_in"]


@pytest.fixture(autouse=True)
def bridge(install_plugin, monkeypatch):
    import habana_frameworks.torch as bridge

    install_plugin("hotshoe-hpu", "from hotshoe_hpu import hotshoe_platforms")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for name, value in {"lazy": False, "chip": "GAUDI2", "cards": 2, "initialised": False}.items():
        monkeypatch.setattr(bridge.Machine, name, value)
    return bridge


@pytest.fixture(params=["compiled", "lazy"])
def mode(request, bridge):
    bridge.Machine.lazy = request.param == "lazy"
    return request.param


@pytest.fixture(scope="session")
def shallow_llama(tmp_path_factory):
    """For what does not depend on depth, since a second layer doubles the tracing."""
    return checkpoints.save_llama(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)
