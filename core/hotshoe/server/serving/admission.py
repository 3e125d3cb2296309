"""Refuses calls while a model's queue is full."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hotshoe._api.async_engine import Observer
from hotshoe._api.job import AnyRequest, prompt_length, sequence_count
from hotshoe.server.errors import HttpError
from hotshoe.server.metrics.statistics import Statistics
from hotshoe.server.settings import ModelSettings


class Admission(Observer):
    """Counts the sequences under way and the prompt tokens that wait, and bounds both.

    Each count is a total in and a total out, so that each has a single writer: the event loop, and the engine's thread.
    """

    def __init__(self, settings: ModelSettings, statistics: Statistics) -> None:
        self._settings = settings
        self._statistics = statistics
        self._preparing = 0
        self._sequences_in = 0
        self._sequences_out = 0
        self._tokens_in = 0
        self._tokens_out = 0
        self._not_prefilled: set[AnyRequest] = set()

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue for a call that is being tokenised, so that overload is refused before that."""
        self._require_room(1, 1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def admit(self, requests: Sequence[AnyRequest]) -> None:
        sequences = sum(map(sequence_count, requests))
        tokens = sum(map(prompt_length, requests))
        self._require_room(sequences, tokens)
        self._sequences_in += sequences
        self._tokens_in += tokens
        self._not_prefilled.update(requests)

    def advanced(self, request: AnyRequest, new_tokens: int, step_started: float) -> None:
        if request in self._not_prefilled:
            self._not_prefilled.remove(request)
            self._tokens_out += prompt_length(request)
        if request.finished:
            self._sequences_out += sequence_count(request)

    def _require_room(self, sequences: int, tokens: int) -> None:
        """An empty queue takes any call, or one that is larger than the bound could never run."""
        max_sequences = self._settings.max_num_queued_reqs
        running = self._sequences_in - self._sequences_out
        waiting_tokens = self._tokens_in - self._tokens_out
        if running + self._preparing >= max_sequences or (running and running + sequences > max_sequences):
            full = f"{running + self._preparing} requests are under way (--max-num-queued-reqs)"
        elif waiting_tokens and waiting_tokens + tokens > self._settings.max_num_queued_tokens:
            full = f"{waiting_tokens} prompt tokens are waiting (--max-num-queued-tokens)"
        else:
            return
        self._statistics.admission_rejections += 1
        raise HttpError(503, f"the server is overloaded: {full}; try again")
