"""The rows on which a comparison is fair: those that every compared adapter held out, and none has seen."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tunewright.base.earlier_split import row_keys
from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError, TunewrightError
from tunewright.base.related import related_keys, related_rows
from tunewright.base.seeds import seeded_sample
from tunewright.base.settings import Settings
from tunewright.base.terminal import quietly
from tunewright.data.rows import BadRow
from tunewright.data.splits import split_sources
from tunewright.evaluate.training_data import LEAST_SHARE_FOUND
from tunewright.host.job import Job
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

SOME_MODEL = "a model"  # the labeller of rows that name none
UNKNOWN_ROWS = (
    "does not list the rows that it has seen. Name them with --train-data FILE, or add --train-data none if "
    "none of them is among these"
)


@dataclass(frozen=True)
class HeldOut:
    """The examples of an evaluation."""

    pool: list[Example]  # before any was left out
    examples: list[Example]
    posed: dict[str, list[Example]]  # the same, as each adapter is asked
    left_out: dict[str, int]  # by reason
    withheld: list[str]  # why no verdict holds on them


def find_held_out(
    job: Job, models: Mapping[str, TunedModel], split: Split, limit: int | None, train_data: str | None
) -> HeldOut:
    """`models` are the compared adapters, the final one last. Raises InputError if no row is left."""
    pool, sources, withheld = job.examples(split), _sources(job.settings), []
    final = next(reversed(list(models)), "")
    for name in list(models)[:-1] if job.settings.data else ():  # a file named with --data stands alone
        added, files, whole = _own_rows(job, models[name], split, pool)
        pool, sources = pool + added, sources + files
        if added:
            log.info(f"{len(added):,} {split} rows of '{name}' join those of '{final}'.")
        if not whole:
            withheld.append(f"the {split} rows of '{name}' were not found. Name the rows with --data FILE")

    posed, reasons = {}, dict[int, str]()
    for name, tuned in models.items():
        if (own := _as_trained(job, name, tuned, models[final], split, pool, sources)) is None:
            withheld.append(f"'{name}' was trained with other task options, which do not fit these examples")
        posed[name] = own = own or pool
        # Rows that an earlier adapter has seen unnoticed can only count against the final one.
        seen = seen_keys(job, tuned, train_data) if name == final else tuned.trained_on
        if seen is None:
            withheld.append(f"'{name}' {UNKNOWN_ROWS}")
        chosen = tuned.chosen_on if split == "test" else frozenset()
        for reason, keys in (("trained_on", seen), ("chose_checkpoint", chosen)):
            related = related_rows(own, keys) if keys else ()
            reasons = {at: reason for at, found in enumerate(related) if found} | reasons
    if len(reasons) == len(pool):
        raise InputError(
            f"A compared adapter has seen each of the {len(pool):,} rows, or a related one, so no score "
            "would be fair. Evaluate on new rows, with --data FILE."
        )
    kept = seeded_sample([at for at in range(len(pool)) if at not in reasons], limit, job.settings.seed)
    posed = {name: [own[at] for at in kept] for name, own in posed.items()}
    return HeldOut(pool, [pool[at] for at in kept], posed, dict(Counter(reasons.values())), withheld)


def find_agreement(
    job: Job, tuned: TunedModel, examples: Sequence[Example], split: Split
) -> dict[str, Any] | None:
    """The model that decides what is right, if any does: a judge that trained the adapter, or a labeller."""
    judge = job.settings.judge
    grades = job.task.uses_judge or any(part.name.startswith("judge") for part in job.rewards.parts)
    if judge and grades and tuned.record.settings.get("judge") == judge:
        return {"with": judge, "rows": len(examples), "judge": True}
    labellers = Counter(filter(None, (labeller(example, judge) for example in examples)))
    if not labellers:
        return None
    unfit = sum(bool(labeller(example, None)) for example in job.task.counterexamples(split))
    found = {"with": " and ".join(labellers), "rows": labellers.total(), "judge": False}
    return found | ({"unfit": unfit} if unfit else {})


def labeller(example: Example, judge: str | None) -> str | None:
    """The model that gave an example its answer, if one did."""
    if example.row.get("label_source") != "model-labelled":
        return judge if example.slices.get("label") == "model-labelled" else None
    for column, key in (("judged_by", "judge"), ("metadata", "labelled_by")):
        with suppress(LookupError, TypeError, ValueError):
            facts = example.row[column]
            return str((json.loads(facts) if isinstance(facts, str) else facts)[key])
    return SOME_MODEL


def seen_keys(job: Job, tuned: TunedModel, train_data: str | None) -> frozenset[str] | None:
    """The keys of the rows that the adapter has learned, or None if the job's files may hold unknown ones."""
    if tuned.knows_its_rows or not (tuned.adapter and _sources(job.settings)) or train_data == "none":
        return tuned.trained_on
    if train_data is None:
        return None
    with quietly():
        return tuned.trained_on | related_keys(list(_read(job, [train_data]).values()))


def _own_rows(
    job: Job, tuned: TunedModel, split: Split, pool: Sequence[Example]
) -> tuple[list[Example], list[str], bool]:
    """The adapter's held-out rows that the pool lacks, their files, and whether nearly all were found."""
    if tuned.record.task != job.name or not tuned.record.settings.get("data"):
        return [], [], True
    with quietly():
        trained = tuned.job().settings
        own, present = tuned.examples(split), {_row(e) for e in pool} | {e.exact_key() for e in pool}
        lacking = [e for e in own if _row(e) not in present and e.exact_key() not in present]
        try:
            # The evaluation's task reads them again, so that it knows their labels.
            rows = _read(job, _sources(trained)) if lacking else {}
        except TunewrightError:
            rows = {}
        sides = trained.earlier_split.sides if trained.earlier_split else {}
        expected = {key for key, side in sides.items() if side == split}
        missing = expected.difference(row_keys([*own, *pool]))
        with suppress(InputError):
            missing = missing and missing.difference(row_keys(job.examples("train")))
    keys = dict.fromkeys(map(_row, lacking))
    whole = keys.keys() <= rows.keys() and len(missing) <= (1 - LEAST_SHARE_FOUND) * len(expected)
    return [rows[key] for key in keys if key in rows], _sources(trained) if lacking else [], whole


def _as_trained(
    job: Job,
    name: str,
    tuned: TunedModel,
    final: TunedModel,
    split: Split,
    examples: list[Example],
    sources: Sequence[str],
) -> list[Example] | None:
    """The examples under the adapter's own task options, such as its input columns. None if those do not fit.

    The evaluation took its options from the final adapter. Any others are the user's, and hold for all.
    """
    if tuned.record.task != job.name:
        return examples
    own, inherited = (
        Settings(options=each.record.settings.get("options", {})).task_options() for each in (tuned, final)
    )
    given = {
        key: value
        for key, value in job.resolved_settings()["options"].items()
        if key in job.task_options.model_fields_set and inherited.get(key) != value
    }
    if changed := [key for key in given if key in own and own[key] != given[key]]:
        log.warning(f"'{name}' is evaluated with another {', '.join(changed)} than it was trained with.")
    if own == inherited:
        return examples
    others = {k: v for k, v in job.settings.options.items() if k not in job.settings.task_options()}
    try:
        with quietly():
            other = Job(job.context.with_settings(options=others | own | given))
            rows = {_row(e): asked for e in examples if (asked := other.task.ask_row(e.row))}
            rows = rows or _read(other, sources) or {_row(e): e for e in other.examples(split)}
    except (InputError, BadRow) as error:
        log.debug(error)
        return None
    pairs = [(example, rows[_row(example)]) for example in examples if _row(example) in rows]
    if len(pairs) == len(examples) and any(example.row for example in examples):
        return [replace(example, messages=theirs.messages) for example, theirs in pairs]
    # Options that only choose which problems are generated leave the way of asking as it is.
    probes = [(other.task.ask("?"), job.task.ask("?")), *(pair for pair in pairs if pair[0].row)]
    return examples if not sources and all(a.messages == b.messages for a, b in probes) else None


def _sources(settings: Settings) -> list[str]:
    return [*split_sources(settings).values(), *map(settings.locate, settings.more_data)]


def _read(job: Job, sources: Iterable[str]) -> dict[str, Example]:
    """The examples of these files by their rows, if the task reads files."""
    if not hasattr(job.task, "open_file"):
        return {}
    return {_row(e): e for source in dict.fromkeys(sources) for e in job.task.open_file(source).read(True)}


def _row(example: Example) -> str:
    return json.dumps(example.row, sort_keys=True, default=str)
