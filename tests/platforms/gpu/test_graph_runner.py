"""Whole engines on simulated cards: the real plugins, the interpreter and the stand-in for `torch.cuda`."""

import re

import numpy as np
import pytest
import torch
from transformers import AutoModel

from hotshoe import LLM, EngineError, SamplingParams
from hotshoe.conformance import run_checks
from hotshoe.plugin import DeviceError, StepSize
from hotshoe.portable import PinnedTransfer
from hotshoe_triton import _graphs
from hotshoe_triton._ops import TritonOps
from hotshoe_triton._runner import GraphRunner
from hotshoe_triton.platform import TritonPlatform
from tests.platforms.gpu import interpreter
from tests.support import families, mechanisms
from tests.support.reference import assert_matches_reference, greedy, random_prompts, reference_logits

pytestmark = pytest.mark.slow

CHECKED = dict(dtype="float32", max_num_seqs=4, max_model_len=64, max_num_batched_tokens=32, num_gpu_blocks_override=16)
SMALL = dict(CHECKED, additional_config={"check_kernels": False})  # the checks are slow in the interpreter


def check_generation(llm, model, lengths=(3, 40, 14), tokens=(7, 3, 5)):
    results = llm.generate(random_prompts(*lengths), [greedy(count) for count in tokens])
    for result in results:
        assert_matches_reference(model, result)


@pytest.fixture
def steps(monkeypatch):
    submitted, submit = [], GraphRunner.submit
    monkeypatch.setattr(GraphRunner, "submit", lambda self, step: submitted.append(step) or submit(self, step))
    return submitted


@pytest.mark.parametrize(("model", "card", "device"), [("tiny_llama", "sm80", "cuda"), ("tiny_gpt2", "gfx942", "rocm")])
def test_generation_replays_every_small_step_and_waits_once_a_step(simulate, request, steps, model, card, device):
    model, cuda = request.getfixturevalue(model), simulate(card)
    llm = LLM(model, device=device, **SMALL)
    steps.clear()
    syncs = cuda.syncs
    check_generation(llm, model)

    decodes = [len(step.query_lens) for step in steps if step.query_lens.max() == 1]
    assert {1, 2, 3} <= set(decodes)
    assert any(step.query_lens.min() == 1 < step.query_lens.max() for step in steps)
    assert any(step.carried for step in steps)
    assert cuda.syncs - syncs == len(steps)
    mixed, four, two, one = (capture.id for capture in cuda.captures)
    of_decodes = {1: one, 2: two, 3: four}
    assert cuda.replays == [mixed if step.query_lens.max() > 1 else of_decodes[len(step.query_lens)] for step in steps]
    assert len({capture.pool for capture in cuda.captures}) == 1


def test_the_stand_in_exposes_a_buffer_that_is_not_refreshed(simulate, shallow_llama, monkeypatch):
    simulate("sm80")
    llm = LLM(shallow_llama, device="cuda", **{**SMALL, "max_num_seqs": 1})
    monkeypatch.setattr(_graphs.StepGraphs, "_write", lambda self, array: None)
    with pytest.raises((AssertionError, EngineError)):
        check_generation(llm, shallow_llama, lengths=(18,), tokens=(3,))


def test_a_forward_pass_that_cannot_be_captured_says_what_to_do(simulate, shallow_llama, monkeypatch):
    simulate("sm80")
    monkeypatch.setattr(interpreter, "run", lambda kernel, result, *args, **options: result.zero_())
    monkeypatch.setattr(TritonOps, "rms_norm", lambda self, x, weight, eps: x * weight[0].item())
    with pytest.raises(DeviceError, match=r"cannot wait during a capture.*enforce_eager=True"):
        LLM(shallow_llama, device="cuda", **SMALL)


def test_one_graph_serves_short_and_split_contexts(simulate, shallow_llama):
    cuda = simulate("sm90")
    options = dict(max_num_seqs=1, max_model_len=274, max_num_batched_tokens=274, num_gpu_blocks_override=20)
    llm = LLM(shallow_llama, device="cuda", **{**SMALL, **options})
    assert cuda.launches["merge", 0]
    check_generation(llm, shallow_llama, lengths=(270, 2), tokens=(4, 3))
    assert len(cuda.replays) == 7


def test_enforce_eager_captures_and_reserves_nothing(simulate, shallow_llama):
    cuda = simulate("sm75")
    llm = LLM(shallow_llama, device="cuda", enforce_eager=True, **SMALL)
    check_generation(llm, shallow_llama, lengths=(5,), tokens=(3,))
    assert not cuda.captures
    assert "graphs" not in llm._factory.runtime.plan.summary


def test_more_is_held_back_for_the_graphs_of_more_layers(simulate, tmp_path, monkeypatch):
    def reserved(layers):
        folder = families.save(tmp_path / str(layers), "mixtral", num_hidden_layers=layers)
        runner = LLM(folder, device="cuda", **SMALL)._factory.runtime.engine._executor._runner
        return runner.reserved_bytes(StepSize(tokens=32, sequences=4, context=64))

    simulate("sm80")
    monkeypatch.setattr(GraphRunner, "warm_up", lambda self, size: None)
    monkeypatch.setattr(TritonPlatform, "peak_bytes", lambda self, work: None)
    assert reserved(3) > reserved(1)


def test_two_engines_keep_to_their_own_cards(simulate, shallow_llama):
    cuda = simulate("sm80", count=2)
    engines = [LLM(shallow_llama, device=device, **{**SMALL, "max_num_seqs": 1}) for device in ("cuda:1", "cuda:0")]
    for card, llm in zip((1, 0), engines, strict=True):
        cuda.launches.clear()
        check_generation(llm, shallow_llama, lengths=(5,), tokens=(3,))
        llm.generate(random_prompts(1), SamplingParams(max_tokens=1))  # sampling is outside the graphs
        assert {where for _, where in cuda.launches} == {card}
    assert len(cuda.replays) == 8


@pytest.mark.parametrize(("card", "dtype"), [("sm75", torch.float16), ("sm90", torch.bfloat16)])
def test_the_default_dtype_stays_near_float32(simulate, tiny_llama, card, dtype):
    simulate(card)
    llm = LLM(tiny_llama, device="cuda", **{**SMALL, "dtype": "auto", "max_num_seqs": 1})
    (result,) = llm.generate(random_prompts(9), greedy(3))
    sample = result.outputs[0]
    expected = reference_logits(tiny_llama, result.prompt_token_ids + sample.token_ids).log_softmax(-1)[8:]
    errors = [abs(e.logprob - expected[i, token]) for i, row in enumerate(sample.logprobs) for token, e in row.items()]
    assert 1e-5 < max(errors) < 20 * torch.finfo(dtype).eps


def test_embeddings(simulate, tiny_bert):
    cuda = simulate("sm80")
    llm = LLM(
        tiny_bert,
        device="cuda",
        dtype="float32",
        max_num_batched_tokens=64,
        max_num_seqs=4,
        additional_config={"check_kernels": False},
    )
    prompts, syncs = random_prompts(3, 30, 1, 40, vocabulary=range(5, 100)), cuda.syncs
    results = llm.embed(prompts)
    assert cuda.syncs - syncs == len(cuda.replays) == 2
    reference = AutoModel.from_pretrained(tiny_bert)
    for prompt, result in zip(prompts, results, strict=True):
        first = reference(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state[0, 0]
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), first / first.norm(), rtol=0, atol=1e-5)


def test_transfers_wait_only_when_read(simulate):
    cuda, transfer = simulate("sm80", count=2), PinnedTransfer(torch.device("cuda", 1))
    tensor = transfer.upload(np.arange(6, dtype=np.int32)[::2])
    read = transfer.download([tensor, tensor > 0])
    tensor += 1
    assert (tensor.device, cuda.syncs) == (torch.device("cuda", 1), 0)
    assert [each.tolist() for each in read()] == [[0, 2, 4], [False, True, True]]
    assert cuda.syncs == 1


def test_graphs_read_a_side_buffer_as_it_is_at_each_replay(simulate, shallow_llama, install_plugin):
    install_plugin("hotshoe-mechanisms", mechanisms.PLUGIN)
    cuda = simulate("sm80")
    check_generation(LLM(shallow_llama, device="cuda", **mechanisms.SIDE_BUFFERED, **SMALL), shallow_llama)
    assert len(set(cuda.replays)) == 4


def test_sinks_keep_their_graphs(simulate, tmp_path, install_plugin):
    install_plugin("hotshoe-mechanisms", mechanisms.PLUGIN)
    folder = mechanisms.save_with_sinks(tmp_path / "sinks")
    cuda = simulate("sm80")
    llm = LLM(folder, device="cuda", **{**SMALL, "max_num_seqs": 1})
    mechanisms.assert_matches_with_sinks(folder, llm.generate(random_prompts(9), greedy(2)))
    assert len(cuda.replays) == 2


def test_a_step_of_a_mixture_launches_as_much_for_many_experts_as_for_few(simulate, tmp_path, monkeypatch):
    def launches(experts):
        folder = families.save(tmp_path / str(experts), "mixtral", num_hidden_layers=1, num_local_experts=experts)
        llm = LLM(folder, device="cuda", enforce_eager=True, **SMALL)
        cuda.launches.clear()
        for result in llm.generate(random_prompts(5), greedy(1)):
            assert_matches_reference(folder, result)
        return dict(cuda.launches)

    cuda = simulate("sm90")
    monkeypatch.setattr(TritonPlatform, "peak_bytes", lambda self, work: None)
    assert launches(4) == launches(32)
    assert cuda.launches["routed_matmul", 0] == 2


def test_kernels_that_are_wrong_or_do_not_compile_are_replaced(simulate, shallow_llama, monkeypatch, caplog):
    def run(kernel, result, *args, **options):
        if kernel.__name__ == "rotary":
            raise RuntimeError("ptxas failed")
        real_run(kernel, result, *args, **options)
        if kernel.__name__ in ("merge", "activation"):
            result *= 1.1

    cuda, real_run = simulate("sm80"), interpreter.run
    monkeypatch.setattr(interpreter, "run", run)
    llm = LLM(shallow_llama, device="cuda", **{**CHECKED, "max_num_seqs": 1})
    failed = set(re.findall(r"the kernel for (\w+) failed", caplog.text))
    assert failed == {"attention", "rotary", "activations"}
    cuda.launches.clear()
    check_generation(llm, shallow_llama, lengths=(5,), tokens=(3,))
    assert {name for name, _ in cuda.launches} == {"norm"}
    assert not cuda.captures
    # Conformance must not be fooled in the same way.
    assert run_checks("cuda", only="ops/activation/float32").failures
