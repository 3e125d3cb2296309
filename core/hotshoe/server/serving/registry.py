"""The models behind one port: loading them, finding one by name, and noticing that one has failed."""

import asyncio
import gc
import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, HotshoeError, one_line
from hotshoe._util.validation import did_you_mean
from hotshoe.engine.memory.sharing import share_memory
from hotshoe.plugin import Task
from hotshoe.server.errors import HttpError
from hotshoe.server.metrics.statistics import Statistics
from hotshoe.server.serving.dispatch import Dispatcher
from hotshoe.server.serving.thread_pools import ThreadPools
from hotshoe.server.settings import ModelSettings
from hotshoe.text.chat import read_template
from hotshoe.text.tool_calls import style_of_template

_logger = logging.getLogger("hotshoe")
_CLOSING_SECONDS = 3
_OBJECTS_PER_COLLECTION = 100_000
_WHAT_IT_DOES = {
    "generate": "generates text (/v1/chat/completions, /v1/completions)",
    "embed": "makes embeddings (/v1/embeddings, /score, /rerank)",
    "classify": "classifies (/classify; with one label, /score and /rerank too)",
}


@dataclass(frozen=True)
class Loaded:
    name: str
    settings: ModelSettings
    calls: RequestFactory
    dispatcher: Dispatcher
    lanes: ThreadPools
    """Its own, so that long texts for one model do not delay another's."""
    tool_style: str | None
    """How the model writes a tool call of its own accord, if we can read that."""

    @property
    def context(self) -> int:
        return self.calls.runtime.plan.size.context


class ServedModel:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.name = settings.served_model_name[0]
        self.statistics = Statistics()
        self.loaded: Loaded | None = None
        self.load_error: BaseException | None = None

    @property
    def failure(self) -> str | None:
        if self.load_error:
            return f"{self.name} failed to load: {one_line(self.load_error)}"
        return self.loaded.dispatcher.engine.ended if self.loaded else None

    def serving(self) -> Loaded:
        if self.failure or not self.loaded:
            raise HttpError(503, self.failure or f"{self.name} is still loading")
        return self.loaded

    def load(self, args: EngineArgs, loop: asyncio.AbstractEventLoop) -> None:
        settings, calls = self.settings, RequestFactory.load(args)
        style = None
        if calls.runtime.task == "generate" and settings.enable_auto_tool_choice is not False:
            calls.runtime.generation().default_params()  # a broken generation_config.json is no client's fault
            style = settings.tool_call_parser or style_of_template(_chat_template(calls, args))
            if settings.enable_auto_tool_choice and not style:
                raise ConfigurationError("the chat template shows no known style of tool call; set --tool-call-parser")
        dispatcher = Dispatcher(calls.runtime.engine, settings, self.statistics, loop)
        self.loaded = Loaded(self.name, settings, calls, dispatcher, ThreadPools(), style)

    def check_for_stall(self) -> None:
        timeout = self.settings.engine.step_timeout
        if self.loaded and not self.failure and timeout and self.loaded.dispatcher.engine.stalled_for() > timeout:
            reason = f"the engine has stopped: a step has stalled for more than {timeout:g} s (--step-timeout)"
            _logger.error("%s: %s", self.name, reason)
            self.loaded.dispatcher.engine.end(reason)
            # Ending workers takes a while, and the other models' clients must not wait for it.
            threading.Thread(target=self.loaded.calls.runtime.engine.close, daemon=True).start()


class Models:
    def __init__(self, settings: Sequence[ModelSettings]) -> None:
        self.all = [ServedModel(each) for each in settings]
        names = Counter(name for each in settings for name in dict.fromkeys(each.served_model_name))
        if shared := [name for name, count in names.items() if count > 1]:
            raise ConfigurationError(f"two models are named {shared[0]!r}; give each its own served_model_name")
        self.by_name = {name: model for model in self.all for name in model.settings.served_model_name}
        self.created = int(time.time())
        self.loading = True
        self._warned_of_name = False

    def load(self, loop: asyncio.AbstractEventLoop) -> None:
        """Load one model after another. Each serves as soon as it is warm, and one that fails stops no other."""
        # Imports make a million objects that live for good, and searching them for garbage takes a while.
        usual_thresholds = gc.get_threshold()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        try:
            planned = share_memory([model.settings.engine for model in self.all])
            for model, args in zip(self.all, planned, strict=True):
                try:
                    if isinstance(args, HotshoeError):
                        raise args
                    model.load(args, loop)
                except BaseException as error:
                    model.load_error = error
                    if len(self.all) > 1:
                        _logger.error("%s", model.failure)
        except BaseException as error:
            for model in self.all:
                model.load_error = error
        finally:
            gc.set_threshold(*usual_thresholds)
            self.loading = False

    def named(self, name: str) -> ServedModel:
        if name in self.by_name:
            return self.by_name[name]
        if len(self.all) > 1:
            hint, listed = did_you_mean(name[:200], self.by_name), ", ".join(self.by_name)
            raise HttpError(404, f"the model {name[:200]!r} does not exist{hint}; this server has: {listed}", "model")
        if not self._warned_of_name:
            self._warned_of_name = True
            _logger.warning("a request asked for %a; %s answers to any name", name[:200], self.all[0].name)
        return self.all[0]

    def choose(self, name: str | None, tasks: Collection[Task]) -> Loaded:
        """Find the model that a request names or, if it names none, the only one that can do its task."""
        model = (self.named(name) if name else self._only_one_for(tasks)).serving()
        if (task := model.calls.runtime.task) not in tasks:
            advice = "; serve it with --convert embed for embeddings" * (task == "generate" and "embed" in tasks)
            raise HttpError(400, f"this route is not for {model.name}, which {_WHAT_IT_DOES[task]}{advice}", "model")
        return model

    def end(self, reason: str) -> None:
        for model in self.all:
            if model.loaded:
                model.loaded.dispatcher.engine.end(reason)

    def close(self) -> bool:
        """Return whether every thread has ended."""
        loaded = [model.loaded for model in self.all if model.loaded]
        stopped = [each.dispatcher.engine.stop(_CLOSING_SECONDS) for each in loaded]
        for each in loaded:
            each.calls.runtime.engine.close()
        return all(stopped) and not self.loading

    def _only_one_for(self, tasks: Collection[Task]) -> ServedModel:
        if len(self.all) == 1:
            return self.all[0]
        if self.loading:
            raise HttpError(503, "the models are still loading")
        able = [model for model in self.all if model.loaded and model.loaded.calls.runtime.task in tasks]
        if len(able) != 1:
            raise HttpError(400, f"model must be given; this server has: {', '.join(self.by_name)}", "model")
        return able[0]


def _chat_template(calls: RequestFactory, args: EngineArgs) -> str:
    template = read_template(args.chat_template) or calls.runtime.tokenizer.transformers.chat_template or ""
    return str(template.get("tool_use") or template.get("default") if isinstance(template, dict) else template)
