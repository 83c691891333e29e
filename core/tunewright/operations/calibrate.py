"""`calibrate`: find the confidence above which an adapter's answers can be relied on, and store it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from pydantic import Field

from tunewright.adapters.models import find_model
from tunewright.adapters.store import RECORD, find_adapter
from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError
from tunewright.base.process import map_bounded
from tunewright.base.terminal import progress_bar
from tunewright.base.text import fold_label
from tunewright.chat.constraints import Choices
from tunewright.data.reader import read_rows
from tunewright.evaluate.report import write_calibration_report
from tunewright.evaluate.results import choose_headline, headline
from tunewright.evaluate.rival import answered
from tunewright.evaluate.threshold import Cut, certify, error_curve, rows_needed
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import whole_file
from tunewright.operations.notebook import stored_inputs
from tunewright.operations.predict import AnswerOptions, adapter_context, open_to_predict
from tunewright.play.groups import check_ungraded, failures
from tunewright.predict.held_out import fair_rows, is_audited
from tunewright.predict.rows import BATCH_ROWS
from tunewright.records.adapter import AdapterRecord, Calibration
from tunewright.tuned.calibration import arithmetic, calibrated_forms, calibration_fingerprint
from tunewright.tuned.model import CONCURRENCY, TunedModel
from tunewright.tuned.rows import RowReader

log = logging.getLogger(__name__)


class CalibrateOptions(AnswerOptions):
    max_error: float = Field(default=0.05, gt=0, lt=1)
    out_of_scope: str | None = None


def calibrate_adapter(
    adapter: str | Path, *, registry: Registry | None = None, **values: Any
) -> dict[str, Any]:
    """Find the threshold that accepts the most rows within `max_error`, and store it with the adapter.

    Keywords are `max_error`, `out_of_scope` (a file of inputs that no answer fits), `max_tokens` and the
    fields of `Settings`. `data` is used whole; without it, the run's test rows are. If no threshold can be
    certified, `threshold` is None, `problem` says why, and the adapter stays as it was.
    """
    folder = find_adapter(adapter)
    if folder.is_relative_to(constants.HF_HUB_CACHE):
        raise InputError(
            "The threshold is stored with the adapter, so that must be in a folder of yours. Copy it first: "
            f"tunewright export {adapter} --format peft --out FOLDER"
        )
    with stored_inputs(values, None, registry) as (values, registry):
        if own_file := whole_file(values, "calibrate"):
            values["test_data"] = own_file
        context, options = adapter_context(adapter, values, CalibrateOptions, "calibrate", registry)
        with context:
            tuned, job = open_to_predict(adapter, context), Job(context)
            if not tuned.is_as_trained:
                raise InputError(
                    "A threshold is for the adapter's own prompt and constraint. Leave yours out."
                )
            if not own_file:
                log.info("No --data was given, so the run's test rows are used.")
            examples, left_out = fair_rows(tuned, _examples(tuned, job, options))
            result = {
                "threshold": None,
                "coverage": 0.0,
                "max_error": options.max_error,
                "rows": len(examples),
            }
            result |= _calibrate(tuned, job, examples, options)
    return result | {"left_out": left_out}


def _examples(tuned: TunedModel, job: Job, options: CalibrateOptions) -> list[Example]:
    """The labelled rows, and those that no answer fits, which have no target."""
    labelled = job.examples("test")
    if not answered(job.task, labelled[:BATCH_ROWS]) and not labelled[0].tools:
        raise InputError(
            "Calibration needs rows that are answered in one reply and have a right answer. "
            "Give such rows with --data."
        )
    job.prepare()
    # Where the larger model's answer fitted no label, `serve --record` marked the row as not to be learned.
    unanswerable = [example for example in job.task.counterexamples("test") if is_audited(example.row)]
    if source := options.out_of_scope:
        first = list(islice(read_rows(source, lambda row, _: row), BATCH_ROWS))
        reader = RowReader(tuned.record, tuned.task, source, first)
        unanswerable += read_rows(source, lambda row, _: tuned.pose(row, reader))
    return [*labelled, *(replace(example, target=None) for example in unanswerable)]


def _calibrate(
    tuned: TunedModel, job: Job, examples: Sequence[Example], options: CalibrateOptions
) -> dict[str, Any]:
    max_error = options.max_error
    needed, bound = rows_needed(max_error), f"A bound of {max_error * 100:g}%"
    if len(examples) < needed:
        return {
            "problem": f"{bound} needs at least {needed:,} rows, even if none is answered wrongly, and there "
            f"are {len(examples):,}. Give more with --data, or raise --max-error."
        }
    tuned.load()
    confidences, right = _measure(tuned, job, examples, options.max_tokens)
    curve, cut = error_curve(confidences, right), certify(confidences, right, max_error)
    if cut is None or cut.threshold <= 0:
        return {"curve": curve, "problem": f"{bound} cannot be shown: {_shortfall(curve, max_error)}"}
    assert tuned.adapter and tuned.source
    (backend, precision), base = arithmetic(tuned.context), find_model(tuned.context.pinned_model())
    calibration = Calibration(
        **cut._asdict(),
        max_error=max_error,
        rows=len(examples),
        out_of_scope=_count_out_of_scope(tuned, job, examples),
        curve=list(curve),
        fingerprint=calibration_fingerprint(tuned.adapter),
        backend=backend,
        precision=precision,
        base_revision=base.revision,
        base_fingerprint=base.fingerprint(),
        forms=calibrated_forms(examples, tuned.record),
    )
    folder, stored = find_adapter(tuned.source), calibration.model_dump(mode="json")
    # Read anew, as the loaded record has paths that followed a move.
    record = AdapterRecord.read(folder / RECORD) if (folder / RECORD).exists() else AdapterRecord()
    record.model_copy(update={"calibration": calibration}).write(folder / RECORD)
    return stored | {"report": str(write_calibration_report(folder, calibration))}


def _measure(
    tuned: TunedModel, job: Job, examples: Sequence[Example], max_tokens: int | None
) -> tuple[list[float], list[bool]]:
    """Each example's confidence, and whether its answer is right. A failed answer is never accepted."""
    confidences, episodes = [], []
    with progress_bar("calibrate", len(examples)) as advance:
        for start in range(0, len(examples), BATCH_ROWS):
            batch = examples[start : start + BATCH_ROWS]
            for example, answer in zip(batch, tuned.answer(batch, max_tokens), strict=True):
                confidences.append(0.0 if answer.error else answer.confidence or 0.0)
                reply = answer.message or {"role": "assistant", "content": ""}
                episodes.append(Episode(example, [*tuned.messages(example), reply]))
                advance()
    graded = [episode for episode in episodes if episode.example.target is not None]
    job.context.wait(map_bounded(lambda episode: job.rewards.grade([episode]), graded, CONCURRENCY))
    # Leaving such rows out could hide errors, so none is allowed.
    check_ungraded(failures(graded), len(graded), 0, "rows", "Fix that, and calibrate again.")
    metric, _ = choose_headline(job.task, graded, None, {})
    scores = [headline(episode, metric) or 0 for episode in episodes]
    if not all(0 <= score <= 1 for score in scores):
        raise InputError(
            f"An answer counts as right when it scores 1, and this {metric} is not between 0 and 1. "
            "Name a reward that is, with --reward."
        )
    return confidences, [math.isclose(score, 1) for score in scores]


def _shortfall(curve: Sequence[Cut], max_error: float) -> str:
    best = min((cut for cut in curve if cut.coverage >= 0.3), key=lambda cut: cut.error)
    said = f"at best {best.error:.1%} are wrong, among the most confident {best.coverage:.0%} of the rows."
    if best.error >= max_error:
        return f"{said} Train a better adapter, or raise --max-error."
    # The normal approximation of the test, at the rate that was seen.
    accepted = max(rows_needed(max_error), 4 * max_error * (1 - max_error) / (max_error - best.error) ** 2)
    return (
        f"{said} If that holds, about {math.ceil(accepted / best.coverage / 10) * 10:,} rows would show it."
    )


def _count_out_of_scope(tuned: TunedModel, job: Job, examples: Sequence[Example]) -> int:
    count = sum(example.target is None for example in examples)
    if isinstance(tuned.constraint, Choices):
        labels = set(map(fold_label, tuned.constraint.labels))
        count += sum(fold_label(reply) not in labels for _, reply in answered(job.task, examples))
    return count
