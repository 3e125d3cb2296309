"""Whether two engines that hold the same model give the same answers."""

from collections.abc import Sequence

import numpy as np
import torch

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.outputs import RequestOutput
from hotshoe._types.params import PoolingParams, SamplingParams
from hotshoe.conformance._compare import require, require_close
from hotshoe.engine.loop import Engine, Request


def single_engine(factory: RequestFactory) -> Engine:
    engine = factory.runtime.engine
    assert isinstance(engine, Engine), "a device is checked without replicas"
    return engine


def finish(factory: RequestFactory, requests: Sequence[Request]) -> None:
    engine = single_engine(factory)
    for _ in engine.run(requests):
        pass
    for request in requests:
        require(request.failure is None, f"a request failed in the runner: {request.failure}")
    # The engine retries a failed step's requests alone, which would hide a runner that cannot run batches.
    require(engine.last_step_error is None, f"a step failed in the runner: {engine.last_step_error}")


def generate(
    factory: RequestFactory, prompts: Sequence[object], params: object, lora: object = None
) -> list[RequestOutput]:
    requests = factory.generate(prompts, params, None, lora)
    finish(factory, requests)
    return [request.take_delta() for request in requests]


def pool(factory: RequestFactory, prompts: Sequence[object]) -> torch.Tensor:
    requests = factory.pool(None, prompts, PoolingParams(use_activation=False), None)
    finish(factory, requests)
    return torch.from_numpy(np.vstack([request.vector for request in requests]))


def require_same_vectors(
    ours: RequestFactory, reference: RequestFactory, prompts: Sequence[object], tolerance: float
) -> None:
    require_close("the pooling runner's output", pool(ours, prompts), pool(reference, prompts), tolerance)


def require_same_logprobs(
    result: RequestOutput, reference: RequestFactory, tolerance: float, *, greedy: bool = True, lora: object = None
) -> None:
    """Have the reference score the same tokens, so that one near tie cannot send the two engines apart."""
    sample = result.outputs[0]
    prompt_length = len(result.prompt_token_ids)
    token_ids = result.prompt_token_ids + sample.token_ids
    (scored,) = generate(
        reference, [{"prompt_token_ids": token_ids}], SamplingParams(max_tokens=0, prompt_logprobs=1), lora
    )
    rows = [*(result.prompt_logprobs or [None] * prompt_length), *(sample.logprobs or ())]
    for position, (token_id, ours, theirs) in enumerate(
        zip(token_ids, rows, scored.prompt_logprobs or (), strict=True)
    ):
        if ours is None or theirs is None:
            continue
        stage = "a prompt step" if position <= prompt_length else "a decode step"
        where = f"in {stage} of the generation runner, token {position} of a request with a prompt of {prompt_length}"
        error = abs(ours[token_id].logprob - theirs[token_id].logprob)
        require(error <= tolerance, f"{where} has a logprob that is off by {error:.2g}; {tolerance:g} is allowed")
        lead = max(entry.logprob for entry in theirs.values()) - theirs[token_id].logprob
        require(not greedy or position < prompt_length or lead <= 2 * tolerance, f"{where} is not the greedy choice")
