"""The steps of a draft model: a sequence as that model sees it, and the step that several of them make."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hotshoe.engine.executor import DraftReport, DraftStep
from hotshoe.engine.generation.request import GenerationSequence
from hotshoe.engine.generation.sampling import SamplingBuilder
from hotshoe.engine.generation.step_builder import StepBuilder
from hotshoe.engine.scheduling.scheduler import SchedulerConfig
from hotshoe.engine.scheduling.sequence import Chunk, TokenSequence
from hotshoe.engine.scheduling.window_blocks import NO_WINDOWS
from hotshoe.plugin import LogitBias, Sampling


class DraftSequence(TokenSequence):
    """A running sequence and its draft so far. `computed` counts the tokens in the draft model's cache."""

    __slots__ = ("guesses", "odds", "seen", "target", "target_blocks")
    scores_prompt = False

    def __init__(self, target: GenerationSequence) -> None:
        super().__init__([], target.max_length)
        self.target = target
        self.target_blocks: array[int] = target.blocks
        """The target gets another array whenever it loses its blocks."""
        self.seen = len(target.tokens)
        """The length of the text that the guesses continue."""
        self.guesses: list[tuple[int, int]] = []
        """Each token with its grade of confidence. The last may have been left out of the target's draft."""
        self.odds = 1.0
        """That all the guesses are right."""

    @property
    def is_greedy(self) -> bool:
        return not self.target.params.temperature


class DraftStepBuilder(StepBuilder):
    """Builds steps from chunks of `DraftSequence`s."""

    def __init__(self, config: SchedulerConfig, vocab_size: int, draft: DraftReport) -> None:
        # A guess may be wrong, so none goes into a table of token counts.
        limits = replace(draft.limits, penalties_on_device=False)
        windows = config.windows if draft.shares_cache else NO_WINDOWS
        config = SchedulerConfig(
            step_tokens=config.step_tokens,
            sequences=config.sequences,
            blocks=config.blocks,
            block_size=config.block_size,
            windows=windows,
            limits=limits,
        )
        super().__init__(config, vocab_size)
        self._sampling = _DraftSamplingBuilder(config, vocab_size, draft.vocab_size)

    def build(self, chunks: Sequence[Chunk[Any]]) -> DraftStep:
        return DraftStep(**vars(super().build(chunks)))


class _DraftSamplingBuilder(SamplingBuilder):
    """Samples by the target's rules and with its random numbers, so that models that agree draw the same token."""

    def __init__(self, config: SchedulerConfig, vocab_size: int, draft_vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self._draft_vocab_size = draft_vocab_size

    def build(self, sequences: list[Any], rows: list[int], positions: list[int]) -> Sampling:
        sampling = super().build([each.target for each in sequences], rows, positions)
        sampling = replace(sampling, logprobs=0)  # how sure the draft model is of each token
        return sampling if self._draft_vocab_size == self._vocab_size else self._resized(sampling)

    def _resized(self, sampling: Sampling) -> Sampling:
        """Fit the rules to the draft's logits. Models of one family pad their vocabulary to different sizes."""
        size = self._draft_vocab_size
        top_k = np.where(sampling.top_k < min(size, self._vocab_size), sampling.top_k, size).astype(np.int32)
        bias = None
        if sampling.bias and (kept := sampling.bias.token_ids < size).any():
            bias = LogitBias(**{name: column[kept] for name, column in vars(sampling.bias).items()})
        allowed = sampling.allowed
        if allowed:
            mask = np.zeros((len(allowed.mask), size), np.bool_)
            mask[:, : self._vocab_size] = allowed.mask[:, :size]
            allowed = replace(allowed, mask=mask)
        return replace(sampling, top_k=top_k, bias=bias, allowed=allowed)
