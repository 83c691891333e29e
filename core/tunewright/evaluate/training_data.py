"""Finding the rows that an adapter was trained on, so that its rivals learn from the same."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tunewright.adapters.adapter import Adapter
from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError, TunewrightError
from tunewright.base.labels import label_set
from tunewright.base.related import is_related, related_keys
from tunewright.base.seeds import seeded_sample
from tunewright.base.terminal import quietly
from tunewright.chat.constraints import Choices, ConstraintSetting
from tunewright.evaluate.rival import TrainingData, answered
from tunewright.host.job import Job
from tunewright.tuned.interface import settled
from tunewright.tuned.model import TunedModel

LEAST_SHARE_FOUND = 0.9  # with fewer of the adapter's rows, a rival would be a straw man
MOST_VALIDATION_ROWS = 1000


def _teacher(job: Job, tuned: TunedModel, train_data: str | None) -> Job:
    """The job that trained the adapter, with `train_data` as its data if that is given."""
    recorded, asked = tuned.record.settings, job.settings
    if train_data is None and (not recorded or recorded | {"system_prompt": None} == job.resolved_settings()):
        return job
    more = [] if train_data else asked.more_data or recorded.get("more_data", [])
    data = train_data or asked.data or recorded.get("data")
    return tuned.job(task=job.name, data=data, more_data=more, test_data=None)


def read_training_data(
    job: Job, tuned: TunedModel, train_data: str | None, tested: Sequence[Example]
) -> tuple[TrainingData, ConstraintSetting]:
    """What the rivals learn from, and the constraint that the task derives from those rows."""
    training = TrainingData(shots=job.task.shots(), shape=job.task.shape)
    replies = [reply for _, reply in answered(job.task, tested)]
    if not replies:
        return training, "auto"
    # Sets of labels and scores repeat too, but are no classes.
    classes = label_set if not job.task.shape or job.task.shape.stratified else lambda _: []
    train_data = None if train_data == "none" else train_data
    try:
        with quietly():
            teacher = _teacher(job, tuned, train_data)
            taught, spare = _rows(teacher, tuned.adapter, tested, whole=train_data is not None)
    except (TunewrightError, OSError) as error:
        cause = "No training rows are known." if not (tuned.record.settings or train_data) else None
        cause = cause or f"The adapter's training rows were not found: {error}"
        return replace(training, labels=classes(replies), missing=cause), "auto"
    examples, constraint = answered(teacher.task, taught), settled("auto", teacher.task, taught)
    labels = classes([reply for _, reply in examples])
    if isinstance(constraint, Choices) and classes is label_set:
        labels = labels or list(constraint.labels)
    validation = answered(teacher.task, seeded_sample(spare, MOST_VALIDATION_ROWS, 0))
    training = replace(training, shape=teacher.task.shape or training.shape)
    return replace(training, examples=examples, validation=validation, labels=labels), constraint


def _rows(
    teacher: Job, adapter: Adapter | None, tested: Sequence[Example], whole: bool
) -> tuple[list[Example], list[Example]]:
    """The examples to learn from, and those to choose settings on."""
    splits: dict[Split, list[Example]] = {"train": teacher.examples("train")}
    for split in ("validation", "test") if whole or teacher.settings.data else ("validation",):
        with suppress(InputError):  # a file may be all training rows
            splits[split] = teacher.examples(split)
    rows = [example for examples in splits.values() for example in examples]
    held_out = related_keys(tested)
    if adapter and adapter.trained_rows:
        taught = [example for example in splits["train"] if adapter.has_seen(example)]
        if len(taught) < len(adapter.trained_rows):  # the file has changed, and its split with it
            taught = list(filter(adapter.has_seen, rows))
        if (found := len({e.fingerprint() for e in taught})) < LEAST_SHARE_FOUND * len(adapter.trained_rows):
            raise InputError(f"only {found:,} of its {len(adapter.trained_rows):,} prompts are in the data.")
    else:
        limit = adapter.record.train.get("limit") if adapter else None
        listed = (
            rows if whole and not (adapter and adapter.record.settings) else teacher.examples("train", limit)
        )
        taught = [example for example in listed if not is_related(example, held_out)]
    used = held_out | related_keys(taught)
    return taught, [example for example in splits.get("validation", ()) if not is_related(example, used)]
