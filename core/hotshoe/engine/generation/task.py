"""Generation's side of the step loop."""

import logging

import numpy as np

from hotshoe._types.errors import EngineError, GrammarDeadEndError
from hotshoe._types.speculative_config import SpeculativeConfig
from hotshoe.engine.generation.ngram_drafter import NgramDrafter, least_odds
from hotshoe.engine.generation.request import GenerationRequest, GenerationSequence
from hotshoe.engine.generation.step_builder import StepBuilder, scored_positions
from hotshoe.engine.loop import Work
from hotshoe.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from hotshoe.engine.scheduling.sequence import Chunk
from hotshoe.plugin import GenerationResult, TokenLogprobs
from hotshoe.text.grammar import GrammarError

_logger = logging.getLogger("hotshoe")

_NOT_FINITE = "the model's logits are NaN or infinite; `hotshoe verify` finds the first layer that goes wrong"
# Drafts that would have to be surer than this are not even looked for.
_HOPELESS_ODDS = 0.85


class GenerationHandler:
    def __init__(self, config: SchedulerConfig, vocab_size: int, speculation: SpeculativeConfig | None = None) -> None:
        self.scheduler = Scheduler[GenerationSequence](config)
        self.drafted = 0
        self.accepted = 0
        """How many drafted tokens steps have checked, and how many of those were right."""
        self._vocab_size = vocab_size
        self._speculation = speculation
        self._builder = StepBuilder(config, vocab_size)
        if speculation and self.scheduler.most_samples == 1:
            _logger.warning("speculative_config has no effect: raise max_num_seqs, or max_num_batched_tokens, above 1")

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def add(self, request: GenerationRequest) -> None:
        for sample in request.samples:
            self.scheduler.add(sample)

    def abort(self, request: GenerationRequest) -> None:
        self._end(request, "abort")

    def next_work(self, *, in_flight: bool) -> Work | None:
        chunks = self.scheduler.schedule(in_flight=in_flight, drafts=self._speculation is not None)
        return Work(self._builder.build(chunks), chunks, self.scheduler.take_swaps()) if chunks else None

    def update(self, work: Work, result: GenerationResult) -> list[GenerationRequest]:
        changed = dict.fromkeys(self._score_prompts(work, result.prompt_logprobs) if result.prompt_logprobs else ())
        token_ids, finite, logprobs = result.token_ids.tolist(), result.finite.tolist(), result.logprobs
        scheduler = self.scheduler
        for chunk in work.members:
            sample, line = chunk.sequence, chunk.sample
            if line is None or sample.finish_reason:
                continue
            changed[sample.request] = None
            if not finite[line]:
                self._end(sample.request, "error", EngineError(_NOT_FINITE))
                continue
            scheduler.confirm(chunk)
            try:
                sample.append(token_ids[line], logprobs, line)
                if chunk.draft:
                    self._check_draft(chunk, token_ids, finite, logprobs)
                if self._speculation and not sample.finish_reason:
                    self._speculate(sample, self._speculation)
            except GrammarError as error:
                self._end(
                    sample.request, "error", GrammarDeadEndError(f"structured_outputs could not be followed: {error}")
                )
            if sample.finish_reason:
                scheduler.remove(sample)
        return list(changed)

    def recover(self, work: Work, reason: str) -> list[GenerationRequest]:
        self.scheduler.restart()
        samples: list[GenerationSequence] = [chunk.sequence for chunk in work.members]
        if len(samples) == 1 and not samples[0].finish_reason:
            self._end(samples[0].request, "error", EngineError(reason))
            return [samples[0].request]
        for sample in samples:
            sample.suspect = True
        return []

    def reset(self) -> None:
        self.scheduler = Scheduler(self.scheduler.config)
        self._builder = StepBuilder(self.scheduler.config, self._vocab_size)

    def _speculate(self, sample: GenerationSequence, config: SpeculativeConfig) -> None:
        odds = least_odds(self.scheduler.counts[0], self.scheduler.config.limits.cheap_tokens)
        if odds >= _HOPELESS_ODDS:
            sample.draft = []
            return
        sample.drafter = sample.drafter or NgramDrafter(config)
        draft = sample.drafter.draft(sample.tokens, odds)
        sample.draft = sample.filter.admit(draft) if draft and sample.filter else draft

    def _check_draft(
        self, chunk: Chunk[GenerationSequence], token_ids: list[int], finite: list[bool], logprobs: TokenLogprobs | None
    ) -> None:
        """Each line was drawn with its own position's random number, so while the draft is right, the tokens are
        exactly those that one step after another would have given.
        """
        assert chunk.sample is not None
        sample = chunk.sequence
        self.drafted += len(chunk.draft)
        for line, drafted in enumerate(chunk.draft, chunk.sample + 1):
            # Logits that are not finite are left for the next step to find, without the rest of the draft.
            if sample.finish_reason or drafted != token_ids[line - 1] or not finite[line]:
                return
            self.accepted += 1
            self.scheduler.accept(sample)
            sample.append(token_ids[line], logprobs, line)

    def _score_prompts(self, work: Work, logprobs: TokenLogprobs) -> list[GenerationRequest]:
        """Hand out the prompt logprobs, and return the requests that they show to have failed."""
        failed, first = [], 0
        for chunk in work.members:
            request, positions = chunk.sequence.request, scored_positions(chunk)
            lines = range(first, first + len(positions))
            first = lines.stop
            if not positions or chunk.sequence.finish_reason:
                continue
            if not np.isfinite(logprobs.logprobs[lines.start : lines.stop, 0]).all():
                self._end(request, "error", EngineError(_NOT_FINITE))
                failed.append(request)
                continue
            known = len(request.prompt_logprobs) - 1  # more than the chunk's start only when it is being recomputed
            likeliest = request.params.prompt_logprobs
            request.prompt_logprobs += [
                request.logprob_row(logprobs, i, likeliest) for i in lines[known - chunk.start :]
            ]
        return failed

    def _end(self, request: GenerationRequest, reason: str, failure: EngineError | None = None) -> None:
        if request.finished:
            return
        request.failure = failure
        for sample in request.samples:
            self.scheduler.remove(sample, failed=failure is not None)
            if not sample.finish_reason:
                sample.finish(reason)
