"""The plugin for whatever torch reports, on the simulated accelerator under a name that no plugin has."""

import pytest
import torch

from hotshoe import LLM, DeviceError
from hotshoe.conformance import _entry_point, simulate
from hotshoe.plugin import hookimpl
from tests.support.reference import assert_matches_reference, greedy, random_prompts


def test_torchs_accelerator_runs_on_the_portable_parts_only_when_named(monkeypatch, tiny_llama):
    simulator = simulate()
    monkeypatch.setattr(_entry_point, "hotshoe_platforms", hookimpl(lambda: ()))
    free = simulator.memory_limit - simulator.allocated
    monkeypatch.setattr(torch.sim, "mem_get_info", lambda index: (free, simulator.memory_limit), raising=False)
    assert LLM(tiny_llama)._factory.runtime.device == "cpu"

    monkeypatch.setenv("HOTSHOE_DEVICE", "sim")
    llm = LLM(tiny_llama, dtype="float32", num_gpu_blocks_override=8)
    platform = llm._factory.runtime.engine._executor._platform
    assert (type(platform).__name__, platform.device.type) == ("AcceleratorPlatform", "sim")
    assert_matches_reference(tiny_llama, llm.generate(random_prompts(9), greedy(4))[0])
    for name, message in {"sim:3": "there is no sim:3", "mps": "torch's own accelerator: sim"}.items():
        with pytest.raises(DeviceError, match=message):
            LLM(tiny_llama, device=name)
