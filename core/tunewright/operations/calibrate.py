"""`calibrate`: find the confidence above which an adapter's answers can be relied on, and store it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from statistics import NormalDist
from typing import Any

from huggingface_hub import constants
from pydantic import Field, NonNegativeFloat

from tunewright.adapters.models import find_model
from tunewright.adapters.store import RECORD, find_adapter
from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError
from tunewright.base.process import map_bounded
from tunewright.base.terminal import progress_bar
from tunewright.base.text import fold_label
from tunewright.chat.constraints import Choices
from tunewright.data.reader import read_rows
from tunewright.data.splits import is_audited
from tunewright.evaluate.held_out import UNKNOWN_ROWS, labeller, seen_keys
from tunewright.evaluate.report import write_calibration_report
from tunewright.evaluate.results import choose_headline, headline
from tunewright.evaluate.rival import answered
from tunewright.evaluate.threshold import (
    Cut,
    certify,
    effective_rows,
    error_curve,
    next_risk,
    refutes,
    risk_left,
    rows_needed,
)
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import Source, passed_on, whole_file
from tunewright.operations.notebook import Rows, stored_inputs
from tunewright.operations.predict import AnswerOptions, adapter_context, open_to_predict
from tunewright.play.groups import check_ungraded, failures
from tunewright.predict.held_out import Tries, fair_rows, independent_units
from tunewright.predict.rows import BATCH_ROWS
from tunewright.records.adapter import AdapterRecord, Calibration
from tunewright.tuned.calibration import arithmetic, calibrated_forms, calibration_fingerprint
from tunewright.tuned.model import CONCURRENCY, Prediction, TunedModel
from tunewright.tuned.rows import RowReader

log = logging.getLogger(__name__)


class CalibrateOptions(AnswerOptions):
    max_error: float = Field(default=0.05, gt=0, lt=1)
    """The most that may be wrong among the accepted answers."""
    out_of_scope: str | None = None
    """Inputs that no answer fits. Accepting one is an error."""
    tolerance: NonNegativeFloat | None = None
    """For scores: how far from its target an answer may be, and still be right."""
    train_data: str | None = None
    """The training file of an adapter that does not list its rows, or `none` if it has seen none of these."""


def calibrate_adapter(
    adapter: Source,
    *,
    data: Rows = None,
    max_error: float | None = None,
    out_of_scope: Rows = None,
    tolerance: float | None = None,
    registry: Registry | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Find the threshold that accepts the most rows within `max_error`, and store it with the adapter.

    `data` is used whole; without it, the run's test rows are. `out_of_scope` holds inputs that no answer
    fits, and `more` holds `max_tokens`, `train_data` and fields of `Settings`. If no threshold can be
    certified, it is None and `problem` says why. A stored threshold then stays, unless the rows refute it and
    it is `withdrawn`.
    """
    values, adapter = passed_on(locals(), "adapter"), str(adapter)
    folder = find_adapter(adapter)
    if folder.is_relative_to(constants.HF_HUB_CACHE):
        raise InputError(
            "The threshold is stored with the adapter, so that must be in a folder of yours. Copy it first: "
            f"tunewright export {adapter} --format peft --out FOLDER"
        )
    with stored_inputs(values, None, registry) as (values, registry):
        if own_file := whole_file(values, "calibrate"):
            values["test_data"] = own_file
        if (given := values.pop("tolerance", None)) is not None:
            values["options"] = {**(values.get("options") or {}), "tolerance": given}
        context, options = adapter_context(adapter, values, CalibrateOptions, "calibrate", registry)
        with context:
            tuned, job = open_to_predict(adapter, context), Job(context)
            if not tuned.is_as_trained:
                raise InputError(
                    "A threshold is for the adapter's own prompt and constraint. Leave yours out."
                )
            if not own_file:
                log.info("No --data was given, so the run's test rows are used.")
            examples = _examples(tuned, job, options)
            if (seen := seen_keys(job, tuned, options.train_data)) is None:
                raise InputError(f"{adapter} {UNKNOWN_ROWS}.")
            examples, left_out = fair_rows(tuned, examples, seen)
            result = {"threshold": None, "coverage": 0.0, "max_error": options.max_error, "withdrawn": False}
            result |= {"rows": len(examples)} | _calibrate(tuned, job, examples, options)
    return result | {"left_out": left_out}


def _examples(tuned: TunedModel, job: Job, options: CalibrateOptions) -> list[Example]:
    """The labelled rows, and those that no answer fits, which have no target."""
    labelled = job.examples("test")
    if not answered(job.task, labelled[:BATCH_ROWS]) and not labelled[0].tools:
        raise InputError(
            "Calibration needs rows that are answered in one reply and have a right answer. "
            "Give such rows with --data."
        )
    if job.task.shape and job.task.metric == job.task.shape.metric:
        job.task.shape.check_right_answers()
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
    max_error, stored = options.max_error, tuned.record.calibration
    groups, tries = independent_units(examples), Tries(tuned, examples)
    count, bound = effective_rows(groups), f"A bound of {max_error * 100:g}%"
    if count < len(examples):
        log.info(f"The {len(examples):,} rows form {len(set(groups)):,} groups of repeated or related rows.")
    risk, problem = tries.risk(least=(1 - max_error) ** math.floor(count)), None
    if count < (needed := rows_needed(max_error, risk_left(tries.spent))):
        related = f", which count as {math.floor(count):,} since some are related" * (count < len(examples))
        again = " after the earlier tries on these rows" * bool(tries.spent)
        problem = (
            f"{bound} needs at least {needed:,} rows{again}, even if none is answered wrongly, and there are "
            f"{len(examples):,}{related}. Give more with --data, or raise --max-error."
        )
        if not stored or len(examples) < rows_needed(stored.max_error):
            return {"problem": problem}
    tuned.load()
    answers, right = _measure(tuned, job, examples, options.max_tokens)
    confidences = [0.0 if answer.error else answer.confidence or 0.0 for answer in answers]
    curve = error_curve(confidences, right)
    if problem is None:
        tries.add(risk)
        assert tuned.adapter is not None
        if found := _certified(confidences, right, max_error, groups, risk):
            calibration = _calibration(tuned, job, examples, found)
            # A release has no vectors, and so other confidences. Each bound is for its own copy.
            plain = [
                each / (answer.familiarity or 1) for each, answer in zip(confidences, answers, strict=True)
            ]
            if tuned.adapter.vectors is not None and (
                found := _certified(plain, right, max_error, groups, risk)
            ):
                found["fingerprint"] = calibration_fingerprint(replace(tuned.adapter, vectors=None))
                calibration.without_vectors = calibration.model_copy(update=found)
            return _store(tuned, calibration)
        next_try = next_risk([*tries.spent, risk])
        problem = f"{bound} cannot be shown: {_shortfall(curve, max_error, next_try, len(examples) / count)}"
    accepted = [at for at, answer in enumerate(answers) if answer.accepted]
    outcomes = [right[at] for at in accepted]
    if not (stored and refutes(outcomes, [groups[at] for at in accepted], stored.max_error)):
        return {"curve": curve, "problem": problem}
    _store(tuned, None)
    withdrawal = (
        f"The stored threshold is withdrawn: {outcomes.count(False):,} of the {len(outcomes):,} rows that it "
        f"accepts are wrong, where it promised under {stored.max_error * 100:g}%."
    )
    return {"curve": curve, "problem": f"{withdrawal} {problem}", "withdrawn": True}


def _certified(
    confidences: Sequence[float], right: Sequence[bool], max_error: float, groups: Sequence[str], risk: float
) -> dict[str, Any] | None:
    cut = certify(confidences, right, max_error, groups, risk)
    if not (cut and cut.threshold > 0):
        return None
    curve = error_curve(confidences, right)
    return {**cut._asdict(), "max_error": max_error, "curve": curve, "groups": len(set(groups))}


def _calibration(
    tuned: TunedModel, job: Job, examples: Sequence[Example], found: dict[str, Any]
) -> Calibration:
    """What was found, with what it was measured on."""
    assert tuned.adapter is not None
    (backend, precision), base = arithmetic(tuned.context), find_model(tuned.context.pinned_model())
    # Rows of --out-of-scope have no answer, and so no labeller.
    teachers = {labeller(example, None) for example in examples if example.target is not None}
    return Calibration(
        **found,
        rows=len(examples),
        out_of_scope=_count_out_of_scope(tuned, job, examples),
        shape_options=shape.options.model_dump(include={"tolerance", "same_text"}, exclude_none=True)
        if (shape := job.task.shape)
        else {},
        fingerprint=calibration_fingerprint(tuned.adapter),
        backend=backend,
        precision=precision,
        base_revision=base.revision,
        base_fingerprint=base.weights_hash(),
        forms=calibrated_forms(examples, tuned.record),
        teacher=teachers.pop() if len(teachers) == 1 else None,
    )


def _store(tuned: TunedModel, calibration: Calibration | None) -> dict[str, Any]:
    """Put the calibration into the adapter's record and report, or with None take it out."""
    folder = find_adapter(str(tuned.source))
    # Read anew, as the loaded record has paths that followed a move.
    record = AdapterRecord.read(folder / RECORD) if (folder / RECORD).exists() else AdapterRecord()
    record.calibration = calibration
    if not record.head:
        record.chat_template = tuned.guides.template.source  # the threshold depends on it
    record.write(folder / RECORD)
    report = write_calibration_report(folder, calibration)
    return calibration.model_dump(mode="json") | {"report": str(report)} if calibration else {}


def _measure(
    tuned: TunedModel, job: Job, examples: Sequence[Example], max_tokens: int | None
) -> tuple[list[Prediction], list[bool]]:
    """Each example's answer, and whether that is right."""
    answers: list[Prediction] = []
    episodes = []
    with progress_bar("calibrate", len(examples)) as advance:
        for start in range(0, len(examples), BATCH_ROWS):
            batch = examples[start : start + BATCH_ROWS]
            answers += tuned.answer(batch, max_tokens)
            for example, answer in zip(batch, answers[start:], strict=True):
                reply = answer.message or {"role": "assistant", "content": ""}
                episodes.append(Episode(example, [*tuned.messages(example), reply]))
                advance()
    graded = [episode for episode in episodes if episode.example.target is not None]
    job.context.wait(map_bounded(lambda episode: job.rewards.grade([episode]), graded, CONCURRENCY))
    # Leaving such rows out could hide errors, so none is allowed.
    check_ungraded(failures(graded), len(graded), 0, "rows", "Fix that, and calibrate again.")
    metric, _ = choose_headline(job.task, graded, None, {})
    if (
        job.task.shape
        and job.task.metric == job.task.shape.metric
        and headline(graded[0], "accuracy") is not None
    ):
        metric = "accuracy"  # the headline may be an error, or no mean over rows
    scores = [headline(episode, metric) or 0 for episode in episodes]
    if not all(0 <= score <= 1 for score in scores):
        raise InputError(
            f"An answer counts as right when it scores 1, and this {metric} is not between 0 and 1. "
            "Name a reward that is, with --reward."
        )
    return answers, [math.isclose(score, 1) for score in scores]


def _shortfall(curve: Sequence[Cut], max_error: float, risk: float, rows_a_unit: float) -> str:
    """What is lacking for a next try at this `risk`."""
    best = min((cut for cut in curve if cut.coverage >= 0.3), key=lambda cut: cut.error)
    said = f"at best {best.error:.1%} are wrong, among the most confident {best.coverage:.0%} of the rows."
    if best.error >= max_error:
        return f"{said} Train a better adapter, or raise --max-error."
    # The normal approximation of the test, at the rate that was seen.
    spread = NormalDist().inv_cdf(risk / 2) ** 2 * max_error * (1 - max_error)
    accepted = rows_a_unit * max(rows_needed(max_error, risk), spread / (max_error - best.error) ** 2)
    return (
        f"{said} If that holds, about {math.ceil(accepted / best.coverage / 10) * 10:,} rows would show it."
    )


def _count_out_of_scope(tuned: TunedModel, job: Job, examples: Sequence[Example]) -> int:
    count = sum(example.target is None for example in examples)
    if isinstance(tuned.constraint, Choices):
        labels = set(map(fold_label, tuned.constraint.labels))
        count += sum(fold_label(reply) not in labels for _, reply in answered(job.task, examples))
    return count
