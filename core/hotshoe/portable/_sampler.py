"""From hidden states to tokens and logprobs, on the device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import (
    AllowedTokens,
    GenerationResult,
    GenerationStep,
    LogitBias,
    Ops,
    Penalties,
    PromptScoring,
    Sampling,
    StepSize,
    TokenLogprobs,
    Transfer,
)
from hotshoe.plugin._runner import FEW_SAMPLES

_LOGIT_COPIES = 8  # a sort's values and int64 indices, cumulative sums and masks, beside the logits
# With fixed shapes, biases and penalties are applied this many at a time, and logprobs come in multiples of this.
_FIXED_EDITS = 2048
_FIXED_LOGPROBS = 20
_STRETCH = 128


class PendingSamples:
    """A step's handle. `token_ids` is still on the device, ready to feed the next step."""

    def __init__(self, token_ids: Tensor, step: GenerationStep, read: Callable[[], list[NDArray[Any]]]) -> None:
        self.token_ids = token_ids
        self._step = step
        self._read = read

    def result(self) -> GenerationResult:
        sampling, scoring = self._step.sampling, self._step.prompt_scoring
        count = len(sampling.rows)
        token_ids, totals, *reports = self._read()
        own = 3 if count and sampling.logprobs is not None else 0
        return GenerationResult(
            token_ids=token_ids[:count],
            finite=np.isfinite(totals[:count]),
            logprobs=_join_reports(reports[:own], count) if own else None,
            prompt_logprobs=_join_reports(reports[own:], len(scoring.rows)) if scoring else None,
        )


class Sampler:
    """The core's sampling rules. A runner calls it on the model's output; it never waits for the device."""

    def __init__(self, logits: Callable[[Tensor], Tensor], vocab_size: int, ops: Ops, transfer: Transfer) -> None:
        self._logits = logits
        self._vocab_size = vocab_size
        self._ops = ops
        self._transfer = transfer

    def workspace_bytes(self, size: StepSize) -> int:
        """Bound the temporary memory of one call."""
        return size.samples * self._vocab_size * 4 * _LOGIT_COPIES

    def __call__(self, hidden: Tensor, step: GenerationStep, pad_to: int | None = None) -> PendingSamples:
        """With `pad_to` samples, every shape on the device follows from that number and from `hidden`'s shape."""
        if len(step.sampling.rows):
            outputs = self._sample(hidden, step.sampling, pad_to)
        else:
            outputs = [self._transfer.upload(np.zeros(1, dtype)) for dtype in (np.int32, np.float32)]
        if step.prompt_scoring:
            outputs += self._score_prompts(hidden, step.prompt_scoring, fixed=pad_to is not None)
        return PendingSamples(outputs[0], step, self._transfer.download(outputs))

    def warm_up(self, hidden: Tensor, step: GenerationStep, pad_to: int | None = None) -> None:
        """Run a blank step's samples greedily, and then with every option that a request could bring."""
        zeros, ones = np.zeros_like(step.sampling.rows), np.ones_like(step.sampling.top_p)
        demanding = replace(
            step.sampling,
            temperature=ones,
            bias=LogitBias(samples=zeros, token_ids=zeros, values=ones),
            penalties=Penalties(samples=zeros, token_ids=zeros, repetition=ones, amounts=ones),
            allowed=AllowedTokens(samples=zeros[:1], mask=np.ones((1, self._vocab_size), np.bool_)),
            logprobs=1,
        )
        rows = np.zeros(min(len(hidden), FEW_SAMPLES), np.int32)
        scoring = PromptScoring(rows=rows, targets=rows, logprobs=1)
        self(hidden, replace(step, sampling=replace(step.sampling, rows=zeros[:0])), pad_to).result()
        self(hidden, step, pad_to).result()
        self(hidden, replace(step, sampling=demanding, prompt_scoring=scoring), pad_to).result()

    def _sample(self, hidden: Tensor, sampling: Sampling, pad_to: int | None) -> list[Tensor]:
        if pad_to is not None or len(sampling.rows) < hidden.shape[0]:  # else every row is sampled, as decodes are
            hidden = hidden.index_select(0, *self._upload((sampling.rows,), pad_to))
        logits = self._logits(hidden).float()
        totals = logits.sum(-1)  # finite only if every logit is
        # Logprobs describe the model, so they are taken before biases, penalties and temperature.
        raw = None if sampling.logprobs is None else self._ops.log_softmax(logits)
        self._adjust(logits, sampling, fixed=pad_to is not None)
        if np.count_nonzero(sampling.temperature):
            settings = (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, sampling.uniform)
            token_ids = self._ops.sample(logits, *self._upload(settings, pad_to))
        else:
            token_ids = self._ops.argmax(logits)
        report = [] if raw is None else self._report(raw, token_ids, sampling.logprobs or 0, fixed=pad_to is not None)
        return [token_ids, totals, *report]

    def _adjust(self, logits: Tensor, sampling: Sampling, *, fixed: bool) -> None:
        size = _FIXED_EDITS if fixed else None
        if bias := sampling.bias:
            for samples, ids, values in self._slices((bias.samples, bias.token_ids, bias.values), size, fixed=fixed):
                logits[samples, ids] = logits[samples, ids] + values
        if penalties := sampling.penalties:
            columns = (penalties.samples, penalties.token_ids, penalties.repetition, penalties.amounts)
            for samples, ids, repetition, amounts in self._slices(columns, size, fixed=fixed):
                seen = logits[samples, ids]
                logits[samples, ids] = torch.where(seen > 0, seen / repetition, seen * repetition) - amounts
        if allowed := sampling.allowed:
            samples, mask = self._upload((allowed.samples, allowed.mask), len(logits) if fixed else None)
            logits[samples] = logits[samples].masked_fill(~mask, -torch.inf)

    def _score_prompts(self, hidden: Tensor, scoring: PromptScoring, *, fixed: bool) -> list[Tensor]:
        outputs = []
        for rows, targets in self._slices((scoring.rows, scoring.targets), min(len(hidden), FEW_SAMPLES), fixed=fixed):
            logprobs = self._ops.log_softmax(self._logits(hidden.index_select(0, rows)).float())
            outputs += self._report(logprobs, targets, scoring.logprobs, fixed=fixed)
        return outputs

    def _report(self, logprobs: Tensor, actual: Tensor, likeliest: int, *, fixed: bool) -> list[Tensor]:
        """Overwrites `logprobs`."""
        if fixed:
            likeliest = min(self._vocab_size, max(1, -(-likeliest // _FIXED_LOGPROBS)) * _FIXED_LOGPROBS)
        token_ids = actual.long()[:, None]
        values = logprobs.gather(-1, token_ids)
        best = _largest(logprobs, likeliest) if likeliest else None
        # In place, and so in float32, which torch compares and adds up several times faster than booleans.
        ranks = logprobs.gt_(values).sum(-1).int() + 1
        if best:
            values, token_ids = torch.cat((values, best[0]), -1), torch.cat((token_ids, best[1]), -1)
        return [token_ids.int(), values, ranks]

    def _upload(self, columns: Sequence[NDArray[Any]], length: int | None) -> list[Tensor]:
        """Padding repeats the last entry, which then counts once."""
        if length is not None:
            columns = [column[np.minimum(np.arange(length), len(column) - 1)] for column in columns]
        return [self._transfer.upload(column) for column in columns]

    def _slices(self, columns: Sequence[NDArray[Any]], size: int | None, *, fixed: bool) -> Iterator[list[Tensor]]:
        size = size or len(columns[0])
        for start in range(0, len(columns[0]), size):
            yield self._upload([column[start : start + size] for column in columns], size if fixed else None)


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row. It is slow over a vocabulary, so it looks only in the stretches with the highest peaks."""
    width, device = values.shape[1], values.device
    if width < 4 * count * _STRETCH:
        return values.topk(count)
    whole = width - width % _STRETCH
    stretches = values[:, :whole].unflatten(1, (-1, _STRETCH)).amax(-1).topk(count).indices
    candidates = torch.arange(_STRETCH, device=device).add(stretches[..., None], alpha=_STRETCH).flatten(1)
    if whole < width:
        candidates = torch.cat((candidates, torch.arange(whole, width, device=device).expand(len(values), -1)), -1)
    largest, places = values.gather(-1, candidates).topk(count)
    return largest, candidates.gather(-1, places)


def _join_reports(arrays: Sequence[NDArray[Any]], count: int) -> TokenLogprobs:
    token_ids, logprobs, ranks = (
        (arrays[part] if len(arrays) == 3 else np.concatenate(arrays[part::3]))[:count] for part in range(3)
    )
    return TokenLogprobs(token_ids=token_ids, logprobs=logprobs, ranks=ranks)
