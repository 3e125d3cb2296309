"""From hidden states to tokens and logprobs, on the device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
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
from hotshoe.plugin._steps import CountedPenalties, DenseBias, NewTokens
from hotshoe.portable._draw import draw
from hotshoe.portable._ops import PortableOps
from hotshoe.portable._penalties import (
    TokenCounts,
    add_bias,
    add_dense_bias,
    add_dense_bias_once,
    penalise_listed,
    restrict,
)
from hotshoe.portable._shapes import blank_generation_step

Launch = Callable[..., Any]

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


class _Counted(NamedTuple):
    """A step's `CountedPenalties`, as the table takes them."""

    table: TokenCounts
    width: int | None
    indices: Tensor
    settings: Tensor


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class Sampler:
    """The core's sampling rules. A runner calls it on the model's output; it never waits for the device.

    A runner that compiles sampling into the model's graph uses `inputs`, `compute` and `finish` instead.
    """

    def __init__(self, logits: Callable[[Tensor], Tensor], vocab_size: int, ops: Ops, transfer: Transfer) -> None:
        self._logits = logits
        self._vocab_size = vocab_size
        self._ops = ops
        self._transfer = transfer
        # The portable op sorts the vocabulary, since it cannot ask the device whether any row needs that.
        self._sorts = getattr(ops.sample, "__func__", None) is PortableOps.sample
        self._counts: TokenCounts | None = None
        self._held_bias: tuple[LogitBias, bool, list[list[Tensor]]] | None = None

    def workspace_bytes(self, size: StepSize) -> int:
        """Bound the temporary memory of one call."""
        return size.samples * self._vocab_size * 4 * _LOGIT_COPIES

    def __call__(self, hidden: Tensor, step: GenerationStep, pad_to: int | None = None) -> PendingSamples:
        """With `pad_to` samples, every shape on the device follows from that number and from `hidden`'s shape."""
        rows = step.sampling.rows
        computed: Sequence[Tensor] = ()
        if pad_to is None and len(rows) == hidden.shape[0]:  # every row is sampled, as decodes are
            computed = self._logits_and_totals(hidden)
        elif len(rows):
            computed = self._logits_and_totals(hidden.index_select(0, *self._upload((rows,), pad_to)))
        return self.finish(hidden, computed, step, pad_to)

    def inputs(self, step: GenerationStep, pad_to: int) -> tuple[Tensor, ...]:
        """Upload what `compute` needs of a step. The shapes and types follow from `pad_to` alone."""
        sampling = step.sampling
        if not len(sampling.rows):
            sampling = blank_generation_step([1], [1], 1).sampling
        return tuple(self._upload((sampling.rows, *_settings(sampling, with_filters=not self._sorts)), pad_to))

    def compute(self, hidden: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Apply the head and draw tokens. It is a pure function of tensors, so it can be traced with the model.

        Its results are for `finish`. The last is the tokens, which stand unless the handle has others.
        """
        rows, *settings = inputs
        logits, totals = self._logits_and_totals(hidden.index_select(0, rows))
        return logits, totals, self._draw(logits, *settings)

    def finish(
        self,
        hidden: Tensor,
        computed: Sequence[Tensor],
        step: GenerationStep,
        pad_to: int | None = None,
        launch: Launch | None = None,
    ) -> PendingSamples:
        """Do what the step asks beyond `compute`, such as penalties and logprobs, and start the download.

        All its arithmetic goes through `launch(function, *arguments)`, so a runner can compile each function. Those
        may write to their arguments, and to tensors that the sampler holds.
        """
        launch = launch or _call
        if len(step.sampling.rows):
            outputs = self._sample(computed, step.sampling, pad_to, launch)
        else:
            outputs = [self._transfer.upload(np.zeros(1, dtype)) for dtype in (np.int32, np.float32)]
        if scoring := step.prompt_scoring:
            fixed = pad_to is not None
            likeliest = self._reported(scoring.logprobs, fixed=fixed)
            size = min(hidden.shape[0], FEW_SAMPLES)
            for rows, targets in self._slices((scoring.rows, scoring.targets), size, fixed=fixed):
                outputs += launch(self._score, hidden, rows, targets, likeliest)
        return PendingSamples(outputs[0], step, self._transfer.download(outputs))

    def warm_up(self, hidden: Tensor, step: GenerationStep, pad_to: int | None = None) -> None:
        """Run a blank step's samples greedily, and then with every option that a request could bring."""
        for variant in self._variants(step, hidden.shape[0]):
            self(hidden, variant, pad_to).result()

    def _variants(self, step: GenerationStep, tokens: int) -> Iterator[GenerationStep]:
        """Yield a blank step in enough forms to reach all the arithmetic."""
        zeros, ones = np.zeros_like(step.sampling.rows), np.ones_like(step.sampling.top_p)
        counted = CountedPenalties(
            cleared=zeros[:1],
            new_tokens=NewTokens(zeros, zeros, zeros, ones),
            samples=zeros,
            lines=zeros,
            places=zeros,
            repetition=ones,
            frequency=ones,
            presence=ones,
        )
        bias = LogitBias(samples=zeros, token_ids=zeros, values=ones)
        unfiltered = replace(step.sampling, temperature=ones, top_k=zeros + self._vocab_size, bias=bias)
        demanding = replace(
            unfiltered,
            top_k=zeros + 1,
            penalties=Penalties(samples=zeros, token_ids=zeros, repetition=ones, amounts=ones),
            counted=counted if self._counts else None,
            dense_biases=(DenseBias(zeros[:1], np.zeros(self._vocab_size, np.float32)),) if self._counts else (),
            allowed=AllowedTokens(samples=zeros[:1], mask=np.ones((1, self._vocab_size), np.bool_)),
            logprobs=1,
        )
        rows = np.zeros(min(tokens, FEW_SAMPLES), np.int32)
        yield replace(step, sampling=replace(step.sampling, rows=zeros[:0]))
        yield replace(step, sampling=replace(step.sampling, bias=bias))
        yield replace(step, sampling=unfiltered)
        yield replace(step, sampling=demanding, prompt_scoring=PromptScoring(rows=rows, targets=rows, logprobs=1))

    def _allocate(self, size: StepSize, device: torch.device) -> None:
        """Make the table of token counts, for a runner whose limits say `penalties_on_device`."""
        self._counts = TokenCounts(size, self._vocab_size, device)

    def _sample(
        self, computed: Sequence[Tensor], sampling: Sampling, pad_to: int | None, launch: Launch
    ) -> list[Tensor]:
        logits, totals, *drawn = computed
        # Logprobs describe the model, so they are taken before biases, penalties and temperature.
        raw = None if sampling.logprobs is None else launch(self._ops.log_softmax, logits)
        counted = self._count_new_tokens(sampling.counted, pad_to, launch) if sampling.counted else None
        if sampling.bias or sampling.dense_biases or sampling.penalties or sampling.counted or sampling.allowed:
            self._adjust(logits, sampling, counted, pad_to, launch)
            drawn = []
        needs_sort = self._sorts and self._filters(sampling)
        if drawn and not needs_sort:
            token_ids = drawn[0]
        elif np.count_nonzero(sampling.temperature):
            settings = _settings(sampling, with_filters=needs_sort or not self._sorts)
            token_ids = launch(self._draw, logits, *self._upload(settings, pad_to))
        else:
            token_ids = launch(self._ops.argmax, logits)
        if counted:
            launch(counted.table.add_drawn, token_ids, counted.indices)
        if raw is None:
            return [token_ids, totals]
        likeliest = self._reported(sampling.logprobs or 0, fixed=pad_to is not None)
        return [token_ids, totals, *launch(_report, raw, token_ids, likeliest)]

    def _filters(self, sampling: Sampling) -> bool:
        """Say whether any sample that is not greedy uses top-k or top-p."""
        filtered = (sampling.top_k < self._vocab_size) | (sampling.top_p < 1)
        return bool(np.count_nonzero(sampling.temperature[filtered]))

    def _adjust(
        self, logits: Tensor, sampling: Sampling, counted: _Counted | None, pad_to: int | None, launch: Launch
    ) -> None:
        fixed = pad_to is not None
        size = _FIXED_EDITS if fixed else None
        if bias := sampling.bias:
            held = self._held_bias
            if held is None or held[0] is not bias or held[1] != fixed:
                slices = self._slices((bias.samples, bias.token_ids, bias.values), size, fixed=fixed)
                held = self._held_bias = bias, fixed, list(slices)
            for edits in held[2]:
                launch(add_bias, logits, *edits)
        for samples, values in sampling.dense_biases:
            add = add_dense_bias_once if fixed else add_dense_bias
            launch(add, logits, *self._upload((samples,), pad_to), self._transfer.upload(values))
        if penalties := sampling.penalties:
            columns = (penalties.samples, penalties.token_ids, penalties.repetition, penalties.amounts)
            for edits in self._slices(columns, size, fixed=fixed):
                launch(penalise_listed, logits, *edits)
        if counted:
            launch(counted.table.penalise, logits, counted.width, counted.indices, counted.settings)
        if allowed := sampling.allowed:
            launch(restrict, logits, *self._upload((allowed.samples, allowed.mask), pad_to))

    def _count_new_tokens(self, counted: CountedPenalties, pad_to: int | None, launch: Launch) -> _Counted:
        """Bring the table up to date. The rest is uploaded as two stacks, since each copy costs the host time."""
        table = self._counts
        assert table is not None
        fixed = pad_to is not None
        if len(counted.cleared):
            for (lines,) in self._slices((counted.cleared,), 1 if fixed else None, fixed=fixed):
                launch(table.clear, lines)
        if new := counted.new_tokens:
            length = _FIXED_EDITS if fixed else None
            size = length or len(new.lines)
            for start in range(0, len(new.lines), size):
                *indices, counts = (column[start : start + size] for column in new)
                launch(table.add, *self._upload(indices, length), self._counting(counts, length))
        longest = int(counted.places.max())
        width = None if fixed or longest >= table.listed_width else longest
        positions = (counted.samples, counted.lines, np.minimum(counted.places, table.listed_width - 1))
        settings = [counted.repetition]
        if fixed or np.count_nonzero(counted.frequency) or np.count_nonzero(counted.presence):
            settings += [counted.frequency, counted.presence]
        stacks = (np.array(_padded(columns, pad_to)) for columns in (positions, settings))
        return _Counted(table, width, *map(self._transfer.upload, stacks))

    def _reported(self, likeliest: int, *, fixed: bool) -> int:
        if not fixed:
            return likeliest
        return min(self._vocab_size, max(1, ceil_div(likeliest, _FIXED_LOGPROBS)) * _FIXED_LOGPROBS)

    def _upload(self, columns: Sequence[NDArray[Any]], length: int | None) -> list[Tensor]:
        return [self._transfer.upload(column) for column in _padded(columns, length)]

    def _counting(self, counts: NDArray[Any], length: int | None) -> Tensor:
        """Counts add up, so their padding is zero."""
        return self._transfer.upload(counts if length is None else np.pad(counts, (0, length - len(counts))))

    def _slices(self, columns: Sequence[NDArray[Any]], size: int | None, *, fixed: bool) -> Iterator[list[Tensor]]:
        size = size or len(columns[0])
        for start in range(0, len(columns[0]), size):
            yield self._upload([column[start : start + size] for column in columns], size if fixed else None)

    # The rest is arithmetic on tensors, and reads nothing of a step.

    def _logits_and_totals(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(hidden).float().contiguous()
        return logits, logits.sum(-1)  # a total is finite only if every logit is

    def _draw(self, logits: Tensor, temperature: Tensor, min_p: Tensor, uniform: Tensor, *filters: Tensor) -> Tensor:
        if not filters:
            return draw(logits, self._ops.argmax, temperature, min_p, uniform)
        top_k, top_p = filters
        return self._ops.sample(logits, temperature, min_p, top_k, top_p, uniform)

    def _score(self, hidden: Tensor, rows: Tensor, targets: Tensor, likeliest: int) -> list[Tensor]:
        logprobs = self._ops.log_softmax(self._logits(hidden.index_select(0, rows)).float())
        return _report(logprobs, targets, likeliest)


def _padded(columns: Sequence[NDArray[Any]], length: int | None) -> Sequence[NDArray[Any]]:
    """Padding repeats the last entry, which then counts once."""
    if length is None:
        return columns
    entries = np.minimum(np.arange(length), len(columns[0]) - 1)
    return [column[entries] for column in columns]


def _settings(sampling: Sampling, *, with_filters: bool) -> tuple[NDArray[Any], ...]:
    settings = (sampling.temperature, sampling.min_p, sampling.uniform)
    return (*settings, sampling.top_k, sampling.top_p) if with_filters else settings


def _report(logprobs: Tensor, actual: Tensor, likeliest: int) -> list[Tensor]:
    """Overwrites `logprobs`."""
    token_ids = actual.long()[:, None]
    values = logprobs.gather(-1, token_ids)
    best = _largest(logprobs, likeliest) if likeliest else None
    # In place, and so in float32, which torch compares and adds up several times faster than booleans.
    ranks = logprobs.gt_(values).sum(-1).int() + 1
    if best:
        values, token_ids = torch.cat((values, best[0]), -1), torch.cat((token_ids, best[1]), -1)
    return [token_ids.int(), values, ranks]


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
