"""GET /metrics: the models' statistics, under vLLM's names, which gateways and dashboards already scrape."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.responses import Response

from hotshoe.engine.load import EngineLoad
from hotshoe.server.metrics.statistics import Histogram
from hotshoe.server.serving.registry import Models, ServedModel


def scrape(models: Models) -> Response:
    registry = CollectorRegistry()
    registry.register(_Snapshot(models))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Snapshot(Collector):
    def __init__(self, models: Models) -> None:
        self._families: dict[str, Metric] = {}
        for model in models.all:
            self._labels = {"model_name": model.name, "engine": "0"}
            self._add_history(model)
            self._add_state(model)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def _add_state(self, model: ServedModel) -> None:
        up = model.service is not None and not model.failure
        self._gauge("hotshoe:model_up", "1 while the model is warm and has not failed.", up)
        loads = model.service.engine.loads() if model.service else [EngineLoad()]
        for index, load in enumerate(loads):
            self._labels = {**self._labels, "engine": str(index)}
            self._add_load(load, up=up and load.up)
            if len(loads) > 1:
                self._gauge("hotshoe:replica_up", "1 while the replica takes requests.", up and load.up)
                self._counter("hotshoe:replica_restarts", "Times that it was started again.", load.restarts)
                self._counter("hotshoe:replica_requests", "Requests that it finished.", load.finished_requests)

    def _add_load(self, load: EngineLoad, *, up: bool) -> None:
        if load.scheduling:
            self._counter("spec_decode_num_draft_tokens", "Tokens that were guessed ahead.", load.drafted_tokens)
            self._counter("spec_decode_num_accepted_tokens", "Guesses that were right.", load.accepted_tokens)
            self._gauge(
                "vllm:cache_config_info",
                "The cache's settings, as labels.",
                1,
                block_size=str(load.scheduling.block_size),
                num_gpu_blocks=str(load.scheduling.blocks),
                enable_prefix_caching=str(load.scheduling.prefix_caching),
            )
        self._gauge("vllm:num_requests_running", "Sequences that are being computed.", load.running if up else 0)
        self._gauge("vllm:num_requests_waiting", "Sequences that wait for their turn.", load.waiting if up else 0)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            self._gauge(f"vllm:{name}", "The share of the cache in use, from 0 to 1.", load.cache_usage)
        self._counter("num_preemptions", "Times that a sequence gave up its blocks.", load.preemptions)

    def _add_history(self, model: ServedModel) -> None:
        statistics = model.statistics
        self._counter("prompt_tokens", "Prompt tokens, cached or computed.", statistics.prompt_tokens)
        self._counter("generation_tokens", "Tokens generated.", statistics.generation_tokens)
        self._counter("prefix_cache_queries", "Prompt tokens looked up in the cache.", statistics.prefix_cache_queries)
        for name in ("prefix_cache_hits", "prompt_tokens_cached"):
            self._counter(name, "Prompt tokens found in the cache.", statistics.prompt_tokens_cached)
        self._counter("admission_rejections", "Calls refused by a full queue.", statistics.admission_rejections)
        for reason, count in statistics.finished.items():
            self._counter("request_success", "Sequences that have ended.", count, finished_reason=reason)
        for name, histogram in vars(statistics).items():
            if isinstance(histogram, Histogram):
                self._histogram(f"vllm:{name}", histogram)

    def _family(self, name: str, description: str, kind: str) -> Metric:
        return self._families.setdefault(name, Metric(name, description, kind))

    def _gauge(self, name: str, description: str, value: float, **labels: str) -> None:
        self._family(name, description, "gauge").add_sample(name, self._labels | labels, value)

    def _counter(self, name: str, description: str, value: float, **labels: str) -> None:
        family = self._family(name if ":" in name else f"vllm:{name}", description, "counter")
        family.add_sample(f"{family.name}_total", self._labels | labels, value)

    def _histogram(self, name: str, histogram: Histogram) -> None:
        family = self._family(name, histogram.description, "histogram")
        counts = list(accumulate(histogram.counts))
        for bound, count in zip([*histogram.bounds, float("inf")], counts, strict=True):
            family.add_sample(f"{name}_bucket", {**self._labels, "le": floatToGoString(bound)}, count)  # type: ignore[no-untyped-call]
        family.add_sample(f"{name}_count", self._labels, counts[-1])
        family.add_sample(f"{name}_sum", self._labels, histogram.total)
