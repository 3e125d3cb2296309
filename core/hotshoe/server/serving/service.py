"""What routes call: one loaded model, which prepares, admits and runs their calls."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from hotshoe._api.async_engine import AsyncEngine
from hotshoe._api.job import AnyRequest, Job, OutputLimits
from hotshoe._api.request_factory import RequestFactory, distinct_requests, scoring_output
from hotshoe._types.errors import ContextLengthError, InvalidRequestError
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.engine.lora.slots import Adapter
from hotshoe.engine.pooling.task import PoolingRequest
from hotshoe.server import limits
from hotshoe.server.metrics.recorder import Recorder
from hotshoe.server.metrics.statistics import Statistics
from hotshoe.server.serving import costs
from hotshoe.server.serving.admission import Admission
from hotshoe.server.serving.calls import (
    Caller,
    Conversation,
    DetokenizeCall,
    GenerationCall,
    PoolingCall,
    Prompt,
    ScoringCall,
    TokenizeCall,
)
from hotshoe.server.serving.generation import Generation
from hotshoe.server.serving.images import image_parts, inline_images, largest_image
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

    def read_adapter(self, path: str) -> Adapter:
        """Read and check a LoRA adapter. It takes a while."""
        return self._factory.read_adapter(path)

    async def generate(self, call: GenerationCall, caller: Caller) -> Generation:
        """Start a call. Whatever is wrong with it is raised here, before a stream's headers are sent."""
        if caller.body_bytes > limits.SMALL_BODY_BYTES:
            plan = await self._threads.run("bulk", caller, self._reply_format.plan, call)
        else:
            plan = self._reply_format.plan(call)
        # The engine's complaints about a grammar name the field that it came from.
        field_names = {**call.field_names, "structured_outputs": next(iter(plan.constraints), "structured_outputs")}
        with self._preparing(field_names):
            has_images = await self._inline_images(call.source, caller)
            reading = await self._cost_of_reading(call.source, caller, has_images=has_images)
            samples = max(1, call.sampling.get("n", 1))
            await caller.reserve(reading + costs.of_prompts(self._most_tokens(call.source, caller), samples))
            pool = "grammar" if plan.constraints else _pool_for(caller, bulky=has_images)
            requests = await self._threads.run(pool, caller, self._preparation.generation, call, plan, caller)
            buffered_tokens = self.settings.max_buffered_tokens if call.stream else None
            await caller.reserve(costs.of_generating(requests, buffered_tokens))
        caller.cleanup.callback(_drop_prompt_logprobs, requests)
        job = self._submit(requests, caller, streams=call.stream)
        parallel = not isinstance(call.source, Conversation) or call.source.parallel_tool_calls
        return Generation(job, requests, plan, parallel_tool_calls=parallel)

    async def pool(self, call: PoolingCall, caller: Caller) -> list[PoolingRequest]:
        """Return a finished request for each prompt."""
        with self._preparing(call.field_names):
            reading = await self._cost_of_reading(call.prompts, caller)
            await caller.reserve(reading + self._cost_of_pooling(self._most_tokens(call.prompts, caller)))
            requests = await self._threads.run(_pool_for(caller), caller, self._preparation.pooling, call, caller)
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
        with self._preparing(call.field_names):
            texts = [*call.queries, *call.documents]
            lengths = self._most_tokens([*texts, *[call.queries[0]] * len(call.documents)], caller)
            await caller.reserve(await self._cost_of_reading(texts, caller) + self._cost_of_pooling(lengths))
            pool = _pool_for(caller, bulky=repeated > limits.SMALL_BODY_BYTES)
            pairs = await self._threads.run(pool, caller, self._preparation.scoring, call, caller)
        requests = distinct_requests(pairs)
        await self._submit(requests, caller).wait()
        return [scoring_output(pair).outputs.score for pair in pairs], requests

    async def tokenize(self, call: TokenizeCall, caller: Caller) -> list[int]:
        with self._preparing(call.field_names):
            has_images = await self._inline_images(call.source, caller)
            await caller.reserve(await self._cost_of_reading(call.source, caller, has_images=has_images))
            call_format = self._reply_format.calls if self.task == "generate" else None
            pool = _pool_for(caller, bulky=has_images)
            return await self._threads.run(pool, caller, self._preparation.tokenize, call, call_format)

    async def detokenize(self, call: DetokenizeCall, caller: Caller) -> str:
        with self._preparing(call.field_names):
            return await self._threads.run(_pool_for(caller), caller, self._preparation.detokenize, call)

    async def _cost_of_reading(
        self, source: str | Sequence[Prompt] | Conversation, caller: Caller, *, has_images: bool = False
    ) -> int:
        if not isinstance(source, Conversation):
            characters = costs.longest_text([source] if isinstance(source, str) else source)
            return costs.of_reading(min(characters, self._preparation.most_characters))
        pixels = await self._threads.run("bulk", caller, largest_image, source.messages) if has_images else 0
        return costs.of_reading(min(caller.body_bytes, self._preparation.most_characters), pixels)

    def _most_tokens(self, source: Sequence[Prompt] | Conversation, caller: Caller) -> list[int]:
        """Guess each prompt's length from above, at a token for each character."""
        lengths = [caller.body_bytes] if isinstance(source, Conversation) else map(len, source)
        return [min(length, self.max_model_len) for length in lengths]

    def _cost_of_pooling(self, lengths: Sequence[int]) -> int:
        vectors = sum(lengths) if self._factory.pooling_task == "token_classify" else len(lengths)
        return costs.of_prompts(lengths) + costs.of_vectors(vectors, self._factory.output_size)

    async def _inline_images(self, source: object, caller: Caller) -> bool:
        """Return whether there are any. Those for a model that takes none are left for the engine to refuse."""
        if not isinstance(source, Conversation) or not any(image_parts(source.messages)):
            return False
        if not self.takes_images:
            return False
        await inline_images(source.messages, self._server, caller)
        return True

    @contextmanager
    def _preparing(self, field_names: Mapping[str, str]) -> Iterator[None]:
        """Hold a place in the queue, and have errors name the protocol's fields."""
        try:
            with self._admission.preparing():
                yield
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


def _drop_prompt_logprobs(requests: Sequence[GenerationRequest]) -> None:
    """A request and its sequences refer to each other, so they outlast the call's part of the memory budget."""
    for request in requests:
        if request.finished:
            request.prompt_logprobs = None


def _pool_for(caller: Caller, *, bulky: bool = False) -> Pool:
    """`bulky` says that the call holds more work than its size shows."""
    return "bulk" if bulky or caller.body_bytes > limits.SMALL_BODY_BYTES else "quick"
