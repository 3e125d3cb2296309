"""How far quantised models stray from the float32 one: mean KL divergence over every position of real text."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import models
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
    print("| Weights | Hotshoe | llama.cpp |\n|---|---|---|")
    for bits in (8, 4):
        with tempfile.TemporaryDirectory() as folder, closing(peers.llama_cpp(model, "small", bits)) as peer:
            peer.call("save_logits", passages, f"{folder}/logits.npy")
            theirs = divergence(torch.from_numpy(np.load(f"{folder}/logits.npy"))[:, :-1])
        ours = divergence(own_logprobs(model, f"int{bits}", passages))
        print(f"| {bits}-bit | {ours:.4f} | {theirs:.4f} (Q{bits}_0) |", flush=True)


def own_logprobs(model: Path, quantization: str, passages: list[list[int]]) -> Tensor:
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
