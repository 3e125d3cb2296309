"""How far models stray from the float32 one: mean KL divergence over every position of real text."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import models
from benchmarks.contestant import Contestant
from benchmarks.peers.install import Peers
from hotshoe import EngineArgs, SamplingParams
from hotshoe._api.request_factory import RequestFactory
from hotshoe.engine.loop import Engine

_PASSAGES, _TOKENS = 12, 256


def report(peers: Peers) -> None:
    from transformers import AutoModelForCausalLM

    model = models.small_model()
    passages = [each.ids[:_TOKENS] for each in models.tokenizer(model).encode_batch(models.prose()[:_PASSAGES])]
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor(passages)).logits
    expected = reference[:, :-1].log_softmax(-1)

    def divergence(logits: Tensor) -> float:
        return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())

    print(f"Mean KL divergence from transformers in float32, over {_PASSAGES} passages of {_TOKENS} tokens.\n")

    def divergence_of(peer: Contestant) -> float:
        with tempfile.TemporaryDirectory() as folder, closing(peer):
            peer.call("save_logits", passages, f"{folder}/logits.npy")
            return divergence(torch.from_numpy(np.load(f"{folder}/logits.npy"))[:, :-1])

    print("| Weights | Hotshoe | llama.cpp | OpenVINO, default precision |\n|---|---|---|---|")
    for bits in (16, 8, 4):
        ours = divergence(own_logprobs(model, None if bits == 16 else f"int{bits}", passages))
        llama_cpp = divergence_of(peers.llama_cpp(model, "small", bits))
        openvino = divergence_of(peers.openvino(model, "small", bits))
        print(f"| {bits}-bit | {ours:.3g} | {llama_cpp:.3g} | {openvino:.3g} |", flush=True)


def own_logprobs(model: Path, quantization: str | None, passages: list[list[int]]) -> Tensor:
    """Read whole distributions from the steps' results, since the API would make an object of every logprob."""
    factory = RequestFactory.load(EngineArgs(str(model), device="cpu", quantization=quantization, max_logprobs=-1))
    engine, rows = factory.runtime.engine, []
    assert isinstance(engine, Engine)
    for passage in passages:
        (request,) = factory.generate(
            [{"prompt_token_ids": passage}], SamplingParams(max_tokens=0, prompt_logprobs=-1), None
        )
        engine.handler.add(request)
        work = engine.handler.next_work(in_flight=False)
        assert work
        ranked = engine._executor.submit(work.step, ()).result().prompt_logprobs
        token_ids, logprobs = torch.from_numpy(ranked.token_ids[:, 1:]), torch.from_numpy(ranked.logprobs[:, 1:])
        rows.append(torch.empty_like(logprobs).scatter_(1, token_ids.long(), logprobs))
        engine.reset()
    return torch.stack(rows)
