"""The stage that answers "would more rows help?", from adapters that were trained on growing samples."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from tunewright.base.episodes import Episode
from tunewright.base.errors import InputError
from tunewright.base.files import write_atomic, write_json
from tunewright.base.journal import Journal
from tunewright.compute.world import World
from tunewright.evaluate import display
from tunewright.evaluate.arms import Arm
from tunewright.evaluate.conclusion import sign_of
from tunewright.evaluate.report import render_page
from tunewright.evaluate.results import summarize_evaluation
from tunewright.evaluate.runner import EvalRunner
from tunewright.evaluate.statistics import verdict
from tunewright.evaluate.training_data import read_training_data
from tunewright.host.context import Context
from tunewright.play.groups import PlayOptions
from tunewright.run.run import Run, StageResult
from tunewright.tuned.model import TunedModel

CURVE = "learning-curve.json"
FORMAT_VERSION = 1
Curve = Mapping[str, Any]


class CurveOptions(PlayOptions):
    split: Literal["validation", "test"] = "test"
    """The split to score on. It and `limit` must be those of the `eval` stage before this one."""


class CurveStage:
    """Takes the adapters' scores from the run's evaluation, and fits `tfidf` to each adapter's rows."""

    def __init__(self, options: CurveOptions, context: Context) -> None:
        self.options = options
        self.context = context

    def check(self, run: Run, name: str) -> None:
        earlier = run.record.config.stages[: list(run.stages).index(name)]
        scored = [
            (stage.options["split"], stage.options["limit"]) for stage in earlier if stage.kind == "eval"
        ]
        if len(run.planned_adapters(before=name)) < 2 or scored[-1:] != [
            (self.options.split, self.options.limit)
        ]:
            raise InputError(
                "A learning curve needs two training stages or more before it, and then an eval stage with "
                "the same split and limit. `tunewright learning-curve` sets those up."
            )

    def run(self, run: Run, name: str) -> StageResult:
        result = json.loads((run.folder / "eval.json").read_bytes())
        adapters = {stage: TunedModel.open(path, self.context) for stage, path in run.adapters().items()}
        played = self._play_tfidf(run, name, adapters)
        evaluations = {"adapter": result}
        if len(played) == len(adapters):
            evaluations["tfidf"] = summarize_evaluation(
                run.job.name, run.job.task, played, metric=result["metric"]
            )
        rows = {stage.name: stage.details.get("examples") for stage in run.record.stages}
        curve = {
            "format_version": FORMAT_VERSION,
            "metric": result["metric"],
            "split": self.options.split,
            "examples": result["models"][0]["n"],
            "points": [
                {"rows": rows[stage], "tfidf": None}
                | {who: _score(evaluation, stage) for who, evaluation in evaluations.items()}
                for stage in adapters
            ],
            "last_step": {
                who: _gain(evaluation, *list(adapters)[-2:]) for who, evaluation in evaluations.items()
            },
        }
        write_json(run.folder / CURVE, curve)
        page = render_page(
            "learning_curve.html", title=curve_sentence(curve), curve=curve, points=curve_table(curve)
        )
        write_atomic(run.folder / "learning-curve.html", page)
        return StageResult()

    def _play_tfidf(
        self, run: Run, name: str, adapters: Mapping[str, TunedModel]
    ) -> dict[str, list[Episode]]:
        examples = run.job.examples(self.options.split, self.options.limit)
        journal = Journal(run.stage_folder(name) / "unfinished.jsonl")
        runner = EvalRunner(replace(run, world=World()), self.options, journal)
        rival, played = self.context.build("rival", "tfidf", {}), {}
        plain = TunedModel.open(None, self.context)
        for stage, adapter in adapters.items():
            if model := rival.fit(read_training_data(run.job, adapter, None, examples)[0]):
                played[stage] = runner.play(Arm(f"tfidf {stage}", "tfidf", examples, plain), model)
        shutil.rmtree(journal.path.parent, ignore_errors=True)
        return played


def _score(evaluation: display.Result, name: str) -> float | None:
    return display.score(evaluation, next(model for model in evaluation["models"] if model["name"] == name))


def _gain(evaluation: display.Result, before: str, after: str) -> dict[str, Any]:
    """This one comparison was chosen beforehand, so its p-value needs no correction for the others."""
    [found] = [c for c in evaluation["comparisons"] if (c["baseline"], c["candidate"]) == (before, after)]
    gain = None if evaluation.get("withheld") else sign_of(evaluation) * (found["delta"] or 0)
    return {
        "delta": found["delta"],
        "ci95": found["ci95"],
        "verdict": verdict(gain, found["p_value"]),
    }


def curve_table(curve: Curve) -> display.Table:
    rows = [
        [f"{p['rows']:,}", display.number(p["adapter"]), display.number(p["tfidf"])] for p in curve["points"]
    ]
    return display.Table(["Training rows", "adapter", "tfidf"], rows)


def curve_sentence(curve: Curve) -> str:
    before, after = (point["rows"] for point in curve["points"][-2:])
    gains = [
        f"{display.number(gain['delta'], signed=True)} for {'the adapter' if who == 'adapter' else who} "
        f"({display.interval(gain['ci95'], signed=True)})"
        for who, gain in curve["last_step"].items()
    ]
    helped = curve["last_step"]["adapter"]["verdict"] == "better"
    answer = "More rows would probably help" if helped else "More rows are not shown to help"
    return (
        f"{answer}: from {before:,} to {after:,} rows, {curve['metric']} changed by {' and by '.join(gains)}."
    )
