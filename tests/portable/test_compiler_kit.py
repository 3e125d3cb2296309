"""The kit for graph compilers, on one that interprets."""

import json

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from hotshoe import LLM, SamplingParams
from hotshoe.conformance import run_checks
from hotshoe.portable import BucketedCache, PortablePoolingRunner
from tests.support import mechanisms
from tests.support.interpreter import InterpretingPlatform
from tests.support.platforms import HostPlatform
from tests.support.reference import assert_matches_reference, greedy, random_prompts, scheduler_of, tokens
from tests.support.watching import mixed_requests

SMALL = {"max_model_len": 90, "max_num_seqs": 4, "max_num_batched_tokens": 64}


def platform_of(llm):
    return llm._factory.runtime.engine._executor._platform


def test_mixed_requests_give_the_cpus_tokens_and_compile_nothing_after_warm_up(on_platform, tiny_llama, llm):
    compiled = on_platform(InterpretingPlatform, tiny_llama, **SMALL, num_gpu_blocks_override=6, swap_space=0.001)
    platform = platform_of(compiled)
    warm = len(platform.graphs)
    prompts, params = mixed_requests(40, 80)
    assert tokens(compiled.generate(prompts, params)) == tokens(llm.generate(prompts, params))
    assert len(platform.graphs) == warm
    assert scheduler_of(compiled).preemptions

    platform.launches.clear()
    platform.uploads.clear()
    compiled.generate(random_prompts(9, 20, 3), SamplingParams(max_tokens=5, ignore_eos=True))
    assert len(platform.launches) == 5  # the three prompts together, and four decodes
    assert all(each.ndim == 1 for each in platform.uploads if each.is_floating_point())  # no matrix and no cache
    graph = platform.launches[-1]
    assert "layers.1.mlp.down_proj.weight.weight" in graph.input_names
    assert {"cache.0", "cache.1"} < {graph.input_names[index] for index in graph.updated}
    assert not graph.module.state_dict()
    targets = {node.target for node in graph.module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    assert {target for target in targets if torch.Tag.core not in target.tags} == set()


def test_a_side_buffer_is_uploaded_whenever_it_changes(on_platform, tiny_llama, install_plugin):
    install_plugin("hotshoe-mechanisms", mechanisms.PLUGIN)
    compiled = on_platform(InterpretingPlatform, tiny_llama, **SMALL, **mechanisms.SIDE_BUFFERED, enforce_eager=True)
    assert not platform_of(compiled).graphs
    for result in compiled.generate(random_prompts(70, 5, 20), greedy(4)):
        assert_matches_reference(tiny_llama, result)


def test_inputs_are_pooled_together_in_one_launch(on_platform, tiny_bert):
    options = {"pooler_config": {"pooling_type": "MEAN"}, "max_num_batched_tokens": 64}
    compiled, texts = on_platform(InterpretingPlatform, tiny_bert, **options), ["the cat", "a", "the dog ran"]
    platform_of(compiled).launches.clear()
    for ours, theirs in zip(compiled.embed(texts), LLM(tiny_bert, **options).embed(texts), strict=True):
        assert ours.outputs.embedding == pytest.approx(theirs.outputs.embedding, abs=1e-5)
    assert len(platform_of(compiled).launches) == 1


@pytest.mark.slow
def test_verify_launches_each_op_and_names_one_that_the_compiler_gets_wrong(hotshoe, as_test_device, tiny_bert):
    class Miscompiling(InterpretingPlatform):
        def compile(self, graph):
            for node in graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default):
                node.target = torch.ops.aten.relu.default
            graph.module.recompile()
            return super().compile(graph)

    assert hotshoe("verify", tiny_bert, "--device", as_test_device(InterpretingPlatform)).status == 0
    outcome = hotshoe("verify", tiny_bert, "--device", as_test_device(Miscompiling), "--json")
    assert json.loads(outcome.out)["divergence"]["op"] == "activation"
    (failure,) = run_checks("test", only=["ops/activation/*", "ops/add/*"]).failures
    assert failure.name == "ops/activation/float32"


def test_verify_does_not_blame_a_runner_that_traces_even_when_eager(hotshoe, as_test_device, tiny_bert):
    class Runner(PortablePoolingRunner):
        def submit(self, step):
            batch = self.prepare(step)
            graph = make_fx(
                lambda ids: self.model(batch._replace(token_ids=ids)), tracing_mode="fake", _allow_non_fake_inputs=True
            )
            return self.setup.pooler(graph(batch.token_ids)(batch.token_ids), step)

    platform = type("Tracing", (HostPlatform,), {"pooling_runner": lambda self, setup: Runner(setup)})
    assert hotshoe("verify", tiny_bert, "--device", as_test_device(platform), "--dtype", "float32").status == 0


def test_padding_stays_out_of_live_blocks_if_a_cache_forgets_its_size(on_platform, tiny_llama):
    class Forgetful(BucketedCache):
        def allocate(self, blocks, host_blocks):
            super().allocate(blocks, host_blocks)
            self.blocks = 0

    platform = type("Forgetful", (InterpretingPlatform,), {"cache_engine": lambda self, spec: Forgetful(spec)})
    llm = on_platform(platform, tiny_llama, **SMALL, enforce_eager=True)
    assert_matches_reference(tiny_llama, llm.generate(random_prompts(9), greedy(4))[0])
