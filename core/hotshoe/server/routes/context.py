"""What a route works with: one checked request, and the model that it is for."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from hotshoe._types.errors import InvalidRequestError
from hotshoe.server import limits
from hotshoe.server.http.middleware import Exchange
from hotshoe.server.routes.schemas import BodyT, Prompts
from hotshoe.server.serving.job import AnyRequest, Job
from hotshoe.server.serving.registry import Loaded
from hotshoe.server.serving.thread_pools import Lane
from hotshoe.server.settings import ServerSettings

_logger = logging.getLogger("hotshoe")
# Writing out more numbers than this would hold up other clients' streams.
_MOST_NUMBERS_INLINE = 4096

ResultT = TypeVar("ResultT")


class Call(Generic[BodyT]):
    def __init__(self, body: BodyT, model: Loaded, exchange: Exchange, server: ServerSettings, arrival: float) -> None:
        self.body = body
        self.model = model
        self.server = server
        self._exchange = exchange
        self.lane: Lane = "quick" if len(exchange.body) <= limits.SMALL_BODY_BYTES else "bulk"
        """Where it is prepared. Whoever finds that it holds more work than its size shows changes this."""
        self._arrival = arrival
        self._abandoned = False
        self._id = body.request_id or exchange.request_id
        if server.enable_log_requests:
            _logger.info("request %a: %.4000a", self._id, body.model_dump(exclude_unset=True))

    def heading(self, id_prefix: str, kind: str) -> dict[str, Any]:
        return {"id": f"{id_prefix}-{self._id}", "object": kind, "created": int(time.time()), "model": self.model.name}

    async def prepare(self, make: Callable[[], ResultT], *, fields: dict[str, str] | None = None) -> ResultT:
        """Tokenise, compile and check, off the event loop. `fields` renames the engine's words to the request's."""
        try:
            with self.model.dispatcher.preparing():
                return await self.model.lanes.run(self.lane, make)
        except asyncio.CancelledError:
            self._abandoned = True
            raise
        except InvalidRequestError as error:
            inner = (error.param or "").partition(".")[0]
            param = (fields or {}).get(inner, inner) or None
            reason = str(error) if param is None or param in str(error) else f"{param}: {error}"
            raise InvalidRequestError(reason, param) from None

    def start(self, requests: Sequence[AnyRequest], *, streams: bool = False) -> Job:
        """Hand requests to the engine. They are ended if the client hangs up."""
        running = self.model.dispatcher.running(requests, self._arrival, streams=streams)
        return self._exchange.cleanup.enter_context(running)

    def check_length(self, length: int, param: str, unit: str = "characters") -> None:
        """Tokenising takes time in proportion to the text, so one that could never fit is refused before that."""
        most = max(limits.TEXT_CHARACTERS, limits.CHARACTERS_PER_TOKEN * self.model.context)
        if length > most:
            raise InvalidRequestError(f"{param} has {length} {unit}, and the limit is {most}", param)

    def prompts(self, given: Prompts, param: str) -> list[Any]:
        """Turn any of the four forms of a prompt into a list for the engine."""
        listed: Sequence[Any] = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
        self.check_length(max(len(each) if isinstance(each, str) else 0 for each in listed), param)
        return [each if isinstance(each, str) else {"prompt_token_ids": each} for each in listed]

    def one_by_one(self, items: Sequence[Any], make: Callable[[Any], Iterable[ResultT]]) -> Iterable[ResultT]:
        """Make each item's requests when they are asked for, naming a bad item by its index if there are several."""
        for index, item in enumerate(items):
            if self._abandoned:
                raise InvalidRequestError("the client has gone")
            try:
                yield from make(item)
            except InvalidRequestError as error:
                raise InvalidRequestError(error.reason, error.param, index if len(items) > 1 else None) from None


async def off_the_loop_if_large(write: Callable[[], ResultT], numbers: int) -> ResultT:
    return write() if numbers <= _MOST_NUMBERS_INLINE else await asyncio.to_thread(write)
