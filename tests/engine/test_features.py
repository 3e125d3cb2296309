"""A plugin that lacks a feature gives way to the portable parts, or start-up refuses. Shown on attention sinks."""

import json
import logging
from pathlib import Path
from typing import get_args

import pytest
import torch

from hotshoe import LLM, DeviceError, ModelLoadError
from hotshoe.conformance import run_checks
from hotshoe.conformance._feature_checks import FEATURES
from hotshoe.engine import features
from hotshoe.plugin import Capabilities, Feature
from hotshoe.portable import PortableAttention, PortableCache, PortableGenerationRunner
from hotshoe_cpu import _runners
from hotshoe_cpu._ops import CpuOps
from tests.support import mechanism_models, mechanisms
from tests.support.platforms import HostPlatform
from tests.support.reference import greedy, random_prompts

SMALL = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def models(install_plugin):
    install_plugin("hotshoe-mechanisms", mechanisms.PLUGIN)


@pytest.fixture(scope="module")
def with_sinks(tmp_path_factory):
    return mechanisms.save_with_sinks(tmp_path_factory.mktemp("sinks"))


def check_generation(llm, folder):
    mechanisms.assert_matches_with_sinks(folder, llm.generate(random_prompts(3, 70, 14), greedy(6)))


def notices(caplog):
    return [each.message for each in caplog.records if each.name == "hotshoe" and each.levelno >= logging.WARNING]


class HeadsFirstAttention(PortableAttention):
    """Written before sinks. Its cache has another layout, which the `with_sinks` that it inherits would misread."""

    def paged(self, query, key, value, cache, metadata, spec):
        return super().paged(query, key, value, cache.transpose(2, 3)[..., :-4], metadata, spec)


class HeadsFirstCache(PortableCache):
    def block_shape(self, layer):
        return (self.spec.block_size, layer.kv_heads, 2, layer.head_size + 4)


class Old(HostPlatform):
    def attention(self, precision):
        return HeadsFirstAttention(self.transfer())

    def cache_engine(self, spec):
        return HeadsFirstCache(spec)


class NoFallback(Old):
    def capabilities(self):
        return Capabilities(portable_fallback=False)


class SinklessAttention(PortableAttention):
    supported_features = ("attention_sinks",)

    def with_sinks(self, query, key, value, cache, metadata, spec, sinks):
        return super().with_sinks(query, key, value, cache, metadata, spec, sinks - 100)


class DropsSinks(HostPlatform):
    def attention(self, precision):
        return SinklessAttention(self.transfer())


def test_every_feature_has_a_rule_and_checks():
    assert set(get_args(Feature)) == set(features.RULES) == set(FEATURES)


def test_portable_sinks_are_those_of_gpt_oss(on_platform, with_sinks, caplog):
    check_generation(on_platform(HostPlatform, with_sinks, **SMALL), with_sinks)
    assert notices(caplog) == []


def test_sinks_when_pooling(with_sinks):
    prompts = random_prompts(3, 30)
    reference = mechanisms.reference_with_sinks(with_sinks).model
    for prompt, result in zip(prompts, LLM(with_sinks, convert="embed", dtype="float32").embed(prompts), strict=True):
        last = reference(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state[0, -1]
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), last / last.norm(), rtol=0, atol=1e-5)


def test_inheriting_from_a_portable_part_claims_nothing(on_platform, with_sinks, caplog):
    check_generation(on_platform(Old, with_sinks, **SMALL), with_sinks)
    (notice,) = notices(caplog)
    assert "attention_sinks in its attention" in notice
    assert "\n" not in notice


def test_the_example_plugin_runs_them_unchanged(on_platform, with_sinks, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/acme")
    from hotshoe_acme.platform import AcmePlatform

    check_generation(on_platform(AcmePlatform, with_sinks, **SMALL), with_sinks)


def test_the_plugins_ops_stay_and_run_under_its_lock(with_sinks, monkeypatch):
    monkeypatch.setattr("hotshoe_cpu._attention.CpuAttention.supported_features", ())
    llm = LLM(with_sinks, device="cpu", **SMALL)
    assert isinstance(llm._factory.runtime.engine._executor._context.ops, CpuOps)
    locked, lock = [], _runners.with_core_lock
    monkeypatch.setattr(_runners, "with_core_lock", lambda *args: locked.append(1) or lock(*args))
    mechanisms.assert_matches_with_sinks(with_sinks, llm.generate(random_prompts(9), greedy(4)))
    assert len(locked) == 4


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("hotshoe.engine.worker.list_tensors", lambda *_, **__: pytest.fail("weights were fetched"))


def test_it_is_refused_by_name_where_portable_parts_cannot_run(on_platform, with_sinks, no_weights):
    with pytest.raises(DeviceError, match=r"attention_sinks in its attention.*cannot run on the device"):
        on_platform(NoFallback, with_sinks)


def test_a_feature_of_a_later_release_is_refused_by_name(with_sinks, monkeypatch, no_weights):
    monkeypatch.setattr(mechanism_models.SinkLlama, "needed_features", ("telepathy",))
    with pytest.raises(ModelLoadError, match="needs the feature 'telepathy'"):
        LLM(with_sinks)


@pytest.mark.parametrize(("part", "portable"), [("cache", PortableCache), ("runner", PortableGenerationRunner)])
def test_an_option_can_need_a_feature_of_any_part(on_platform, tiny_llama, monkeypatch, caplog, part, portable):
    rule = features.Rule(parts=(part,), needed_by_options=lambda args: args.max_num_seqs == 3)
    monkeypatch.setitem(features.RULES, "next", rule)
    with pytest.raises(DeviceError, match=f"so do the portable parts .next in its {part}"):
        LLM(tiny_llama, device="cpu", max_num_seqs=3)
    monkeypatch.setattr(portable, "supported_features", ("next",))
    LLM(tiny_llama, device="cpu", max_num_seqs=2)
    assert notices(caplog) == []
    LLM(tiny_llama, device="cpu", max_num_seqs=3)
    assert [f"next in its {part}" in notice for notice in notices(caplog)] == [True]


def test_plan_sizes_the_parts_that_will_run(hotshoe, as_test_device, with_sinks):
    plans = [
        json.loads(hotshoe("plan", with_sinks, "--device", as_test_device(platform), "--json").out)
        for platform in (Old, HostPlatform)
    ]
    assert plans[0] == plans[1]


@pytest.mark.parametrize(("platform", "op"), [(Old, None), (HostPlatform, None), (DropsSinks, "attention with sinks")])
def test_verify_watches_the_parts_that_will_run(hotshoe, as_test_device, with_sinks, platform, op):
    outcome = hotshoe("verify", with_sinks, "--device", as_test_device(platform), "--dtype", "float32", "--json")
    assert (json.loads(outcome.out)["divergence"] or {}).get("op") == op


@pytest.mark.parametrize(
    ("platform", "status", "detail"),
    [(HostPlatform, "passed", "native"), (Old, "passed", "portable"), (NoFallback, "skipped", "refused")],
)
def test_conformance_says_how_a_feature_is_provided(as_test_device, platform, status, detail):
    results = run_checks(as_test_device(platform), only="features/*").results
    outcomes = {result.name: (result.status, result.detail.partition(":")[0]) for result in results}
    if detail != "native":  # cache groups only save memory, so a plugin that lacks them runs without
        assert outcomes.pop("features/cache_groups/generate/model") == ("passed", "off")
    assert set(outcomes.values()) == {(status, detail)}


def test_conformance_catches_a_false_claim(as_test_device):
    results = run_checks(as_test_device(DropsSinks), only="features/attention_sinks/*").results
    assert {result.status for result in results} == {"failed"}
    assert "AttentionBackend.with_sinks" in results[0].detail
