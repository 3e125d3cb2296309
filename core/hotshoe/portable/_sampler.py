"""From hidden states to tokens and logprobs, on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.plugin import GenerationResult, GenerationStep, Ops, PromptScoring, Sampling, StepSize, TokenLogprobs
from hotshoe.portable._transfer import to_device, to_host

_SCORED_ROWS = 64  # prompt positions whose logits exist at once
_LOGIT_COPIES = 8  # a sort's values and int64 indices, cumulative sums and masks, beside the logits


class _DeviceLogprobs(NamedTuple):
    token_ids: Tensor
    logprobs: Tensor
    ranks: Tensor

    def read(self) -> TokenLogprobs:
        token_ids, logprobs, ranks = map(to_host, self)
        return TokenLogprobs(token_ids=token_ids, logprobs=logprobs, ranks=ranks)


@dataclass(frozen=True)
class PendingSamples:
    """A step's handle. `token_ids` is still on the device, ready to feed the next step."""

    token_ids: Tensor
    _finite: Tensor
    _logprobs: _DeviceLogprobs | None
    _prompt_logprobs: _DeviceLogprobs | None

    def result(self) -> GenerationResult:
        return GenerationResult(
            token_ids=to_host(self.token_ids),
            finite=to_host(self._finite),
            logprobs=self._logprobs.read() if self._logprobs else None,
            prompt_logprobs=self._prompt_logprobs.read() if self._prompt_logprobs else None,
        )


class Sampler:
    """The core's sampling rules. A runner calls it on the model's output; it never waits for the device."""

    def __init__(self, logits: Callable[[Tensor], Tensor], vocab_size: int, ops: Ops, device: torch.device) -> None:
        self._logits = logits
        self._vocab_size = vocab_size
        self._ops = ops
        self._device = device

    def workspace_bytes(self, size: StepSize) -> int:
        """Bound the temporary memory of one call."""
        rows = min(size.tokens, max(size.sequences, _SCORED_ROWS))
        return rows * self._vocab_size * 4 * _LOGIT_COPIES

    def __call__(self, hidden: Tensor, step: GenerationStep) -> PendingSamples:
        prompt_logprobs = self._score_prompts(hidden, step.prompt_scoring) if step.prompt_scoring else None
        sampling = step.sampling
        if not len(sampling.rows):
            nothing = to_device(sampling.rows, self._device)
            return PendingSamples(nothing, nothing.bool(), None, prompt_logprobs)

        logits = self._logits(hidden.index_select(0, to_device(sampling.rows, self._device))).float()
        finite = logits.sum(-1).isfinite()
        # Logprobs describe the model, so they are taken before biases, penalties and temperature.
        raw = None if sampling.logprobs is None else self._ops.log_softmax(logits)
        self._adjust(logits, sampling)
        if sampling.temperature.any():
            settings = (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, sampling.uniform)
            token_ids = self._ops.sample(logits, *(to_device(values, self._device) for values in settings))
        else:
            token_ids = self._ops.argmax(logits)
        logprobs = None if raw is None else _report(raw, token_ids, sampling.logprobs or 0)
        return PendingSamples(token_ids, finite, logprobs, prompt_logprobs)

    def _adjust(self, logits: Tensor, sampling: Sampling) -> None:
        device = self._device
        if bias := sampling.bias:
            where = (to_device(bias.samples, device), to_device(bias.token_ids, device))
            logits[where] = logits[where] + to_device(bias.values, device)
        if penalties := sampling.penalties:
            where = (to_device(penalties.samples, device), to_device(penalties.token_ids, device))
            seen, repetition = logits[where], to_device(penalties.repetition, device)
            shrunk = torch.where(seen > 0, seen / repetition, seen * repetition)
            logits[where] = shrunk - to_device(penalties.amounts, device)
        if allowed := sampling.allowed:
            samples = to_device(allowed.samples, device)
            logits[samples] = logits[samples].masked_fill(~to_device(allowed.mask, device), -torch.inf)

    def _score_prompts(self, hidden: Tensor, scoring: PromptScoring) -> _DeviceLogprobs:
        rows, targets = to_device(scoring.rows, self._device), to_device(scoring.targets, self._device)
        slices = []
        for start in range(0, len(scoring.rows), _SCORED_ROWS):
            part = slice(start, start + _SCORED_ROWS)
            logits = self._logits(hidden.index_select(0, rows[part])).float()
            slices.append(_report(self._ops.log_softmax(logits), targets[part], scoring.logprobs))
        return _DeviceLogprobs(*(torch.cat(column) for column in zip(*slices, strict=True)))


def _report(logprobs: Tensor, actual: Tensor, likeliest: int) -> _DeviceLogprobs:
    token_ids = actual.long()[:, None]
    values = logprobs.gather(-1, token_ids)
    ranks = (logprobs > values).sum(-1, dtype=torch.int32) + 1
    if likeliest:
        top = logprobs.topk(likeliest, dim=-1)
        token_ids, values = torch.cat((token_ids, top.indices), -1), torch.cat((values, top.values), -1)
    return _DeviceLogprobs(token_ids.int(), values, ranks)
