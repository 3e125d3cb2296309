"""Expected values from transformers, and small helpers for comparing with them."""

import functools
import random

import torch
from transformers import AutoModelForCausalLM

from hotshoe import SamplingParams


@functools.lru_cache(maxsize=2)
def reference_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def reference_logits(name, token_ids):
    return reference_model(str(name))(torch.tensor([token_ids])).logits[0]


def assert_matches_reference(name, result, tolerance=1e-3):
    """Every token must be transformers' greedy choice after those before it, and every logprob close to its."""
    prompt, sample = result.prompt_token_ids, result.outputs[0]
    expected = reference_logits(name, prompt + sample.token_ids).log_softmax(-1)
    assert sample.token_ids == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    rows = [*(result.prompt_logprobs or [None] * len(prompt))[1:], *sample.logprobs]
    assert len(rows) == len(expected) - 1
    errors = [
        abs(entry.logprob - expected[i, token]) for i, row in enumerate(rows) for token, entry in (row or {}).items()
    ]
    assert max(errors) < tolerance


def greedy(max_tokens=12, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2, **fields})


def random_prompts(*lengths, seed=0, vocabulary=range(3, 200)):
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(vocabulary, k=length)} for length in lengths]


def answers(results):
    """Tokens and exact logprobs: equal answers are equal bit for bit."""
    return [[(sample.token_ids, sample.logprobs) for sample in result.outputs] for result in results]


def tokens(results):
    return [[sample.token_ids for sample in result.outputs] for result in results]


def scheduler_of(llm):
    return llm._factory.runtime.engine.handler.scheduler


def assert_all_blocks_returned(llm):
    scheduler = scheduler_of(llm)
    assert not scheduler.busy
    assert scheduler.pool.available == scheduler.pool.size
    assert scheduler.host_pool.available == scheduler.host_pool.size
