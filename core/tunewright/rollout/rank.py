"""`rank`: a judge scores a file of trajectories or episodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from tunewright.base.errors import InputError
from tunewright.data.reader import read_rows
from tunewright.host.context import Context
from tunewright.judging.grader import Grader, RubricOptions, load_rubric
from tunewright.judging.judged_file import JudgedFile, Outcome, check_apart
from tunewright.judging.rows import Judged, agreement, parse_row
from tunewright.run.episodes import EPISODES, episodes_file
from tunewright.run.run import Run, StageResult


class RankOptions(RubricOptions):
    """The options of `rank`."""

    mode: Literal["rubric", "group"] = "rubric"
    """Score each row alone, or the attempts at one problem against each other."""
    known_score: str | None = None
    """The field with known scores to measure the judge against. By default `score`, where rows have it."""
    max_ungraded: float = Field(default=0.1, ge=0, le=1)
    """Fail when more than this share of the rows could not be scored."""


def rank(context: Context, source: str | Path, out: Path, options: RankOptions) -> dict[str, Any]:
    """Write the rows of `source` to `out` with the judge's scores, and return a summary."""
    settings, judge = context.settings, context.judge()
    grader = Grader(judge, load_rubric(options.rubric, settings.folder))
    check_apart(source, out)
    items = _read(source, options, settings.skip_bad_rows)
    stamp = {"judge": judge.name, "rubric": grader.rubric.name, "mode": options.mode}
    judged = JudgedFile(out, [item.row for item in items], stamp, [grader.rubric.text, options.reference])

    async def score(unit: Sequence[int]) -> list[Outcome]:
        scores = await grader.rank([items[index].transcript for index in unit], settings.seed)
        return [s.error or {"score": s.value, "reasoning": s.feedback, "isScored": True} for s in scores]

    with judged.open(lambda row: row.get("isScored") is True):
        resumed = len(judged.done)
        judged.errors |= {index: item.error for index, item in enumerate(items) if item.error}
        units = defaultdict(list)
        for index, item in enumerate(items):
            if index not in judged.done and item.error is None:
                units[item.group if options.mode == "group" else str(index)].append(index)
        context.wait(judged.fill("rank", list(units.values()), score, judge.options.concurrency))
        unscored = {"score": None, "reasoning": "", "isScored": False}
        failed = {i: judged.annotated(i, unscored | {"score_error": why}) for i, why in judged.errors.items()}
        judged.finish([judged.done.get(index) or failed[index] for index in range(len(items))])

    scores = {index: float(row["score"]) for index, row in judged.done.items()}
    known = {index: value for index in scores if (value := items[index].known) is not None}
    return judged.summary(len(items), options.max_ungraded) | {
        **stamp,
        "scored": len(scores),
        "resumed": resumed,
        "mean_score": fmean(scores.values()) if scores else None,
        "agreement": agreement(list(known.values()), [scores[index] for index in known]),
        "usage": asdict(judge.usage),
    }


def _read(source: str | Path, options: RankOptions, skip_bad_rows: bool) -> list[Judged]:
    def parse(row: dict[str, Any], _line: int) -> Judged:
        return parse_row(row, reference=options.reference, known_field=options.known_score)

    items = list(read_rows(source, parse, skip_bad_rows=skip_bad_rows))
    if not items:
        raise InputError(f"{source} has no rows to rank. Check the file.")
    if options.known_score and all(item.known is None for item in items):
        raise InputError(f"No row of {source} has the field '{options.known_score}'. Check --known-score.")
    return items


class RankStageOptions(RankOptions):
    """The options of the stage `rank`."""

    episodes: str | None = None
    """The stage whose episodes are ranked. By default the latest one that wrote any."""


class RankStage:
    """The stage in which a judge scores an earlier stage's episodes."""

    makes_episodes = True

    def __init__(self, options: RankStageOptions, context: Context) -> None:
        self.options = options
        self.context = context

    def check(self, run: Run, name: str) -> None:
        """Check the judge, the rubric and that there will be episodes to score."""
        self.context.judge()
        load_rubric(self.options.rubric, self.context.settings.folder)
        episodes_file(run, name, self.options.episodes)

    def run(self, run: Run, name: str) -> StageResult:
        """Score the episodes into this stage's folder."""
        source = episodes_file(run, name, self.options.episodes)
        summary = rank(self.context, source, run.stage_folder(name) / EPISODES, self.options)
        return StageResult(details={k: summary[k] for k in ("scored", "ungraded", "mean_score", "agreement")})
