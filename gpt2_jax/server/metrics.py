"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpt2_jax.engine.engine import Engine

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter("gpt2_jax_requests", "Requests, by HTTP status.", ["status"], registry=self.registry)
        self.first_token = Histogram(
            "gpt2_jax_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        yield GaugeMetricFamily("gpt2_jax_running", "Completions in the batch.", stats.running)
        yield GaugeMetricFamily("gpt2_jax_waiting", "Completions in the queue.", stats.waiting)
        yield GaugeMetricFamily("gpt2_jax_pages", "Pages in the cache.", stats.pages)
        yield GaugeMetricFamily("gpt2_jax_pages_in_use", "Pages that completions hold.", stats.pages_in_use)
        yield CounterMetricFamily(
            "gpt2_jax_prefilled_tokens", "Prompt tokens not in the cache.", stats.prefilled_tokens
        )
        yield CounterMetricFamily("gpt2_jax_generated_tokens", "New tokens.", stats.generated_tokens)
