"""The models behind one port: loading them, finding one by name, and noticing that one has failed."""

import gc
import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, HotshoeError, one_line
from hotshoe._util.validation import did_you_mean
from hotshoe.engine.lora.slots import Adapter
from hotshoe.engine.memory.sharing import share_memory
from hotshoe.plugin import Task
from hotshoe.server.errors import HttpError
from hotshoe.server.metrics.statistics import Statistics
from hotshoe.server.serving.service import ModelService
from hotshoe.server.settings import ModelSettings, ServerSettings

_logger = logging.getLogger("hotshoe")
_CLOSING_SECONDS = 3
_OBJECTS_PER_COLLECTION = 100_000
_WHAT_IT_DOES = {
    "generate": "generates text (/v1/chat/completions, /v1/completions)",
    "embed": "makes embeddings (/v1/embeddings, /score, /rerank)",
    "classify": "classifies (/classify; with one label, /score and /rerank too)",
}


class ServedAdapter(NamedTuple):
    """A LoRA adapter that answers to a name of its own."""

    path: str
    weights: Adapter | None
    """None until its base has loaded."""


class ServedModel:
    """A model that the server was asked for, which may be loading, serving or failed."""

    def __init__(self, settings: ModelSettings, server: ServerSettings) -> None:
        self.settings = settings
        self.name = settings.served_model_name[0]
        self.statistics = Statistics()
        self.service: ModelService | None = None
        self.load_error: BaseException | None = None
        self.adapters = {name: ServedAdapter(path, None) for name, path in settings.adapter_paths}
        self._server = server

    @property
    def failure(self) -> str | None:
        if self.load_error:
            return f"{self.name} failed to load: {one_line(self.load_error)}"
        return self.service.engine.background.ended if self.service else None

    def serving(self) -> ModelService:
        if self.failure or not self.service:
            raise HttpError(503, self.failure or f"{self.name} is still loading")
        return self.service

    def load(self, args: EngineArgs) -> None:
        service = ModelService(RequestFactory.load(args), self.settings, self._server, self.statistics)
        try:
            for name, path in self.settings.adapter_paths:
                self.add_adapter(name, path, service.read_adapter(path))
        except BaseException:
            service.engine.background.stop(_CLOSING_SECONDS)
            service.engine.close_workers()
            raise
        self.service = service

    def add_adapter(self, name: str, path: str, weights: Adapter) -> None:
        self.adapters[name] = ServedAdapter(path, weights)

    def remove_adapter(self, name: str) -> None:
        del self.adapters[name]

    def check_for_stall(self) -> None:
        timeout = self.settings.engine.step_timeout
        if not self.service or self.failure or not timeout:
            return
        engine = self.service.engine
        if engine.background.stalled_for() > timeout:
            reason = f"the engine has stopped: a step has stalled for more than {timeout:g} s (--step-timeout)"
            _logger.error("%s: %s", self.name, reason)
            engine.background.end(reason)
            # Ending workers takes a while, and the other models' clients must not wait for it.
            threading.Thread(target=engine.close_workers, daemon=True).start()


class Models:
    """Every model behind the port."""

    def __init__(self, settings: Sequence[ModelSettings], server: ServerSettings) -> None:
        self.all = [ServedModel(each, server) for each in settings]
        names = Counter(name for each in settings for name in dict.fromkeys(each.served_model_name))
        if shared := [name for name, count in names.items() if count > 1]:
            raise ConfigurationError(f"two models are named {shared[0]!r}; give each its own served_model_name")
        names.update(name for each in settings for name, _ in each.adapter_paths)
        if shared := [name for name, count in names.items() if count > 1]:
            raise ConfigurationError(f"the adapter {shared[0]!r} of lora_modules needs a name of its own")
        self.by_name = {name: model for model in self.all for name in model.settings.served_model_name}
        self.created = int(time.time())
        self.loading = True
        self._warned_of_name = False

    @property
    def by_adapter(self) -> dict[str, ServedModel]:
        """The base of each adapter."""
        return {name: model for model in self.all for name in model.adapters}

    def load(self) -> None:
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
                    model.load(args)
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

    def find(self, name: str) -> ServedModel | None:
        return self.by_name.get(name) or next((model for model in self.all if name in model.adapters), None)

    def named(self, name: str) -> ServedModel:
        """Find a model by its own name or by that of one of its adapters."""
        if model := self.find(name):
            return model
        # The base must not answer for an adapter that is misspelt or unloaded.
        if len(self.all) > 1 or self.all[0].settings.engine.enable_lora:
            names = [*self.by_name, *self.by_adapter]
            hint = did_you_mean(name[:200], names)
            listed = ", ".join(names)
            raise HttpError(404, f"the model {name[:200]!r} does not exist{hint}; this server has: {listed}", "model")
        if not self._warned_of_name:
            self._warned_of_name = True
            _logger.warning("a request asked for %a; %s answers to any name", name[:200], self.all[0].name)
        return self.all[0]

    def choose(self, name: str | None, tasks: Collection[Task]) -> ModelService:
        """Find the model that a request names or, if it names none, the only one that can do its task."""
        model = self.named(name) if name else self._only_one_for(tasks)
        service = model.serving()
        if service.task not in tasks:
            reason = f"this route is not for {model.name}, which {_WHAT_IT_DOES[service.task]}"
            if service.task == "generate" and "embed" in tasks:
                reason += "; serve it with --convert embed for embeddings"
            raise HttpError(400, reason, "model")
        return service

    def base_for(self, adapter: str, base: str | None, *, replaces: bool) -> ServedModel:
        """Find the model that a new adapter is for, and check that the adapter's name is free."""
        holder = self.by_adapter.get(adapter)
        able = [model for model in self.all if model.settings.engine.enable_lora]
        if base:
            able = [model for model in able if model is self.named(base)]
        elif holder:
            able = [holder]
        if not able:
            raise HttpError(400, "an adapter needs a base that is served with --enable-lora", "base_model_name")
        if len(able) > 1:
            listed = ", ".join(model.name for model in able)
            raise HttpError(400, f"base_model_name must be one of: {listed}", "base_model_name")
        if adapter in self.by_name or holder not in (None, able[0]):
            raise HttpError(400, f"another model is named {adapter!r}", "lora_name")
        if holder and not replaces:
            raise HttpError(400, f"the adapter {adapter!r} is loaded already; load_inplace replaces it", "lora_name")
        return able[0]

    def end(self, reason: str) -> None:
        for model in self.all:
            if model.service:
                model.service.engine.background.end(reason)

    def close(self) -> bool:
        """Return whether every thread has ended."""
        engines = [model.service.engine for model in self.all if model.service]
        stopped = [engine.background.stop(_CLOSING_SECONDS) for engine in engines]
        for engine in engines:
            engine.close_workers()
        return all(stopped) and not self.loading

    def _only_one_for(self, tasks: Collection[Task]) -> ServedModel:
        if len(self.all) == 1:
            return self.all[0]
        if self.loading:
            raise HttpError(503, "the models are still loading")
        able = [model for model in self.all if model.service and model.service.task in tasks]
        if len(able) != 1:
            raise HttpError(400, f"model must be given; this server has: {', '.join(self.by_name)}", "model")
        return able[0]
