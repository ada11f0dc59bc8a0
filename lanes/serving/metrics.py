"""Prometheus metrics. The engine's are read when they are scraped, so a token costs nothing here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine.engine import Engine
from ..engine.loop import COUNTS

STATUS = "lanec.status"  # the key, in an ASGI scope, of the status to count; a stream may fail after its 200
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class EngineStats(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        for name, value in self._engine.stats().items():
            family = CounterMetricFamily if name in COUNTS else GaugeMetricFamily
            yield family(f"lanec_{name}", f"`{name}` of Engine.stats().", value)


class Metrics:
    def __init__(self, engine: Engine | None = None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter, timer = partial(Counter, registry=registry), partial(Histogram, buckets=SECONDS, registry=None)
        self.open = Gauge("lanec_http_open", "POST requests that have not ended.", registry=registry)
        self.responses = counter("lanec_http_responses", "Requests that have ended.", ["path", "status"])
        self.first_token = timer("lanec_first_token_seconds", "From a request's arrival to a choice's first token.")
        self.duration = timer("lanec_completion_seconds", "From a request's arrival to the end of its answer.")
        self.of_model: list[Collector] = [EngineStats(engine), self.first_token, self.duration] if engine else []
        for collector in self.of_model:
            registry.register(collector)


class SharedMetrics(Metrics, Collector):
    """Those of a server with several models. What belongs to one of them has the label `model`."""

    def __init__(self, models: Mapping[str, Metrics]) -> None:
        super().__init__()
        self._models = models
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for name, metrics in self._models.items():
            for family in (family for collector in metrics.of_model for family in collector.collect()):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                into.samples += [one._replace(labels={"model": name, **one.labels}) for one in family.samples]
        yield from merged.values()
