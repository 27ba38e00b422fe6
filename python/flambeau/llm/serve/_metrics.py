"""What /metrics shows. Each figure is the sum over the server's models."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from flambeau.llm._llm import LLM

_GAUGES = {
    "pages": "Pages of the KV cache, of 16 tokens each.",
    "free_pages": "Pages that hold nothing.",
    "prefix_pages": "Pages that a later prompt may reuse.",
    "running": "Replies in the batch.",
    "waiting": "Replies that wait for a place in it.",
}
_COUNTERS = {
    "steps": "Runs of the model.",
    "prompt_tokens": "Tokens of prompts.",
    "reused_tokens": "Tokens that came from the prefix cache.",
    "new_tokens": "Tokens that were generated.",
    "drafted_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Guesses that were right.",
    "preemptions": "Replies that were set aside because the cache was full.",
}


class Metrics(Collector):
    def __init__(self, models: list[LLM]) -> None:
        self._models, self.registry = models, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "flambeau_requests",
            "By HTTP status; 499 is a client that left.",
            ["status"],
            registry=self.registry,
        )
        seconds = [2.0**power for power in range(-6, 9)]
        self.first_token, self.duration = (
            Histogram(f"flambeau_{name}_seconds", meaning, buckets=seconds, registry=self.registry)
            for name, meaning in (
                ("time_to_first_token", "From a request's arrival to its first token."),
                ("request_duration", "From a request's arrival to its last token."),
            )
        )

    def collect(self) -> Iterator[Metric]:
        each = [model.statistics() for model in self._models]
        for family, meanings in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, meaning in meanings.items():
                yield family(f"flambeau_{name}", meaning, sum(x.get(name, 0) for x in each))
