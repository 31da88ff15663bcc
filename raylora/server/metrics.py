"""Prometheus metrics. Those that vLLM has keep its names, so its dashboards work."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from raylora.server.protocol import EngineStatus, Json

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
# By name: a field of `EngineStats`, and what it counts.
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens"),
    "vllm:generation_tokens": ("generated_tokens", "Generated tokens"),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Tokens looked for in the prefix cache"),
    "vllm:prefix_cache_hits": ("prefix_hit_tokens", "Tokens found in the prefix cache"),
    "vllm:num_preemptions": ("preemptions", "Preempted sequences"),
    "raylora:steps": ("steps", "Steps of the engine"),
    "raylora:images_encoded": ("images_encoded", "Passes of an image through the tower"),
    "raylora:adapter_reads": ("adapter_reads", "Adapters read from storage"),
    "raylora:adapter_loads": ("adapter_loads", "Adapters put on the device"),
    "raylora:adapter_evictions": ("adapter_evictions", "Adapters taken off the device"),
}
_GAUGES = {
    "vllm:num_requests_running": (attrgetter("running"), "Running sequences"),
    "vllm:num_requests_waiting": (attrgetter("waiting"), "Sequences that wait to start"),
    "vllm:kv_cache_usage_perc": (
        lambda stats: stats.kv_blocks_used / max(stats.kv_blocks, 1),
        "The share of the KV cache in use, from 0 to 1",
    ),
    "raylora:adapter_leases": (attrgetter("leases"), "Holds of sequences on adapters"),
    "raylora:host_adapter_bytes": (attrgetter("host_adapter_bytes"), "Adapters in host memory"),
    "raylora:device_adapter_bytes": (attrgetter("device_adapter_bytes"), "Adapters on the device"),
}


class Metrics:
    """No label is an adapter's name: there may be thousands, and each is a tenant's."""

    def __init__(self, model_name: str) -> None:
        # Requests that are arriving, waiting or being answered.
        self.pending = 0
        # As much of their bodies as has arrived.
        self.pending_bytes = 0
        self._model_name = model_name
        self._engines: list[EngineStatus] = []
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter(
            "raylora:http_requests", "HTTP requests", ("route", "status"), registry=registry
        )
        labels = ("model_name", "finished_reason")
        self._finished = Counter(
            "vllm:request_success", "Finished choices", labels, registry=registry
        )
        self.first_answer, self.whole_answer = (
            Histogram(name, text, labels[:1], registry=registry, buckets=_SECONDS).labels(
                model_name
            )
            for name, text in (
                ("vllm:time_to_first_token_seconds", "Until a stream's first chunk"),
                ("vllm:e2e_request_latency_seconds", "Until an answer's end"),
            )
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_choices(self, answer: Json) -> None:
        for choice in answer.get("choices", ()):
            if reason := choice["finish_reason"]:
                self._finished.labels(self._model_name, reason).inc()

    def text(self, engines: list[EngineStatus]) -> bytes:
        self._engines = engines
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Any]:
        yield GaugeMetricFamily("raylora:pending_requests", "Requests being served", self.pending)
        yield GaugeMetricFamily("raylora:pending_bytes", "Their bodies", self.pending_bytes)
        yield GaugeMetricFamily("raylora:engines", "Engines that are alive", len(self._engines))
        for name, (field, text) in _COUNTERS.items():
            yield self._per_engine(CounterMetricFamily, name, text, attrgetter(field))
        for name, (read, text) in _GAUGES.items():
            yield self._per_engine(GaugeMetricFamily, name, text, read)

    def _per_engine(self, kind: Any, name: str, text: str, read: Any) -> Any:
        family = kind(name, text, labels=("model_name", "engine"))
        for stats, _, engine in self._engines:
            family.add_metric((self._model_name, engine), read(stats))
        return family
