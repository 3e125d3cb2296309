"""What routes call: one loaded model, which prepares, admits and runs their calls."""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from hotshoe._api.async_engine import AsyncEngine
from hotshoe._api.job import AnyRequest, Job, OutputLimits
from hotshoe._api.request_factory import RequestFactory, distinct_requests, scoring_output
from hotshoe._types.errors import ContextLengthError, InvalidRequestError
from hotshoe.engine.pooling.task import PoolingRequest
from hotshoe.server import limits
from hotshoe.server.metrics.recorder import Recorder
from hotshoe.server.metrics.statistics import Statistics
from hotshoe.server.serving.admission import Admission
from hotshoe.server.serving.calls import (
    Caller,
    Conversation,
    DetokenizeCall,
    GenerationCall,
    PoolingCall,
    ScoringCall,
    TokenizeCall,
)
from hotshoe.server.serving.generation import Generation
from hotshoe.server.serving.images import image_parts, inline_images
from hotshoe.server.serving.preparation import Preparation
from hotshoe.server.serving.reply_format import ReplyFormat
from hotshoe.server.serving.thread_pools import Pool, ThreadPools
from hotshoe.server.settings import ModelSettings, ServerSettings


class ModelService:
    """A loaded model on the same `AsyncEngine` that `AsyncLLM` uses, with a server's limits and statistics."""

    def __init__(
        self, factory: RequestFactory, settings: ModelSettings, server: ServerSettings, statistics: Statistics
    ) -> None:
        self.name = settings.served_model_name[0]
        self.settings = settings
        self.task = factory.task
        self.device = factory.device
        self.tokenizer = factory.tokenizer
        self.max_model_len = factory.max_model_len
        if self.task == "generate":
            factory.default_params()  # a broken generation_config.json is no client's fault
            self._reply_format = ReplyFormat(settings, factory.tokenizer)
        self._factory = factory
        self._server = server
        self._preparation = Preparation(factory, settings)
        # Its own, so that long texts for one model do not delay another's.
        self._threads = ThreadPools()
        self._admission = Admission(settings, statistics)
        self._recorder = Recorder(statistics, prefix_caching=settings.engine.enable_prefix_caching)
        self.engine = AsyncEngine(factory, [self._admission, self._recorder], paces_streams=True)

    @property
    def labels(self) -> Sequence[str]:
        return self._factory.labels

    @property
    def prompt_names(self) -> Collection[str]:
        return self._factory.prompt_names

    @property
    def takes_images(self) -> bool:
        return self.task == "generate" and self._factory.takes_images

    async def generate(self, call: GenerationCall, caller: Caller) -> Generation:
        """Start a call. Whatever is wrong with it is raised here, before a stream's headers are sent."""
        plan = self._reply_format.plan(call)
        # The engine's complaints about a grammar name the field that it came from.
        field_names = {**call.field_names, "structured_outputs": next(iter(plan.constraints), "structured_outputs")}
        with self._preparing(caller, field_names):
            has_images = await self._inline_images(call.source)
            pool = "grammar" if plan.constraints else _pool_for(caller, bulky=has_images)
            requests = await self._threads.run(pool, self._preparation.generation, call, plan, caller)
        job = self._submit(requests, caller, streams=call.stream)
        parallel = not isinstance(call.source, Conversation) or call.source.parallel_tool_calls
        return Generation(job, requests, plan, parallel_tool_calls=parallel)

    async def pool(self, call: PoolingCall, caller: Caller) -> list[PoolingRequest]:
        """Return a finished request for each prompt."""
        with self._preparing(caller, call.field_names):
            requests = await self._threads.run(_pool_for(caller), self._preparation.pooling, call, caller)
        await self._submit(requests, caller).wait()
        return requests

    async def score(self, call: ScoringCall, caller: Caller) -> tuple[list[float], list[PoolingRequest]]:
        """Return each pair's score, and the requests that it took."""
        # A lone query is tokenised again beside each document.
        repeated = len(call.queries[0]) * len(call.documents) if len(call.queries) == 1 else 0
        if repeated > self._server.max_body_bytes:
            query_field = call.field_names["data_1"]
            reason = f"{query_field} is too long for so many {call.field_names['prompt']}"
            raise InvalidRequestError(reason, query_field)
        with self._preparing(caller, call.field_names):
            pool = _pool_for(caller, bulky=repeated > limits.SMALL_BODY_BYTES)
            pairs = await self._threads.run(pool, self._preparation.scoring, call)
        requests = distinct_requests(pairs)
        await self._submit(requests, caller).wait()
        return [scoring_output(pair).outputs.score for pair in pairs], requests

    async def tokenize(self, call: TokenizeCall, caller: Caller) -> list[int]:
        with self._preparing(caller, call.field_names):
            has_images = await self._inline_images(call.source)
            call_format = self._reply_format.calls if self.task == "generate" else None
            pool = _pool_for(caller, bulky=has_images)
            return await self._threads.run(pool, self._preparation.tokenize, call, call_format)

    async def detokenize(self, call: DetokenizeCall, caller: Caller) -> str:
        with self._preparing(caller, call.field_names):
            return await self._threads.run(_pool_for(caller), self._preparation.detokenize, call)

    async def _inline_images(self, source: object) -> bool:
        """Return whether there are any. Those for a model that takes none are left for the engine to refuse."""
        if not isinstance(source, Conversation) or not any(image_parts(source.messages)):
            return False
        if not self.takes_images:
            return False
        await inline_images(source.messages, self._server)
        return True

    @contextmanager
    def _preparing(self, caller: Caller, field_names: Mapping[str, str]) -> Iterator[None]:
        """Hold a place in the queue, and have errors name the protocol's fields."""
        try:
            with self._admission.preparing():
                yield
        except asyncio.CancelledError:
            caller.gone = True
            raise
        except InvalidRequestError as error:
            param = (error.param or "").partition(".")[0]
            param = field_names.get(param, param)
            if isinstance(error, ContextLengthError):
                raise error._about(param, error.index) from None
            reason = str(error) if param in str(error) else f"{param}: {error}"
            raise InvalidRequestError(reason, param or None) from None

    def _submit(self, requests: Sequence[AnyRequest], caller: Caller, *, streams: bool = False) -> Job:
        self._factory.prioritise(requests, caller.priority)
        self._admission.admit(requests)
        self._recorder.follow(requests, caller.arrival)
        output_limits = OutputLimits(self.settings.max_buffered_tokens, limits.UNSTREAMED_NUMBERS)
        return caller.cleanup.enter_context(self.engine.submit(requests, streams=streams, limits=output_limits))


def _pool_for(caller: Caller, *, bulky: bool = False) -> Pool:
    """`bulky` says that the call holds more work than its size shows."""
    return "bulk" if bulky or caller.body_bytes > limits.SMALL_BODY_BYTES else "quick"
