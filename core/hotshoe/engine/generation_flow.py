"""Generation's side of the step loop."""

import numpy as np

from hotshoe.engine.generation_request import GenerationRequest, Sample
from hotshoe.engine.generation_step import build_step, scored_positions
from hotshoe.engine.loop import Work
from hotshoe.engine.scheduler import Scheduler, SchedulerConfig
from hotshoe.plugin import GenerationResult, TokenLogprobs
from hotshoe.text.grammar import GrammarError

_NOT_FINITE = "the model's logits are NaN or infinite; `hotshoe verify` finds the first layer that goes wrong"


class GenerationFlow:
    def __init__(self, config: SchedulerConfig, vocab_size: int) -> None:
        self.scheduler = Scheduler[Sample](config)
        self._vocab_size = vocab_size

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def add(self, request: GenerationRequest) -> None:
        for sample in request.samples:
            self.scheduler.add(sample)

    def abort(self, request: GenerationRequest) -> None:
        self._end(request, "abort")

    def next_work(self, *, in_flight: bool) -> Work | None:
        chunks = self.scheduler.schedule(in_flight=in_flight)
        if not chunks:
            return None
        step = build_step(chunks, self.scheduler.config.block_size, self._vocab_size)
        return Work(step, chunks, self.scheduler.take_swaps())

    def update(self, work: Work, result: GenerationResult) -> list[GenerationRequest]:
        changed = dict.fromkeys(self._score_prompts(work, result.prompt_logprobs) if result.prompt_logprobs else ())
        token_ids, finite = result.token_ids.tolist(), result.finite.tolist()
        for chunk in work.members:
            sample = chunk.sequence
            if chunk.sample is None or sample.finish_reason:
                continue
            changed[sample.request] = None
            if not finite[chunk.sample]:
                self._end(sample.request, "error", _NOT_FINITE)
                continue
            self.scheduler.confirm(chunk)
            try:
                sample.append(token_ids[chunk.sample], result.logprobs, chunk.sample)
            except GrammarError as error:
                self._end(sample.request, "error", f"structured_outputs could not be followed: {error}")
            if sample.finish_reason:
                self.scheduler.remove(sample)
        return list(changed)

    def recover(self, work: Work, reason: str) -> list[GenerationRequest]:
        self.scheduler.restart()
        samples: list[Sample] = [chunk.sequence for chunk in work.members]
        if len(samples) == 1 and not samples[0].finish_reason:
            self._end(samples[0].request, "error", reason)
            return [samples[0].request]
        for sample in samples:
            sample.suspect = True
        return []

    def reset(self) -> None:
        self.scheduler = Scheduler(self.scheduler.config)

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
                self._end(request, "error", _NOT_FINITE)
                failed.append(request)
                continue
            known = len(request.prompt_logprobs) - 1  # more than the chunk's start only when it is being recomputed
            likeliest = request.params.prompt_logprobs
            request.prompt_logprobs += [
                request.logprob_row(logprobs, i, likeliest) for i in lines[known - chunk.start :]
            ]
        return failed

    def _end(self, request: GenerationRequest, reason: str, error: str | None = None) -> None:
        if request.finished:
            return
        request.error = error
        for sample in request.samples:
            self.scheduler.remove(sample, failed=error is not None)
            if not sample.finish_reason:
                sample.finish(reason)
