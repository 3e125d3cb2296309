"""The plugin for whatever torch reports, on the simulated accelerator under a name that no plugin has."""

import pytest
import torch

from hotshoe import LLM, DeviceError
from hotshoe.conformance import _entry_point, simulate
from hotshoe.plugin import hookimpl
from tests.support.reference import assert_matches_reference, greedy, random_prompts, tokens
from tests.support.watching import mixed_requests


@pytest.fixture
def simulator(monkeypatch):
    monkeypatch.setattr(_entry_point, "hotshoe_platforms", hookimpl(lambda: ()))
    return simulate()


def test_torchs_accelerator_runs_on_the_portable_parts_only_when_named(monkeypatch, simulator, tiny_llama):
    free = simulator.memory_limit - simulator.allocated
    monkeypatch.setattr(torch.sim, "mem_get_info", lambda index: (free, simulator.memory_limit), raising=False)
    assert LLM(tiny_llama)._factory.runtime.device == "cpu"

    monkeypatch.setenv("HOTSHOE_DEVICE", "sim")
    llm = LLM(tiny_llama, dtype="float32", num_gpu_blocks_override=8)
    platform = llm._factory.runtime.engine._executor._platform
    assert (type(platform).__name__, platform.device.type) == ("AcceleratorPlatform", "sim")
    assert not platform.capabilities().shares_host_memory
    assert_matches_reference(tiny_llama, llm.generate(random_prompts(9), greedy(4))[0])
    for name, message in {"sim:3": "there is no sim:3", "mps": "torch's own accelerator: sim"}.items():
        with pytest.raises(DeviceError, match=message):
            LLM(tiny_llama, device=name)


def test_one_like_apples_shares_the_hosts_memory_and_needs_no_float64_or_fp8(
    monkeypatch, simulator, tiny_llama, tiny_bert, llm
):
    for name, size in {"recommended_max_memory": 64 << 20, "driver_allocated_memory": 16 << 20}.items():
        assert callable(getattr(torch.mps, name))
        monkeypatch.setattr(torch.sim, name, lambda size=size: size, raising=False)
    wrap = simulator._wrap

    def refusing(inner, wrappers):
        if getattr(inner, "dtype", None) in (torch.float64, torch.float8_e4m3fn):
            raise TypeError(f"this device has no {inner.dtype}")
        return wrap(inner, wrappers)

    monkeypatch.setattr(simulator, "_wrap", refusing)
    engine = LLM(tiny_llama, device="sim", dtype="float32", num_gpu_blocks_override=16, max_model_len=64)
    platform = engine._factory.runtime.engine._executor._platform
    assert (platform.memory().total, platform.memory().available) == (64 << 20, 48 << 20)
    assert platform.capabilities().shares_host_memory
    assert "fp8" not in platform.capabilities().weights
    prompts, params = mixed_requests(16, 20)
    assert tokens(engine.generate(prompts, params)) == tokens(llm.generate(prompts, params))
    ours, hosts = (
        LLM(tiny_bert, device=device, dtype="float32", pooler_config={"pooling_type": "MEAN"}).embed("the cat")[0]
        for device in ("sim", "cpu")
    )
    assert ours.outputs.embedding == pytest.approx(hosts.outputs.embedding, abs=1e-5)
