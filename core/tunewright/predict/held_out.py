"""The rows that a threshold is certified on: which count, which are related, and which were used before."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress

from tunewright.adapters.store import find_adapter
from tunewright.base.earlier_split import row_key
from tunewright.base.episodes import Example
from tunewright.base.related import group_rows, is_related
from tunewright.base.text import fold_value, short_hash
from tunewright.data.splits import is_audited
from tunewright.evaluate.threshold import next_risk
from tunewright.records.adapter import CalibrationTries, CalibrationTry
from tunewright.tuned.calibration import calibration_fingerprint
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

REASONS = {
    "trained_on": "the adapter was trained on them, or on related rows",
    "chose_checkpoint": "they chose its checkpoint or its prompt",
    "not_audited": "they were recorded for being hard, and not by --audit",
}
TRIES = "calibration_tries.json"
LEAST_SHARED = 0.25  # of the smaller sample; two draws from the same traffic share their commonest prompts


def independent_units(examples: Sequence[Example]) -> list[str]:
    """The group of each example. The server drew each of its rows by itself, so those are in none."""
    others = [example for example in examples if is_audited(example.row) is None]
    groups = iter(group_rows(others))
    return [next(groups) if is_audited(e.row) is None else f"draw {at}" for at, e in enumerate(examples)]


def fair_rows(
    tuned: TunedModel, examples: Sequence[Example], trained_on: frozenset[str]
) -> tuple[list[Example], dict[str, int]]:
    """The examples that can be used, and how many are left out for each of `REASONS`."""
    groups, faults = independent_units(examples), defaultdict[str, set[str]](set)
    for group, example in zip(groups, examples, strict=True):
        seen = is_related(example, trained_on)
        found = (seen, is_related(example, tuned.chosen_on), is_audited(example.row) is False)
        faults[group].update(compress(REASONS, found))
    reasons = [next((reason for reason in REASONS if reason in faults[group]), None) for group in groups]
    left_out = Counter(filter(None, reasons))
    kept = [example for example, reason in zip(examples, reasons, strict=True) if reason is None]
    for reason, count in left_out.items():
        log.warning(f"{count:,} of the {len(examples):,} rows are left out: {REASONS[reason]}.")
    return kept, {reason: left_out[reason] for reason in REASONS}


class Tries:
    """A search for a threshold on these rows, and the earlier ones with which it divides the risk."""

    def __init__(self, tuned: TunedModel, examples: Sequence[Example]) -> None:
        assert tuned.adapter is not None
        self._path = find_adapter(str(tuned.source)) / TRIES
        self._record = CalibrationTries.read(self._path) if self._path.exists() else CalibrationTries()
        answered = sorted((row_key(example), fold_value(example.target)) for example in examples)
        rows, sample = {key for key, _ in answered}, short_hash(json.dumps(answered))
        adapter = calibration_fingerprint(tuned.adapter)
        earlier = [each for each in self._record.tries if each.adapter == adapter]
        # The very same rows give the same measurements, so they are no new try.
        new = CalibrationTry(adapter=adapter, sample=sample, rows=sorted(rows), risk=0)
        self._own = next((each for each in earlier if each.sample == sample), new)
        self.spent = [
            each.risk
            for each in earlier
            if each is not self._own
            and len(rows.intersection(each.rows)) >= LEAST_SHARED * min(len(rows), len(each.rows))
        ]

    def risk(self, least: float) -> float:
        """This try's part of the risk. `least` is as in `next_risk`."""
        return max(next_risk(self.spent, least), self._own.risk)

    def add(self, risk: float) -> None:
        """Record that this try has spent `risk`."""
        others = [each for each in self._record.tries if each is not self._own]
        CalibrationTries(tries=[*others, self._own.model_copy(update={"risk": risk})]).write(self._path)
