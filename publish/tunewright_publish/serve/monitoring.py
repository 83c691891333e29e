"""What the server tells of its work: the metrics, and whether the audits have refuted a bound."""

import logging
import shlex

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tunewright.evaluate.held_out import SOME_MODEL
from tunewright.evaluate.threshold import Alarm
from tunewright.tuned.model import TunedModel
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.record import Record

log = logging.getLogger(__name__)

COUNTERS = {
    "requests": "Requests that a model has begun to answer.",
    "accepted": "Replies at or above the adapter's threshold.",
    "deferred": "Requests that were handed to the fallback.",
    "fallback_errors": "Calls to the fallback that failed, audits included.",
    "fallback_tokens": "Tokens that the fallback read and wrote, audits included.",
    "fallback_tokens_saved": "An estimate of the fallback's tokens for the requests that it never saw.",
    "audited": "Accepted replies that were compared with the fallback's.",
    "audit_disagreements": "Audited replies that differed from the fallback's.",
    "audits_skipped": "Requests that were drawn for the audit while too many audits were waiting.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._counters = {
            name: Counter(f"tunewright_{name}", meaning, ["model"], registry=self.registry)
            for name, meaning in COUNTERS.items()
        }
        self.alarm = Gauge(
            "tunewright_alarm", "1 once the audits have refuted the bound.", ["model"], registry=self.registry
        )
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


class Alarms:
    """A test of each bound that is on agreement with the fallback. The record keeps it over a restart."""

    def __init__(self, models: Models, fallback: str | None, record: Record | None, metrics: Metrics) -> None:
        self._models, self._fallback, self._record, self._metrics = models, fallback, record, metrics
        self._alarms: dict[str, Alarm] = {}  # by bound, so that a swap back and forth silences none

    def bound(self, tuned: TunedModel) -> str | None:
        """What tells the adapter's bound from any other, if the audits can test it."""
        stored = tuned.record.calibration
        # Where a distilled log named no teacher, the fallback is the model that the program called.
        teachers = (self._fallback, SOME_MODEL) if tuned.record.replaces else (self._fallback,)
        if not (stored and self._fallback and stored.teacher in teachers):
            return None
        return f"{stored.fingerprint} {stored.threshold:.6g} {stored.max_error:g}"

    def sounds(self, name: str, tuned: TunedModel) -> bool:
        alarm = self._alarm(name, tuned)
        return bool(alarm and alarm.sounds)

    def sounding(self) -> list[str]:
        """The names of the adapters that defer everything. It brings the gauge up to date."""
        states = {name: self.sounds(name, self._models.get(name)) for name in self._models.names[1:]}
        for name, sounds in states.items():
            self._metrics.alarm.labels(name).set(sounds)
        return [name for name, sounds in states.items() if sounds]

    def observe(self, name: str, tuned: TunedModel, disagrees: bool) -> None:
        """Take in the audit of an accepted reply."""
        if not (alarm := self._alarm(name, tuned)) or alarm.sounds:
            return
        alarm.observe(disagrees)
        if alarm.sounds:
            record = shlex.quote(str(self._record.of(name, tuned).path)) if self._record else "RECORD"
            log.warning(
                f"Alarm: after {alarm.audits:,} audits, '{name}' disagrees with {self._fallback} more often "
                f"than its bound of {alarm.max_error * 100:g}% allows. It now defers every request. "
                f"Train it anew: tunewright distill {record} --from {shlex.quote(str(tuned.source))} ..."
            )

    def _alarm(self, name: str, tuned: TunedModel) -> Alarm | None:
        if not ((bound := self.bound(tuned)) and tuned.record.calibration):
            return None
        if bound not in self._alarms:
            self._alarms[bound] = Alarm(tuned.record.calibration.max_error)
            for disagrees in self._record.of(name, tuned).audits(bound) if self._record else ():
                self.observe(name, tuned, disagrees)
        return self._alarms[bound]
