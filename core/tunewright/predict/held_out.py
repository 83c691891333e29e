"""The rows that a threshold may be certified on: those that neither taught the adapter nor chose it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tunewright.adapters.store import find_adapter
from tunewright.base.earlier_split import row_key
from tunewright.base.episodes import Example
from tunewright.base.errors import TunewrightError
from tunewright.base.moves import enclosing_run
from tunewright.base.terminal import quietly
from tunewright.records.run import RunRecord
from tunewright.records.split import read_split
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

REASONS = {
    "trained_on": "the adapter was trained on them",
    "chose_checkpoint": "they chose its checkpoint or its prompt",
    "repeated": "they repeat another row",
    "not_audited": "they were recorded for being hard, and not by --audit",
}


def is_audited(row: Mapping[str, Any]) -> bool | None:
    """For a row that `serve --record` wrote, whether it is in the random sample. None for any other row."""
    metadata = row.get("metadata") if "label_source" in row else None
    return metadata.get("audit") if isinstance(metadata, Mapping) else None


def fair_rows(tuned: TunedModel, examples: Sequence[Example]) -> tuple[list[Example], dict[str, int]]:
    """The examples that can be used, and how many are left out for each of `REASONS`."""
    adapter, chosen_on = tuned.adapter, _validation_keys(tuned)
    assert adapter is not None
    if not adapter.trained_rows:
        log.warning(
            "The adapter does not say which rows it was trained on. Make sure that none is among these."
        )
    kept: dict[str, Example] = {}
    left_out: Counter[str] = Counter()
    for example in examples:
        key = row_key(example)
        faults = [adapter.has_seen(example), key in chosen_on, key in kept, is_audited(example.row) is False]
        if any(faults):
            left_out[list(REASONS)[faults.index(True)]] += 1
        else:
            kept[key] = example
    for reason, count in left_out.items():
        log.warning(f"{count:,} of the {len(examples):,} rows are left out: {REASONS[reason]}.")
    return list(kept.values()), {reason: left_out[reason] for reason in REASONS}


def _validation_keys(tuned: TunedModel) -> set[str]:
    run = enclosing_run(find_adapter(str(tuned.source)))
    record = RunRecord.find(run) if run else None
    stages = [spec.model_dump() for spec in record.config.stages] if record else [tuned.record.train]
    if not any(stage.get("validate_every") or stage.get("kind") == "optimize-prompt" for stage in stages):
        return set()
    if run and (split := read_split(run)):
        return {key for key, side in split.sides.items() if side == "validation"}
    try:
        with quietly():
            return set(map(row_key, tuned.job().examples("validation")))
    except (TunewrightError, OSError):
        log.warning("The rows that chose the checkpoint were not found. Make sure that none is among these.")
        return set()
