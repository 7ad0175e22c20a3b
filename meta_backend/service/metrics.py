"""What /metrics exports."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from meta_backend.service.buffers import Buffers

_PREFIX = "meta_backend_"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_OF_DEVICES = (
    (GaugeMetricFamily, "memory_bytes", "Memory that the device holds."),
    (CounterMetricFamily, "compute_seconds", "Time that the device spent computing."),
    (CounterMetricFamily, "waiting_seconds", "Time that the device spent waiting for its peers."),
)


class Metrics:
    def __init__(self, buffers: Buffers) -> None:
        self._registry = registry = CollectorRegistry()
        self.models: list[Any] = []

        def histogram(name: str, meaning: str, labels: list[str], buckets: Any = _SECONDS) -> Histogram:
            return Histogram(_PREFIX + name, meaning, labels, registry=registry, buckets=buckets)

        self.requests = Counter(
            f"{_PREFIX}requests", "Requests; 499 if the caller left.", ["model", "route", "status"], registry=registry
        )
        self.request_seconds = histogram("request_seconds", "Latency of answered requests.", ["model", "route"])
        self.queue_seconds = histogram("queue_seconds", "Time that requests waited in the queue.", ["model"])
        self.batch_size = histogram("batch_size", "Prompts in each batch.", ["model"], [2**k for k in range(12)])
        reserved = Gauge(f"{_PREFIX}buffer_bytes", "Memory reserved for bodies and answers.", registry=registry)
        reserved.set_function(lambda: buffers.reserved_bytes)
        registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for name, meaning, read in (
            ("queue_length", "Requests that wait.", lambda model: model.queue.waiting),
            ("running_requests", "Requests at the replicas.", lambda model: model.queue.running),
            ("ready_replicas", "Replicas that can answer.", lambda model: sum(each.ready for each in model.replicas)),
        ):
            gauge = GaugeMetricFamily(_PREFIX + name, meaning, labels=["model"])
            for model in self.models:
                gauge.add_metric([model.name], read(model))
            yield gauge
        for kind, field, meaning in _OF_DEVICES:
            family = kind(f"{_PREFIX}device_{field}", meaning, labels=["model", "replica", "rank", "device"])
            for model in self.models:
                for replica in model.replicas:
                    for device in replica.devices:
                        labels = [model.name, replica.replica, str(device["rank"]), device["name"]]
                        family.add_metric(labels, device[field])
            yield family
        steps = CounterMetricFamily(f"{_PREFIX}image_steps", "Denoising steps that ran.", labels=["model", "replica"])
        for model in self.models:
            for replica in model.replicas:
                if replica.steps is not None:
                    steps.add_metric([model.name, replica.replica], replica.steps)
        yield steps
