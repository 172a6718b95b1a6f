"""What `/metrics` reports to Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nybble.llm import LLM
from nybble.server.generation import Generation

# Fields of the engine's statistics.
_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences in the queue",
    "free_pages": "Pages of the KV cache that no sequence holds",
    "total_pages": "Pages of the KV cache",
}
_COUNTERS = {
    "preemptions": "Sequences set aside for lack of pages",
    "prompt_tokens": "Prompt tokens received",
    "cached_tokens": "Prompt tokens found in the cache",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Tokens guessed by speculation",
    "accepted_tokens": "Guessed tokens that were right",
}


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self.failures = Counter("nybble_failures", "Requests answered with an error", ["status"], registry=registry)
        self._choices = Counter("nybble_choices", "Choices ended", ["reason"], registry=registry)
        self._latency = Histogram("nybble_first_token_seconds", "Time to a request's first token", registry=registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in fields.items():
                yield family(f"nybble_{name}", meaning, value=getattr(stats, name))

    def record(self, generation: Generation) -> None:
        for choice in generation.choices:
            self._choices.labels(choice.finish_reason or "aborted").inc()
        if generation.first_token_at:
            self._latency.observe(generation.first_token_at - generation.started)
