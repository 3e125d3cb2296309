"""Pooling's side of the step loop: whole inputs, packed without padding, and no cache."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hotshoe._types.errors import EngineError
from hotshoe.engine.loop import Cost, Work
from hotshoe.engine.lora.slots import Adapter, AdapterQuota, AdapterSlots
from hotshoe.engine.scheduling.fair_queue import PoolingQueue
from hotshoe.engine.scheduling.share import COMMON_SHARE, Share
from hotshoe.plugin import PoolingResult, PoolingStep, SchedulingLimits

Vector = NDArray[np.float32]
PoolingTask = Literal["embed", "classify", "token_classify"]
"""What a pooling model gives, in vLLM's words. Both kinds of classifier are the task "classify" to a platform."""

# A call's later inputs fill the room that an earlier one is too long for, which a device with fixed shapes would pad.
_MOST_PASSED_OVER = 32
_NOT_FINITE = "the model's output is NaN or infinite; `hotshoe verify` finds the first layer that goes wrong"


@dataclass(eq=False, kw_only=True)
class PoolingRequest:
    """One input to embed, classify or score, and its result."""

    request_id: str
    token_ids: list[int]
    token_types: list[int]
    skipped: int
    """How many tokens at the start the pooler leaves out."""
    finalise: Callable[[Vector], Vector]
    """The request's own last touches: cutting, normalising, an activation."""
    vector: Vector
    """[features], or [tokens, labels] if tokens are classified. All NaN until it has succeeded."""
    finish_reason: str | None = None
    failure: EngineError | None = None
    suspect: bool = False
    """It was in a step that failed, so it runs alone."""
    share: Share = COMMON_SHARE
    adapter: Adapter | None = None

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def error(self) -> str | None:
        return str(self.failure) if self.failure else None

    def use_adapter(self, adapter: Adapter | None) -> None:
        self.adapter = adapter


class PoolingHandler:
    """The `TaskHandler` for pooling: it packs waiting inputs into steps, with calls taking turns."""

    def __init__(
        self, step_tokens: int, sequences: int, limits: SchedulingLimits, *, per_token: bool = False, max_loras: int = 0
    ) -> None:
        self._max_loras = max_loras
        self._adapters = AdapterSlots(max_loras)
        self._per_token = per_token
        self._step_tokens = step_tokens
        self._sequences = min(sequences, limits.prompts_per_step or sequences)
        self._limits = limits
        self._waiting = PoolingQueue[PoolingRequest](self._sequences, step_tokens)
        self._submitted: dict[PoolingRequest, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._submitted)

    def add(self, request: PoolingRequest) -> None:
        self._waiting.add(request)

    def abort(self, request: PoolingRequest, failure: EngineError | None = None) -> None:
        if not request.finished:
            self._end(request, "error" if failure else "abort", failure)

    def cost(self, request: PoolingRequest) -> Cost:
        return Cost(prefill=len(request.token_ids))

    def has_started(self, request: PoolingRequest) -> bool:
        return request in self._submitted

    def withdraw(self, request: PoolingRequest) -> None:
        self._waiting.remove(request)
        self._submitted.pop(request, None)

    @property
    def counts(self) -> tuple[int, int]:
        """How many requests are running, and how many waiting."""
        return len(self._submitted), len(self._waiting)

    def next_work(self, *, in_flight: bool) -> Work | None:
        if not self._waiting:
            return None
        members = self._next_members()
        self._waiting.start_step(members)
        self._submitted.update(dict.fromkeys(members))
        return Work(_build_step(members, self._adapters), members)

    def update(self, work: Work, result: PoolingResult) -> list[PoolingRequest]:
        changed = []
        vectors = np.split(result.vectors, np.cumsum(work.step.query_lens)[:-1]) if self._per_token else result.vectors
        for request, vector in zip(work.members, vectors, strict=True):
            if request.finished:
                continue
            changed.append(request)
            if np.isfinite(vector).all():
                request.vector = request.finalise(vector)
                self._end(request, "stop")
            else:
                self._end(request, "error", EngineError(_NOT_FINITE))
        return changed

    def resume(self) -> list[PoolingRequest]:
        return []

    def recover(self, work: Work, reason: str) -> list[PoolingRequest]:
        self._adapters = AdapterSlots(self._max_loras)
        while self._submitted:
            request, _ = self._submitted.popitem()
            self._waiting.unseat(request)
        if len(work.members) == 1 and not work.members[0].finished:
            self._end(work.members[0], "error", EngineError(reason))
            return list(work.members)
        for request in work.members:
            request.suspect = True
        return []

    def reset(self) -> None:
        self._waiting = PoolingQueue(self._sequences, self._step_tokens)
        self._submitted = {}
        self._adapters = AdapterSlots(self._max_loras)

    def _next_members(self) -> list[PoolingRequest]:
        members: list[PoolingRequest] = []
        tokens = 0
        adapters = AdapterQuota(self._max_loras)
        for call in self._waiting.turns():
            # A small step is not filled up with part of a large call, which would keep its callers waiting for that.
            small_step = members.copy() if tokens <= self._waiting.small_tokens else []
            passed_over = 0
            for request in call:
                if not adapters.takes(request.adapter):
                    continue
                # The first always runs: alone, if it is over the budget or was in a step that failed.
                if members and (len(members) == self._sequences or request.suspect or members[0].suspect):
                    return small_step or members
                cost = self._limits.prompt_cost(len(request.token_ids))
                if members and tokens + cost > self._step_tokens:
                    passed_over += 1
                    if passed_over == _MOST_PASSED_OVER:
                        break
                    continue
                tokens += cost
                members.append(request)
            if passed_over:
                return small_step or members
        return members

    def _end(self, request: PoolingRequest, reason: str, failure: EngineError | None = None) -> None:
        self.withdraw(request)
        request.finish_reason = reason
        request.failure = failure


def normalised(vector: Vector) -> Vector:
    wide = vector.astype(np.float64)
    return (wide / max(float(np.sqrt(np.square(wide).sum())), 1e-12)).astype(np.float32)


def _build_step(requests: list[PoolingRequest], adapters: AdapterSlots) -> PoolingStep:
    lengths = [len(request.token_ids) for request in requests]
    return PoolingStep(
        token_ids=np.fromiter(chain.from_iterable(request.token_ids for request in requests), np.int32),
        token_types=np.fromiter(chain.from_iterable(request.token_types for request in requests), np.int32),
        positions=np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
        query_lens=np.array(lengths, np.int32),
        lora=adapters.place([request.adapter for request in requests], lengths),
        skipped=np.array([request.skipped for request in requests], np.int32),
    )
