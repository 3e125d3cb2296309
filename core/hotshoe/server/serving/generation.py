"""A generation call that is under way, as typed updates to its choices."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from hotshoe._api.job import Job
from hotshoe._types.outputs import CompletionOutput, Logprob, RequestOutput
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.server.serving.reply_format import ReplyPlan
from hotshoe.text.reasoning import ReasoningCounter
from hotshoe.text.reply import Event, ReplyReader, ToolCall


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens of a whole call."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0
    """Those of the generated tokens that are reasoning or its markers, where the call splits reasoning off."""


@dataclass(slots=True)
class ChoiceUpdate:
    """What is new in one choice, which is one sample of one prompt. A whole reply has a single update for each."""

    index: int
    """The choice's place in the call."""
    prompt_index: int
    first: bool
    events: list[Event]
    output: CompletionOutput
    """The new tokens and their logprobs, and why the choice finished if it has."""
    chose_tools: bool
    """Whether the model has so far called a tool of its own accord."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """Only in a choice's first update."""
    usage: Usage
    """Up to and including this update."""


class Generation:
    """Reads a job's text into events, and counts its tokens."""

    def __init__(
        self,
        job: Job,
        requests: Sequence[GenerationRequest],
        plan: ReplyPlan,
        *,
        parallel_tool_calls: bool,
    ) -> None:
        self.requests = requests
        self.params = requests[0].params
        self._job = job
        self._plan = plan
        self._parallel_tool_calls = parallel_tool_calls
        self._readers: dict[int, ReplyReader] = {}
        self._counters: dict[int, ReasoningCounter | None] = {}
        self._prompt_logprobs: dict[int, list[dict[int, Logprob] | None]] = {}
        self._started_prompts: set[int] = set()
        self._prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self._cached_tokens = 0
        self._generated_tokens = 0
        self._reasoning_tokens = 0

    @property
    def usage(self) -> Usage:
        """Of the updates that have been yielded."""
        return Usage(self._prompt_tokens, self._cached_tokens, self._generated_tokens, self._reasoning_tokens)

    async def updates(self) -> AsyncIterator[list[ChoiceUpdate]]:
        """Yield whatever is new each time that there is some, or once at the end if the call does not stream."""
        async for deltas in self._job.deltas():
            updates = []
            for prompt_index, delta in deltas.items():
                self._note_prompt(prompt_index, delta)
                updates += [self._update(prompt_index, output) for output in delta.outputs]
            yield updates

    async def whole(self) -> list[ChoiceUpdate]:
        """Wait for a call that does not stream."""
        (updates,) = [batch async for batch in self.updates()]
        return updates

    def _note_prompt(self, prompt_index: int, delta: RequestOutput) -> None:
        if prompt_index not in self._started_prompts:
            self._started_prompts.add(prompt_index)
            self._cached_tokens += delta.num_cached_tokens
        if delta.prompt_logprobs:
            self._prompt_logprobs[prompt_index] = delta.prompt_logprobs

    def _update(self, prompt_index: int, output: CompletionOutput) -> ChoiceUpdate:
        index = prompt_index * self.params.n + output.index
        first = index not in self._readers
        request = self.requests[prompt_index]
        if first:
            self._readers[index] = self._plan.new_reader(request.prompt_token_ids, request.tokenizer)
            self._counters[index] = self._plan.new_counter(request.prompt_token_ids, request.tokenizer)
        if counter := self._counters[index]:
            self._reasoning_tokens += counter.count(map(request.tokenizer.token_text, output.token_ids))
        reader = self._readers[index]
        events = reader.read(output.text, last=output.finished())
        if not self._parallel_tool_calls:
            events = [event for event in events if not (isinstance(event, ToolCall) and event.index > 0)]
        self._generated_tokens += len(output.token_ids)
        return ChoiceUpdate(
            index=index,
            prompt_index=prompt_index,
            first=first,
            events=events,
            output=output,
            chose_tools=reader.chosen_calls > 0,
            prompt_logprobs=self._prompt_logprobs.get(prompt_index) if first else None,
            usage=self.usage,
        )
