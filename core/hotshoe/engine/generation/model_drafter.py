"""Speculation with a draft model: when it runs, for which sequences, and how far.

Costs are counted in tokens. A step of the target for n sequences yields n, so work that takes a fifth as long has to
yield n / 5.
"""

import bisect
import logging
import math

from hotshoe._util.arithmetic import ceil_div
from hotshoe.engine.executor import DraftReport
from hotshoe.engine.generation.draft_steps import DraftSequence, DraftStepBuilder
from hotshoe.engine.generation.request import GenerationSequence
from hotshoe.engine.loop import Work
from hotshoe.engine.scheduling.scheduler import Scheduler
from hotshoe.engine.scheduling.step_budget import StepBudget
from hotshoe.plugin import GenerationResult

_logger = logging.getLogger("hotshoe")

# What a step takes whatever the model's size, as a share of the target's step.
_STEP_OVERHEAD = 0.08
# A guess is graded by the probability that the draft model gave it.
_GRADE_LOGPROBS = tuple(map(math.log, (0.15, 0.3, 0.5, 0.7, 0.9)))
_PRIOR_ODDS = (0.3, 0.45, 0.65, 0.8, 0.95, 0.99)
_PRIOR_RATE = 0.8
_PRIOR_RATE_OF_COPY = 0.92
_LEARNING_RATE = 0.04
# For each token that was not guessed at. It is slow, so that a poor draft model is tried again only now and then.
_FORGETTING_RATE = 0.002
# A generous max_tokens says little about how long a reply will be.
_USUAL_REPLY_TOKENS = 256


class Acceptance:
    """How often guesses have lately been right: `rate` of all, and `odds` by the draft model's confidence."""

    def __init__(self, prior_rate: float) -> None:
        self.prior_rate = prior_rate
        self.rate = prior_rate
        self.odds = list(_PRIOR_ODDS)

    def learn(self, grade: int, *, right: bool) -> None:
        self.rate += (right - self.rate) * _LEARNING_RATE
        self.odds[grade] += (right - self.odds[grade]) * _LEARNING_RATE

    def forget(self) -> None:
        self.rate += (self.prior_rate - self.rate) * _FORGETTING_RATE


class ModelDrafter:
    """Fills the running sequences' `draft`, a token for each step of the draft model, ahead of the target's step."""

    def __init__(
        self, scheduler: Scheduler[GenerationSequence], vocab_size: int, draft: DraftReport, most_tokens: int
    ) -> None:
        self._step_cost = step_cost(draft)
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._draft = draft
        self._most_tokens = most_tokens
        self._builder = DraftStepBuilder(scheduler.config, vocab_size, draft)
        self._acceptance = {is_greedy: Acceptance(_prior_rate(draft)) for is_greedy in (False, True)}
        self._sequences: dict[GenerationSequence, DraftSequence] = {}
        self._prefix_in_block: dict[int, bytes] = {}
        """What the full blocks of the draft model's own cache hold. The target may have put other text in its own."""
        self._is_running = False

    def must_wait(self) -> bool:
        """Say whether the step in flight must be read first, since a draft starts from its token."""
        return self._is_running or bool(self._worth_a_step())

    def next_work(self) -> Work | None:
        """Return a step of the draft model, or None when it is the target's turn."""
        sequences = self._worth_a_step()
        if not sequences:
            return None
        config = self._scheduler.config
        step = StepBudget[DraftSequence](config.step_tokens, self._draft.limits, config.block_size, prompts_only=False)
        # Those that lag go first, so that they have caught up before any guessing, and share its steps.
        lagging = [each for each in sequences if each.computed + 1 < each.seen]
        for sequence in lagging or sequences:
            if self._prepare(sequence) and (count := step.offer(sequence)):
                first_block = sequence.computed // config.block_size
                step.add(sequence, count)
                sequence.blocks = sequence.target.blocks[: ceil_div(sequence.computed, config.block_size)]
                for block in sequence.blocks[first_block:]:
                    self._prefix_in_block.pop(block, None)
        if not step.chunks:
            return None
        self._is_running = True
        return Work(self._builder.build(step.chunks), step.chunks)

    def update(self, work: Work, result: GenerationResult) -> None:
        """Take the guesses of a step of the draft model."""
        self._is_running = False
        for chunk in work.members:
            sequence: DraftSequence = chunk.sequence
            sequence.awaited = 0
            if (
                chunk.sample is None
                or chunk.end < sequence.seen
                or sequence.target.blocks is not sequence.target_blocks
            ):
                continue
            assert result.logprobs is not None
            token_id = result.token_ids.item(chunk.sample)
            if not result.finite[chunk.sample] or token_id >= self._vocab_size:
                token_id = -1
            self._add_guess(sequence, token_id, result.logprobs.logprobs.item(chunk.sample, 0))

    def learn(self, target: GenerationSequence) -> None:
        """Compare the guesses with the tokens that the target has just been given."""
        target.draft = []
        sequence = self._sequences.get(target)
        if sequence is None:
            return
        acceptance = self._acceptance[sequence.is_greedy]
        if not sequence.guesses:
            acceptance.forget()
        agreed = sequence.seen
        for (guess, grade), token_id in zip(sequence.guesses, target.tokens[sequence.seen :], strict=False):
            acceptance.learn(grade, right=guess == token_id)
            if guess != token_id:
                break
            agreed += 1
        sequence.seen = len(target.tokens)
        sequence.guesses = []
        sequence.odds = 1.0
        if target.finish_reason:
            del self._sequences[target]
        elif self._draft.shares_cache:
            sequence.computed = sequence.seen - 1
        else:
            sequence.computed = min(sequence.computed, agreed, sequence.seen - 1)
            self._record_full_blocks(sequence)

    def rest(self) -> None:
        """Draft nothing for some hundred tokens."""
        for acceptance in self._acceptance.values():
            acceptance.rate = 0.0

    def _row_cost(self) -> float:
        running, _ = self._scheduler.counts
        return row_cost(running, self._scheduler.config.limits.cheap_tokens)

    def _worth_a_step(self) -> list[DraftSequence]:
        """List the sequences that should get another guess, or none if together they would not pay for the step."""
        cost = self._row_cost()
        if cost + self._step_cost >= max([max(each.rate, each.prior_rate) for each in self._acceptance.values()]):
            self._sequences.clear()
            return []
        targets = self._scheduler.only_decodes()
        if not targets:
            return []
        self._sequences = {target: self._follow(target) for target in targets}
        room = min(self._most_tokens, self._scheduler.most_samples // len(targets) - 1)
        chosen = []
        gain = 0.0
        for sequence in self._sequences.values():
            own_gain = sequence.odds * self._acceptance[sequence.is_greedy].rate - cost
            if own_gain > 0 and self._can_guess(sequence, room) and self._repays_catching_up(sequence, own_gain):
                chosen.append(sequence)
                gain += own_gain
        return chosen if gain > self._step_cost * len(targets) else []

    def _follow(self, target: GenerationSequence) -> DraftSequence:
        """Return the draft model's view of a sequence, anew if that has been preempted."""
        sequence = self._sequences.get(target)
        if sequence and sequence.target_blocks is target.blocks:
            return sequence
        sequence = DraftSequence(target)
        if self._draft.shares_cache:
            sequence.computed = sequence.seen - 1
            sequence.images = target.images
            return sequence
        block_size = self._scheduler.config.block_size
        target.hash_full_blocks(block_size)
        for block, prefix in zip(target.blocks, target.prefixes[: (sequence.seen - 1) // block_size], strict=False):
            if self._prefix_in_block.get(block) != prefix:
                break
            sequence.published += 1
        sequence.computed = sequence.published * block_size
        return sequence

    def _can_guess(self, sequence: DraftSequence, room: int) -> bool:
        target = sequence.target
        drafted = len(target.draft)
        if drafted != len(sequence.guesses) or drafted >= room:
            return False
        if target.length + drafted >= min(target.max_length - 1, self._draft.max_positions):
            return False
        return max(target.tokens[sequence.computed :], default=0) < self._draft.vocab_size

    def _repays_catching_up(self, sequence: DraftSequence, gain: float) -> bool:
        """Say whether the rest of the reply is worth the draft model's reading the text so far."""
        target = sequence.target
        unread = sequence.seen - 1 - sequence.computed
        if unread <= 1:
            return True
        likely = max(_USUAL_REPLY_TOKENS, sequence.seen - target.prompt_length)
        remaining = min(likely, target.max_length - sequence.seen)
        return unread * self._step_cost * self._row_cost() < remaining * (gain - self._step_cost)

    def _prepare(self, sequence: DraftSequence) -> bool:
        """Give a sequence the tokens for its next chunk, and blocks for them. Say whether there were blocks."""
        target = sequence.target
        sequence.tokens = target.tokens + target.draft
        if not self._scheduler.reserve(target, len(sequence.tokens)):
            return False
        sequence.window_blocks = target.window_blocks
        # After a draft that was all right it lags by a token, and a chunk of two would not fit a graph for decodes.
        if self._draft.limits.splits_drafts and sequence.computed + 2 == len(sequence.tokens):
            sequence.tokens.pop()
        return True

    def _add_guess(self, sequence: DraftSequence, token_id: int, logprob: float) -> None:
        target = sequence.target
        grade = bisect.bisect(_GRADE_LOGPROBS, logprob)
        sequence.guesses.append((token_id, grade))
        sequence.odds *= self._acceptance[sequence.is_greedy].odds[grade]
        if token_id >= 0 and sequence.odds > self._row_cost() and token_id not in target.request.checked.endings:
            draft = [*target.draft, token_id]
            target.draft = target.filter.admit(draft) if target.filter else draft

    def _record_full_blocks(self, sequence: DraftSequence) -> None:
        target = sequence.target
        block_size = self._scheduler.config.block_size
        full = sequence.computed // block_size
        if full > sequence.published and sequence.target_blocks is target.blocks:
            target.hash_full_blocks(block_size)
            for index in range(sequence.published, full):
                self._prefix_in_block[target.blocks[index]] = target.prefixes[index]
            sequence.published = full


def row_cost(sequences: int, cheap_tokens: int) -> float:
    """Estimate what one more token in the target's step costs. Drafts soon make that step bound by arithmetic."""
    return sequences / max(1, cheap_tokens)


def step_cost(draft: DraftReport) -> float:
    """Estimate a step of the draft model as a share of the target's. Both are bound by reading their weights."""
    return draft.relative_size + _STEP_OVERHEAD


def warn_if_too_large(draft: DraftReport, cheap_tokens: int) -> None:
    if row_cost(1, cheap_tokens) + step_cost(draft) >= _prior_rate(draft):
        _logger.warning(
            "speculative_config has no effect: the draft model's weights are %.0f%% of the target's, too many to "
            "gain from. Take a smaller one, or give it quantization='int4'",
            100 * draft.relative_size,
        )


def _prior_rate(draft: DraftReport) -> float:
    return _PRIOR_RATE_OF_COPY if draft.shares_cache else _PRIOR_RATE
