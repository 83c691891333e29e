"""The figures that /metrics gives Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Histogram

COUNTERS = {
    "requests": "Requests that a model has begun to answer.",
    "accepted": "Replies at or above the adapter's threshold.",
    "deferred": "Requests that were handed to the fallback.",
    "fallback_errors": "Calls to the fallback that failed, audits included.",
    "fallback_tokens": "Tokens that the fallback read and wrote, audits included.",
    "fallback_tokens_saved": "An estimate of the fallback's tokens for the requests that it never saw.",
    "audited": "Accepted replies that were compared with the fallback's.",
    "audit_disagreements": "Audited replies that differed from the fallback's.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._counters = {
            name: Counter(f"tunewright_{name}", meaning, ["model"], registry=self.registry)
            for name, meaning in COUNTERS.items()
        }
        self.latency = Histogram(
            "tunewright_request_seconds",
            "The time until a reply was whole.",
            ["model", "answered_by"],
            registry=self.registry,
        )

    def count(self, model: str, **amounts: float) -> None:
        """Every counter is touched, so that a ratio has both its parts from the first request on."""
        for name, counter in self._counters.items():
            counter.labels(model).inc(amounts.get(name, 0))
