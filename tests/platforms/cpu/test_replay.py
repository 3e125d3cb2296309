import logging
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from hotshoe import LLM
from hotshoe.plugin import Batch
from hotshoe_cpu._recording import NotReplayableError
from hotshoe_cpu._replay import Replay
from hotshoe_cpu._substitutes import WithSubstitutes
from hotshoe_models.llama import LlamaLayer
from tests.support.reference import answers, greedy, random_prompts


def make_batch(tokens):
    return Batch(torch.randint(50, (tokens,)).int(), torch.randint(50, (tokens,)).int(), torch.zeros(1))


def between_kernels(ops, middle):
    table = ops.dense(torch.randn(50, 24))
    return lambda batch: ops.activation(middle(table.rows(batch.token_ids), batch), "silu")


def assert_replays(model, kernels):
    replay = Replay(model, make_batch, kernels, 300)
    for batch in map(make_batch, (1, 300, 2, 64, 13)):
        assert torch.equal(replay(batch), model(batch))
    return replay


def in_place(x, batch):
    x[:, 3:9] *= 2
    return x.add_(1)


CONSTANT = torch.linspace(0, 1, 24)
PLAIN_TORCH = {
    "scalar": lambda x, batch: x * 2.5,
    "constant": lambda x, batch: x + CONSTANT[None],
    "input": lambda x, batch: x + batch.positions[:, None].float(),
    "in place": in_place,
    "sized by tokens": lambda x, batch: x + torch.arange(len(x))[:, None] + torch.ones(len(x), 24),
    "copying view": lambda x, batch: x.view(len(x), 4, 6).transpose(1, 2).reshape(len(x), 24),
    "transposed result": lambda x, batch: (x.T.contiguous() + 1).T,
    "several results": lambda x, batch: x.sort(-1).values + x.max(-1, keepdim=True).indices,
    "gather": lambda x, batch: torch.cat([x[:, 12:], CONSTANT[batch.positions % 24][:, None].expand(-1, 12)], 1),
}


@pytest.mark.parametrize("middle", PLAIN_TORCH.values(), ids=PLAIN_TORCH)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_plain_torch_ends_a_segment_and_is_not_lost(ops, kernels, middle, mode):
    with mode():
        assert assert_replays(between_kernels(ops, middle), kernels).segments >= 3


def test_views_stay_inside_one_native_call(ops, kernels):
    model = between_kernels(ops, lambda x, batch: x.unflatten(1, (2, 12))[:, 1])
    assert assert_replays(model, kernels).segments == 1


@pytest.mark.parametrize("wanted", [[], [299], [0, 1, 2, 150, 170, 299], [70, 3, 70], range(300)])
@pytest.mark.parametrize("ending", ["kernels", "torch", "another view"])
def test_the_wanted_rows_are_as_in_a_whole_replay(ops, kernels, wanted, ending):
    table, matrix = ops.dense(torch.randn(50, 24)), ops.dense(torch.randn(24, 24))

    def model(batch):
        x = ops.activation(matrix.linear(table.rows(batch.token_ids), None), "silu")
        if ending == "another view":
            return x.view(-1, 12)[: len(x)]
        return x.flip(0) if ending == "torch" else x

    replay, batch = Replay(model, make_batch, kernels, 300), make_batch(300)
    replay(make_batch(300))
    found, expected = replay(batch, np.array(wanted, np.int32)), model(batch)
    assert torch.equal(found[list(wanted)], expected[list(wanted)])
    skips = ending == "kernels" and len(wanted) < 300
    assert torch.equal(found, expected) != skips


class Gates(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in {"table": (50, 21), "weight": (5, 21), "bias": (5,)}.items():
            self.register_buffer(name, torch.randn(shape))

    def forward(self, batch):
        x = self.table[batch.token_ids]
        products = (functional.linear(x, self.weight), functional.linear(x, self.weight[:3], self.bias[:3]))
        gates = (x.sigmoid(), functional.silu(x[:, 2:]), functional.gelu(x), functional.gelu(x, approximate="tanh"))
        turned = x.view(-1, 3, 7).mT.sigmoid().mT.view(-1, 21)
        return torch.cat([*products, *gates, turned], dim=1)


@torch.no_grad()
def test_torch_ops_that_round_by_the_batch_become_kernels(kernels):
    model = Gates()
    replay = Replay(WithSubstitutes(model, kernels), make_batch, kernels, 300)
    batch = make_batch(67)
    together = replay(batch).clone()
    torch.testing.assert_close(together, model(batch))
    alone = [replay(batch._replace(token_ids=each.clone())).clone() for each in batch.token_ids.split(1)]
    assert torch.equal(torch.cat(alone), together)


def test_a_collective_is_replayed(ops, kernels):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)

    def gather(x, batch):
        gathered = torch.empty_like(x)  # nothing but the collective fills it
        group.allgather([[gathered]], [x]).wait()
        return gathered

    with torch.inference_mode():
        assert assert_replays(between_kernels(ops, gather), kernels).segments == 3


@pytest.mark.parametrize(
    "middle",
    [
        lambda x, batch: x * x.sum().item(),
        lambda x, batch: x * batch.positions.tolist()[0],
        lambda x, batch: x + x[x > 0].sum(),
        lambda x, batch: x + 1 if len(x) > 4 else x,
        lambda x, batch: x + 1 if len(x) == 1 else x,
        lambda x, batch: x / len(x) ** 0.5,
        lambda x, batch: (x @ x.T) @ x,
    ],
)
def test_what_cannot_be_replayed_is_noticed(ops, kernels, middle):
    with torch.inference_mode(), pytest.raises(NotReplayableError):
        Replay(between_kernels(ops, middle), make_batch, kernels, 300)


def test_a_step_larger_than_planned_is_refused(ops, kernels):
    with pytest.raises(ValueError, match="301 tokens exceeds the 300"):
        assert_replays(between_kernels(ops, lambda x, batch: x), kernels)(make_batch(301))


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt2", "tiny_bert"])
def test_a_model_replays_in_one_call_with_the_bits_of_eager(request, model):
    replayed, eager = (LLM(request.getfixturevalue(model), enforce_eager=eager) for eager in (False, True))
    assert replayed._factory.runtime.engine._executor._runner.model.segments == 1
    assert not isinstance(eager._factory.runtime.engine._executor._runner.model, Replay)
    prompts = random_prompts(1, 40, 17, vocabulary=range(5, 100))
    if model == "tiny_bert":
        assert replayed.embed(prompts) == eager.embed(prompts)
    else:
        assert answers(replayed.generate(prompts, greedy())) == answers(eager.generate(prompts, greedy()))


def test_a_model_that_cannot_be_replayed_runs_eagerly_and_says_so(tiny_llama, llm, monkeypatch, caplog):
    prompts = random_prompts(9)
    expected, forward = answers(llm.generate(prompts, greedy())), LlamaLayer.forward
    monkeypatch.setattr(LlamaLayer, "forward", lambda self, x, *rest: forward(self, x, *rest) if x.sum() else None)
    with caplog.at_level(logging.WARNING):
        assert answers(LLM(tiny_llama, dtype="float32").generate(prompts, greedy())) == expected
    assert "runs eagerly" in caplog.text


@pytest.mark.parametrize(
    ("module", "name"),
    [("torch.utils._pytree", "tree_unflatten"), ("torch.utils._python_dispatch", None)],
    ids=["a function", "a module"],
)
def test_it_runs_eagerly_and_says_so_if_torch_moves_a_private_name(tiny_llama, llm, monkeypatch, caplog, module, name):
    prompts = random_prompts(9)
    expected = answers(llm.generate(prompts, greedy()))
    # The plugin is imported afresh, so an import at the top of any of its modules would fail here.
    for own in ("_platform", "_runners", "_replay", "_recording"):
        monkeypatch.delitem(sys.modules, f"hotshoe_cpu.{own}")
        monkeypatch.delattr(f"hotshoe_cpu.{own}")
    if name:
        monkeypatch.delattr(sys.modules[module], name)
    else:
        monkeypatch.setitem(sys.modules, module, None)
    with caplog.at_level(logging.WARNING):
        assert answers(LLM(tiny_llama, dtype="float32").generate(prompts, greedy())) == expected
    assert "runs eagerly" in caplog.text
    assert module in caplog.text
