"""The second half of `verify`: a model's whole answer on a device, against the host's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotshoe._api.request_factory import RequestFactory
from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.params import SamplingParams
from hotshoe.conformance._agreement import generate, pool, require_same_logprobs
from hotshoe.conformance._compare import MismatchError, logprob_tolerance, require, require_close, value_tolerance
from hotshoe.conformance._platforms import ReferencePlatform
from hotshoe.engine.prompts import Tokenization
from hotshoe.engine.startup.build import start
from hotshoe.plugin import Platform, Precision

_GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)
_DEPTH_ALLOWANCE = 5  # a real model's many layers add up their rounding


def _logprobs_after_image(factory: RequestFactory, prompt: object) -> Tensor:
    """Score the text after the image, and a forced reply, since token ids cannot replay another engine's."""
    _, token_ids, images = factory.runtime.generation().tokenize(prompt, Tokenization.parse(None))
    (result,) = generate(factory, [prompt], replace(_GREEDY, allowed_token_ids=token_ids[-1:]))
    sample = result.outputs[0]
    rows = [*(result.prompt_logprobs or ()), *(sample.logprobs or ())]
    scored = list(zip(rows, token_ids + sample.token_ids, strict=True))[images[-1].end :]
    return torch.tensor([row[token].logprob for row, token in scored if row])


def answer(factory: RequestFactory, prompt: object) -> Any:
    if not isinstance(prompt, str):
        return _logprobs_after_image(factory, prompt)
    return generate(factory, [prompt], _GREEDY)[0] if factory.runtime.task == "generate" else pool(factory, [prompt])


@dataclass(frozen=True)
class WholeRuns:
    """Compares whole answers, which shows faults in the runner's padding, graphs and compilation."""

    name: str
    platform: Platform
    plugins: Plugins
    prompt: object

    def compare(self, args: EngineArgs, precision: Precision, *, may_round: bool) -> str | None:
        """Say what is wrong, if anything. `may_round` is whether a weight allows integer products."""
        fault = self._against_the_host(args, precision)
        if fault and may_round and "float32" in self.platform.capabilities().dtypes:
            # Activations of 8 bits move a logprob as far as a fault does, and no reference would round them alike.
            # So the host judges a run that keeps them exact, and the ops that were just checked judge this one.
            fault = self._against_the_host(replace(args, dtype="float32"), self.platform.precision("float32"))
            fault = fault or self._against(args, precision, partial(self._start, replace(args, enforce_eager=True)))
        return fault

    def _start(self, args: EngineArgs) -> RequestFactory:
        return RequestFactory(start(args, self.name, self.platform, self.plugins))

    def _against_the_host(self, args: EngineArgs, precision: Precision) -> str | None:
        plain = replace(args, dtype="auto", block_size=None, gpu_memory_utilization=None)
        return self._against(
            args, precision, lambda: RequestFactory(start(plain, "the host", ReferencePlatform(), self.plugins))
        )

    def _against(self, args: EngineArgs, precision: Precision, new_judge: Callable[[], RequestFactory]) -> str | None:
        """Say how the device's answer differs from the judge's, which starts once the device's engine is gone."""
        types = (precision.products or precision.activations, precision.cache)
        allowed = _DEPTH_ALLOWANCE * logprob_tolerance(*types)
        try:
            ours = answer(self._start(args), self.prompt)
            judge = new_judge()
            if not isinstance(self.prompt, str):
                gap = float((ours - answer(judge, self.prompt)).abs().max())
                require(gap <= allowed, f"a logprob after the image is off by {gap:.2g}, and {allowed:g} is allowed")
            elif isinstance(ours, Tensor):
                expected = answer(judge, self.prompt)
                require_close("the output", ours, expected, _DEPTH_ALLOWANCE * value_tolerance(types[0]))
            else:
                require_same_logprobs(ours, judge, allowed)
        except MismatchError as error:
            return str(error)
        return None
