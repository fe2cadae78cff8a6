"""What /metrics reports."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from braze.llm import Engine
from braze.server.job import Job

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineState(engine))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"braze_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"braze_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        self.errors = counter("errors", "Error responses.", "status")
        self.first_token = histogram("time_to_first_token", "From queueing to the first token.")
        self._duration = histogram("request_duration", "From queueing to the last token.")
        self._finished = counter("completions", "Completions that ended.", "finish_reason")
        self._tokens = (  # In the order of `Usage`.
            counter("prompt_tokens", "Prompt tokens of requests that ended."),
            counter("cached_prompt_tokens", "Those of them that the prefix cache held."),
            counter("generation_tokens", "Tokens generated for requests that ended."),
        )

    def count_job(self, job: Job) -> None:
        self._duration.observe(time.monotonic() - job.arrival)
        for counter, tokens in zip(self._tokens, job.usage(), strict=False):
            counter.inc(tokens)
        for sequence in job.sequences:
            self._finished.labels(sequence.finish_reason).inc()


class _EngineState(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, text, value in (
            ("sequences_running", "Sequences that hold pages.", stats.running),
            ("sequences_waiting", "Sequences that wait for pages.", stats.waiting),
            ("kv_cache_tokens", "The size of the KV cache.", stats.cache_tokens),
            ("kv_cache_usage_ratio", "The share that sequences hold.", stats.cache_usage),
        ):
            yield GaugeMetricFamily(f"braze_{name}", text, value)
        for name, text, value in (
            ("preemptions", "Times that a sequence gave up its pages.", stats.preemptions),
            ("spec_decode_num_draft_tokens", "Drafted tokens verified.", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Those accepted.", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"braze_{name}", text, value)
