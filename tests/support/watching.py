"""Watching an engine on the simulated accelerator."""

import random

from hotshoe import SamplingParams


def model_of(llm):
    return llm._factory.runtime.engine._executor.model


def syncs_in_forward_passes(llm, simulator):
    """Returns a list that gains, for each later forward pass, the number of host syncs inside it."""
    counts, model = [], model_of(llm)
    model.register_forward_pre_hook(lambda *_: counts.append(simulator.syncs))
    model.register_forward_hook(lambda *_: counts.append(simulator.syncs - counts.pop()))
    return counts


def mixed_requests(count, longest):
    """Prompts of every length, many with a shared start, and every kind of sampling option."""
    rng = random.Random(0)
    shared = rng.choices(range(3, 200), k=longest)
    options = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "n": 2},
        {"min_p": 0.1, "logprobs": 20},
        {"temperature": 0, "logprobs": 0, "prompt_logprobs": 3},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"logit_bias": {7: 2, 9: -3}, "min_tokens": 1},
        {"allowed_token_ids": range(20, 60), "logit_bias": dict.fromkeys(range(40), 1)},
    ]
    prompts, params = [], []
    for index in range(count):
        length = rng.choice([1, 2, rng.randint(1, 40), rng.randint(1, longest - 1)])
        start = shared[: rng.randint(0, length)]
        prompts.append({"prompt_token_ids": start + rng.choices(range(3, 200), k=length - len(start))})
        params.append(SamplingParams(max_tokens=rng.randint(1, 8), seed=index, **rng.choice(options)))
    return prompts, params
