"""Prometheus metrics."""

import collections
import os
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hearthd.hosting.host import ModelHost
from hearthd.protocol.stats import Stats
from hearthd.protocol.updates import Usage

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAUGES = (
    ("waiting", "Answers in the queue"),
    ("running", "Answers in the pool"),
    ("pool_tokens", "Pool cells that running answers hold"),
    ("ram_cache_bytes", "Size of the prompt cache in RAM"),
    ("disk_cache_bytes", "Size of the prompt cache on disk"),
)
_COUNTERS = (
    ("prompt_tokens", "Prompt tokens computed"),
    ("completion_tokens", "Answer tokens written"),
    ("pauses", "Times that a running answer gave up its place"),
    ("drafted_tokens", "Tokens guessed ahead"),
    ("accepted_draft_tokens", "Guessed tokens that proved right"),
    ("encoded_tiles", "Parts of pictures that were encoded, not found in a cache"),
    ("step_seconds", "Time in engine steps"),
    ("model_seconds", "The part of the steps spent evaluating the model"),
)


class Metrics(Collector):
    def __init__(self, host: ModelHost) -> None:
        self._host = host
        registry = CollectorRegistry()
        self._registry = registry
        registry.register(self)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"hearthd_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self._queue = seconds("queue", "Time in the queue")
        self._first_token = seconds("first_token", "Time to the first token, queue included")
        self._per_token = seconds("per_token", "An answer's mean time from one token to the next")
        self._requests = Counter("hearthd_requests", "Generations that ended", ["outcome"], registry=registry)

    def observe(self, usage: Usage, outcome: str) -> None:
        self._requests.labels(outcome).inc()
        self._queue.observe(usage.queue_seconds)
        if usage.completion_tokens:
            self._first_token.observe(usage.queue_seconds + usage.prompt_seconds)
        if usage.completion_tokens > 1:
            self._per_token.observe(usage.answer_seconds / (usage.completion_tokens - 1))

    def collect(self) -> Iterator[Metric]:
        host = self._host
        stats = Stats()
        failed = host.past_failures.copy()
        stats.add_counters(host.past_stats)
        for supervisor in host.supervisors:
            stats.add_counters(supervisor.stats)
            if supervisor.kind.generates:
                stats.waiting += len(supervisor.waiters)
            failed[supervisor.kind.name] += supervisor.total_failures
        stats.disk_cache_bytes = host.resources.disk_cache_bytes
        failures = CounterMetricFamily(
            "hearthd_model_failures", "Model processes that crashed, hung or did not load", labels=["kind"]
        )
        for kind, count in failed.items():
            failures.add_metric([kind], count)
        yield failures
        yield from self._model_metrics()
        yield from self._process_metrics()
        for name, meaning in _GAUGES:
            yield GaugeMetricFamily(f"hearthd_{name}", meaning, getattr(stats, name))
        for name, meaning in _COUNTERS:
            yield CounterMetricFamily(f"hearthd_{name}", meaning, getattr(stats, name))
        reused = CounterMetricFamily(
            "hearthd_reused_tokens", "Prompt tokens found in a cache", labels=["tier"]
        )
        for tier, tokens in stats.reused_tokens.items():
            reused.add_metric([tier], tokens)
        yield reused

    def _model_metrics(self) -> Iterator[Metric]:
        """Names that share a process are counted under the first."""
        loads = CounterMetricFamily("hearthd_model_loads", "Times that a model was loaded", labels=["model"])
        memory = GaugeMetricFamily(
            "hearthd_model_memory_bytes",
            "What a loaded model takes of RAM or a device",
            labels=["model", "device"],
        )
        for supervisor in self._host.supervisors:
            if supervisor.retired:
                continue
            name = supervisor.spec.file.name
            loads.add_metric([name], supervisor.total_loads)
            if supervisor.granted:
                for device, size in supervisor.granted.memory.items():
                    memory.add_metric([name, device], size)
        yield loads
        yield memory

    def _process_metrics(self) -> Iterator[Metric]:
        """The standard process metrics. Memory and CPU time add up the web process and the models'."""
        clients = [supervisor.client for supervisor in self._host.supervisors if supervisor.client]
        ended_children = os.times().children_user + os.times().children_system
        totals = collections.defaultdict(float, process_cpu_seconds=ended_children)
        for client in clients:
            for family in ProcessCollector(pid=partial(int, client.process.pid), registry=None).collect():
                totals[family.name] += family.samples[0].value
        for family in ProcessCollector(registry=None).collect():
            if family.name.endswith(("memory_bytes", "cpu_seconds")):
                family.samples = [
                    sample._replace(value=sample.value + totals[family.name]) for sample in family.samples
                ]
            yield family

    def render(self) -> bytes:
        return generate_latest(self._registry)
