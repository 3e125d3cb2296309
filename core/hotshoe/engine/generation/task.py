"""Generation's side of the step loop."""

import logging
import time

import numpy as np

from hotshoe._types.errors import EngineError, GrammarDeadEndError
from hotshoe._types.speculative_config import SpeculativeConfig
from hotshoe.engine.executor import DraftReport, DraftStep
from hotshoe.engine.generation.model_drafter import ModelDrafter, warn_if_too_large
from hotshoe.engine.generation.ngram_drafter import NgramDrafter, least_odds
from hotshoe.engine.generation.request import GenerationRequest, GenerationSequence
from hotshoe.engine.generation.slow_masks import LateMask, SlowMasks
from hotshoe.engine.generation.step_builder import StepBuilder, scored_positions
from hotshoe.engine.loop import Cost, Work
from hotshoe.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from hotshoe.engine.scheduling.sequence import Chunk
from hotshoe.engine.scheduling.share import COMMON_SHARE
from hotshoe.plugin import GenerationResult, TokenLogprobs
from hotshoe.text.grammar import GrammarError

_logger = logging.getLogger("hotshoe")

_NOT_FINITE = "the model's logits are NaN or infinite; `hotshoe verify` finds the first layer that goes wrong"
# Drafts that would have to be surer than this are not even looked for.
_HOPELESS_ODDS = 0.85
# A generous max_tokens says little about how long a reply will be.
_USUAL_REPLY_TOKENS = 256
# Each of these adds about as much to a step as one more decode does for a small model.
_BIASES_PER_DECODE = 16384
_MASK_SECONDS_PER_DECODE = 0.0005
# Slow masks are waited for during this part of a step's time, since to sit the next step out would cost them more.
_PATIENCE_FOR_MASKS = 0.5


class GenerationHandler:
    """The `TaskHandler` for generation: it schedules steps, and hands the sampled tokens to their sequences."""

    def __init__(
        self,
        config: SchedulerConfig,
        vocab_size: int,
        speculation: SpeculativeConfig | None = None,
        draft: DraftReport | None = None,
    ) -> None:
        self.scheduler = Scheduler[GenerationSequence](config)
        self.drafted = 0
        self.accepted = 0
        """How many drafted tokens steps have checked, and how many of those were right."""
        self._vocab_size = vocab_size
        self._speculation = speculation
        self._draft = draft
        self._slow_masks = SlowMasks()
        self._step_started = self._masks_due = 0.0
        self._start_afresh()
        if draft:
            warn_if_too_large(draft, config.limits.cheap_tokens)
        if speculation and self.scheduler.most_samples == 1:
            _logger.warning("speculative_config has no effect: raise max_num_seqs, or max_num_batched_tokens, above 1")

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def add(self, request: GenerationRequest) -> None:
        _weigh(request)
        for sequence in request.samples:
            sequence.share = request.share
            if self.scheduler.config.limits.penalties_on_device:
                sequence.runs_ahead = not sequence.filter
            if not sequence.finish_reason:  # it may have run on another replica
                self.scheduler.add(sequence)
            if sequence.late_mask:
                self.scheduler.paused.add(sequence)

    def abort(self, request: GenerationRequest, failure: EngineError | None = None) -> None:
        self._end(request, "error" if failure else "abort", failure)

    def cost(self, request: GenerationRequest) -> Cost:
        config = self.scheduler.config
        first = request.samples[0]
        cached = 0
        if config.prefix_caching and first.reuses_cache:
            first.hash_full_blocks(config.block_size)
            cached = len(self.scheduler.pool.match(first.prefixes)) * config.block_size
        reply = min(first.max_length - first.prompt_length, _USUAL_REPLY_TOKENS)
        return Cost(prefill=len(first.tokens) - cached, decode=request.unfinished * max(1, reply))

    def has_started(self, request: GenerationRequest) -> bool:
        return any(sequence.cached_tokens is not None for sequence in request.samples)

    def withdraw(self, request: GenerationRequest) -> None:
        for sequence in request.samples:
            self.scheduler.remove(sequence)
            sequence.computed = sequence.awaited = 0

    def next_work(self, *, in_flight: bool) -> Work | None:
        if self.scheduler.paused and time.monotonic() < self._masks_due:
            return None
        if drafter := self._drafter:
            if in_flight and drafter.must_wait():
                return None
            if not in_flight and (work := drafter.next_work()):
                return work
        chunks = self.scheduler.schedule(in_flight=in_flight, drafts=self._speculation is not None)
        if not chunks:
            return None
        self._step_started = time.monotonic()
        return Work(self._builder.build(chunks), chunks, self.scheduler.take_swaps())

    def update(self, work: Work, result: GenerationResult) -> list[GenerationRequest]:
        if self._drafter and isinstance(work.step, DraftStep):
            self._drafter.update(work, result)
            return []
        changed: dict[GenerationRequest, None] = {}  # an ordered set
        if result.prompt_logprobs:
            changed = dict.fromkeys(self._score_prompts(work, result.prompt_logprobs))
        token_ids = result.token_ids.tolist()
        finite = result.finite.tolist()
        logprobs = result.logprobs
        scheduler = self.scheduler
        for chunk in work.members:
            sequence = chunk.sequence
            sample = chunk.sample
            if sample is None or sequence.finish_reason:
                continue
            changed[sequence.request] = None
            if not finite[sample]:
                self._end(sequence.request, "error", EngineError(_NOT_FINITE))
                continue
            scheduler.confirm(chunk)
            try:
                sequence.append(token_ids[sample], logprobs, sample)
                if chunk.draft:
                    self._check_draft(chunk, token_ids, finite, logprobs)
                if self._drafter:
                    self._drafter.learn(sequence)
                elif self._speculation and not sequence.finish_reason:
                    self._speculate(sequence, self._speculation)
            except GrammarError as error:
                self._end_at_dead_end(sequence.request, error)
            if sequence.finish_reason:
                scheduler.remove(sequence)
            elif sequence.filter:
                _weigh(sequence.request, sequence.filter.seconds_per_mask)
                if sequence.late_mask:
                    self._pause(sequence, sequence.late_mask)
        changed.update(dict.fromkeys(self.resume()))
        return list(changed)

    def resume(self) -> list[GenerationRequest]:
        ended: dict[GenerationRequest, None] = {}
        for sequence in list(self.scheduler.paused):
            if sequence.late_mask is None or sequence.late_mask.outcome is None:
                continue
            self.scheduler.paused.remove(sequence)
            try:
                sequence.take_late_mask(sequence.late_mask.outcome)
            except GrammarError as error:
                self._end_at_dead_end(sequence.request, error)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
                ended[sequence.request] = None
        return list(ended)

    def recover(self, work: Work, reason: str) -> list[GenerationRequest]:
        self.scheduler.restart()
        self._start_afresh()
        if self._drafter and isinstance(work.step, DraftStep):  # no request fails for the sake of a guess
            self._drafter.rest()
            return []
        sequences: list[GenerationSequence] = [chunk.sequence for chunk in work.members]
        if len(sequences) == 1 and not sequences[0].finish_reason:
            self._end(sequences[0].request, "error", EngineError(reason))
            return [sequences[0].request]
        for sequence in sequences:
            sequence.suspect = True
        return []

    def reset(self) -> None:
        for sequence in self.scheduler.paused:
            if sequence.late_mask:
                sequence.late_mask.is_wanted = False
        self._slow_masks = SlowMasks()
        self.scheduler = Scheduler(self.scheduler.config)
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Make the parts that remember what the device has seen."""
        self._builder = StepBuilder(self.scheduler.config, self._vocab_size)
        self._drafter: ModelDrafter | None = None
        if self._speculation and self._draft:
            most_tokens = self._speculation.num_speculative_tokens
            self._drafter = ModelDrafter(self.scheduler, self._vocab_size, self._draft, most_tokens)

    def _pause(self, sequence: GenerationSequence, mask: LateMask) -> None:
        self.scheduler.paused.add(sequence)
        self._slow_masks.add(sequence.share, mask)
        now = time.monotonic()
        self._masks_due = now + _PATIENCE_FOR_MASKS * (now - self._step_started)

    def _speculate(self, sequence: GenerationSequence, config: SpeculativeConfig) -> None:
        running, _ = self.scheduler.counts
        odds = least_odds(running, self.scheduler.config.limits.cheap_tokens)
        if odds >= _HOPELESS_ODDS or sequence.late_mask:
            sequence.draft = []
            return
        sequence.drafter = sequence.drafter or NgramDrafter(config)
        draft = sequence.drafter.draft(sequence.tokens, odds)
        if draft and sequence.filter:
            draft = sequence.filter.admit(draft)
        sequence.draft = draft

    def _check_draft(
        self, chunk: Chunk[GenerationSequence], token_ids: list[int], finite: list[bool], logprobs: TokenLogprobs | None
    ) -> None:
        """Accept drafted tokens for as long as they equal the sampled ones.

        Each sample was drawn with its own position's random number, so while the draft is right, the tokens are exactly
        those that one step after another would have given.
        """
        assert chunk.sample is not None
        sequence = chunk.sequence
        self.drafted += len(chunk.draft)
        for sample, drafted in enumerate(chunk.draft, chunk.sample + 1):
            # Logits that are not finite are left for the next step to find, without the rest of the draft.
            if sequence.finish_reason or drafted != token_ids[sample - 1] or not finite[sample]:
                return
            self.accepted += 1
            self.scheduler.accept(sequence)
            sequence.append(token_ids[sample], logprobs, sample)

    def _score_prompts(self, work: Work, logprobs: TokenLogprobs) -> list[GenerationRequest]:
        """Hand out the prompt logprobs, and return the requests that they show to have failed."""
        failed = []
        first = 0
        for chunk in work.members:
            request = chunk.sequence.request
            positions = scored_positions(chunk)
            rows = range(first, first + len(positions))
            first = rows.stop
            if not positions or chunk.sequence.finish_reason:
                continue
            if not np.isfinite(logprobs.logprobs[rows.start : rows.stop, 0]).all():
                self._end(request, "error", EngineError(_NOT_FINITE))
                failed.append(request)
                continue
            known = len(request.prompt_logprobs) - 1  # more than the chunk's start only when it is being recomputed
            likeliest = request.params.prompt_logprobs
            request.prompt_logprobs += [
                request.logprob_row(logprobs, i, likeliest) for i in rows[known - chunk.start :]
            ]
        return failed

    def _end_at_dead_end(self, request: GenerationRequest, error: GrammarError) -> None:
        self._end(request, "error", GrammarDeadEndError(f"structured_outputs could not be followed: {error}"))

    def _end(self, request: GenerationRequest, reason: str, failure: EngineError | None = None) -> None:
        if request.finished:
            return
        request.failure = failure
        for sequence in request.samples:
            self.scheduler.remove(sequence, failed=failure is not None)
            if not sequence.finish_reason:
                sequence.finish(reason)


def _weigh(request: GenerationRequest, seconds_per_mask: float = 0.0) -> None:
    """Tell the scheduler what a call's samples cost, so that it can hold back those that slow the step for all."""
    if request.share is not COMMON_SHARE:
        biases = len(request.checked.early_biases.token_ids)
        request.share.weight = 1 + biases / _BIASES_PER_DECODE + seconds_per_mask / _MASK_SECONDS_PER_DECODE
