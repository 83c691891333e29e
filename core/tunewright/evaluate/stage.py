"""The evaluation stage: every model plays the same examples with the same seeds."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError, TunewrightError
from tunewright.base.files import write_json
from tunewright.base.journal import Journal
from tunewright.base.text import as_text
from tunewright.chat.constraints import write_constraint
from tunewright.compute.world import WorkerLost
from tunewright.evaluate.arms import BASE, Arm, list_arms, open_adapters
from tunewright.evaluate.display import LEFT_OUT
from tunewright.evaluate.folds import allow_for_folds, lacks_test_rows, play_folds
from tunewright.evaluate.held_out import HeldOut, find_agreement, find_held_out
from tunewright.evaluate.metrics import Metric, with_shape_metrics
from tunewright.evaluate.predictions import Predictions
from tunewright.evaluate.report import write_report
from tunewright.evaluate.results import choose_headline, summarize_evaluation
from tunewright.evaluate.rival import Rival, TrainingData, answered
from tunewright.evaluate.runner import EvalRunner
from tunewright.evaluate.training_data import read_training_data
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.play.groups import PlayOptions
from tunewright.run.run import Run, StageResult
from tunewright.tuned.calibration import read_calibration
from tunewright.tuned.interface import check_prompt_lengths
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)
MOST_UNREAD = 0.5  # the share of rows that may be too long for a model; each counts as a wrong answer


class EvalOptions(PlayOptions):
    adapters: dict[str, str] = {}
    """Adapters to compare, by name, besides those that the run trained."""
    candidates: dict[str, str] = {}
    """Full models to compare, by name."""
    split: Literal["validation", "test"] = "test"
    """Choose between settings on `validation`; keep `test` for the report."""
    rivals: list[str] = []
    """Rivals to run besides those that suit the answers' shape. With `none` among them, those do not run."""
    predictions: dict[str, str] = {}
    """Files with other systems' answers, by name. Each is a rival."""
    train_data: str | None = None
    """The rows that the rivals learn from. By default, those that the last adapter was trained on. For one
    that does not list them, `none` says that it has seen none of the evaluated rows."""
    metric: str | None = None
    """The headline metric, such as macro_f1. By default the task's."""
    cache: bool = True
    """Keep the replies of local models without an adapter on disk, for the next evaluation."""


class EvalStage:
    shares_work = True

    def __init__(self, options: EvalOptions, context: Context) -> None:
        self.options = options
        self.context = context
        self.adapter_sources = list(options.adapters.values())
        self._rivals: dict[str, Rival] = {}
        self._predictions: dict[str, Predictions] = {}
        self._held_out: HeldOut | None = None
        self._has_folds = False

    def check(self, run: Run, name: str) -> None:
        options, context = self.options, self.context
        names = [BASE, *options.candidates, *options.adapters, *run.planned_adapters(before=name)]
        names += options.predictions
        suited = shape.rivals if (shape := run.job.task.shape) else ["tfidf", "embeddings"]
        # An encoder cannot be prompted. As the base model it is told the labels' names anyway.
        defaults = [] if "none" in options.rivals else [*suited, *["prompted"] * (not context.is_encoder())]
        rival_names = [rival for rival in dict.fromkeys([*defaults, *options.rivals]) if rival != "none"]
        # A model that already has a rival's name keeps it.
        titles = {f"{rival} (rival)" if rival in names else rival: rival for rival in rival_names}
        for repeated in {name for name in names if names.count(name) > 1}:
            raise InputError(f"Two models are called '{repeated}'. Name them apart, as NAME=PATH.")
        trains = bool(run.planned_adapters(before=name))
        self._has_folds = len(names) == 2 and not (options.candidates or options.predictions)
        self._has_folds &= options.split == "test" and lacks_test_rows(run.job)
        if self._has_folds and run.world.size > 1:
            raise InputError(
                "No rows are held out, and cross-validation runs in one process. Leave out --processes, or "
                "evaluate on new rows."
            )
        if self._has_folds:
            return
        models = open_adapters(
            options.adapters, context, None if trains else next(reversed(options.adapters), None)
        )
        # The run's own adapters have a say in the rows, so those are found again once they are trained.
        held_out = self._find_held_out(run.job, {} if trains else models)
        self._held_out = None if trains else held_out
        if context.backend().local:
            self._check_prompts(models.values(), held_out.examples)
        run.job.prepare()
        for key in context.settings.section("rival"):
            if (rival := key.split(".")[0]) not in rival_names:
                raise InputError(f"The option 'rival.{key}' names no rival in use. Add --rival {rival}.")
        for title, rival in titles.items():
            self._rivals[title] = context.build("rival", rival, context.settings.section(f"rival.{rival}"))
        for title, source in options.predictions.items():
            self._predictions[title] = self._read_predictions(
                run.job, context.settings.locate(source), held_out
            )

    def _find_held_out(self, job: Job, models: Mapping[str, TunedModel]) -> HeldOut:
        return find_held_out(job, models, self.options.split, self.options.limit, self.options.train_data)

    def _check_prompts(self, models: Iterable[TunedModel], examples: Sequence[Example]) -> None:
        context, settings, options = self.context, self.context.settings, self.options
        recorded = (tuned.system_prompt or "" for tuned in models)
        prompt = settings.system_prompt or max(recorded, key=len, default="") or None
        for model in [context.model_name(), *map(settings.locate, options.candidates.values())]:
            if not context.is_encoder(model):
                check_prompt_lengths(
                    context.template(model), examples, prompt, max(options.max_ungraded, MOST_UNREAD)
                )

    def _read_predictions(self, job: Job, source: str, held_out: HeldOut) -> Predictions:
        predictions, examples = Predictions(source, job.task, held_out.pool), held_out.examples
        missing = [example.id for example in examples if not predictions.covers(example)]
        if len(missing) > self.options.max_ungraded * len(examples):
            raise InputError(
                f"{source} has no answer to {len(missing):,} of the {len(examples):,} examples, such as "
                f"{missing[0]}. Add them, or evaluate on the rows that it has."
            )
        return predictions

    def run(self, run: Run, name: str) -> StageResult:
        options, job, context = self.options, run.job, self.context
        sources = options.adapters | {stage: str(path) for stage, path in run.adapters().items()}
        models = open_adapters(sources, context, next(reversed(sources), None))
        if self._has_folds:
            return self._cross_validate(run, run.stage_folder(name), models)
        held_out = self._held_out or self._find_held_out(job, models)
        examples = held_out.examples
        for reason, count in held_out.left_out.items():
            log.warning(f"{count:,} of the {len(held_out.pool):,} rows are left out: {LEFT_OUT[reason]}.")
        final = next(reversed(models.values()), TunedModel.open(None, context))
        training, derived = read_training_data(job, final, options.train_data, examples)
        arms = list_arms(run, models, options.candidates, held_out, derived)
        metrics = _metrics(job)
        runner = EvalRunner(run, options, Journal(run.stage_folder(name) / "unfinished.jsonl"), options.cache)

        if final.record.head:
            final.load(arms[-1].slot)  # the base encoder picks among this head's labels
        played = {BASE: runner.play(arms[0])}
        runner.base = played[BASE]
        choose_headline(job.task, played[BASE], options.metric, metrics)  # a wrong name stops it early
        free = {}
        for arm in arms[1:]:
            played[arm.name] = runner.play(arm)
            constrained = job.task.constraint(examples[0]) if arm.constraint == "auto" else arm.constraint
            if arm.adapter and constrained and not arm.tuned.record.head:
                free[arm.name] = runner.play(replace(arm, name=f"{arm.name} unconstrained", constraint=None))
            if arm.model != arms[0].model:
                vars(arm.tuned).pop("model", None)  # it would keep the weights in memory
                arm.tuned.context.unload_model(arm.model)
        _write_episodes(run.folder / "episodes.jsonl", played)
        for model, episodes in played.items():
            if warning := runner.check(model, episodes):
                log.warning(warning)
        constraint = None if arms[0].constraint == "auto" else arms[0].constraint
        rivals, failed, suspects = self._play_rivals(
            runner, arms[0], replace(training, constraint=constraint)
        )
        _write_episodes(
            run.folder / "rivals.jsonl", rivals | {f"{n} unconstrained": e for n, e in free.items()}
        )

        summarize = partial(summarize_evaluation, job.name, job.task, metric=options.metric, metrics=metrics)
        own = [arm.name for arm in arms if arm.adapter and arm.name not in options.adapters]
        result = summarize(
            played, rivals=rivals, failed_rivals=failed, earlier_stages=own, withheld=held_out.withheld
        )
        result |= {
            "left_out": held_out.left_out,
            "agreement": find_agreement(job, final, examples, options.split),
        }
        result |= {"base_model": arms[0].model, "split": options.split, "seed": job.settings.seed}
        sampling = asdict(options.sampling(job.task)) | {"constraint": write_constraint(arms[0].constraint)}
        result |= {"samples": options.samples, "sampling": sampling, "rival_rows": len(training.examples)}
        result["is_partial"] = bool(options.limit) or "none" in options.rivals
        taught = {reply for _, reply in training.examples} if training.labels else None
        unseen = (e.target for e, reply in answered(job.task, examples) if taught and reply not in taught)
        result["unseen_labels"] = dict(Counter(map(as_text, unseen)).most_common())
        for arm, entry in zip(arms, result["models"], strict=True):
            entry |= _provenance(arm, played)
            if arm.name in free:
                [alone] = summarize({arm.name: free[arm.name]})["models"]
                entry["unconstrained"] = {
                    key: alone[key] for key in ("graded", "metrics", "ci95", "truncated_rate", "worst_case")
                }
        write_json(run.folder / "eval.json", result)
        if not run.world.rank:
            write_report(run.folder, result, played, job.task, rivals, suspects)
        shutil.rmtree(runner.journal.path.parent)
        return StageResult(details={"examples": len(examples)})

    def _cross_validate(self, run: Run, folder: Path, models: Mapping[str, TunedModel]) -> StageResult:
        [(name, tuned)], job, options = models.items(), run.job, self.options
        assert tuned.adapter
        given = options.model_dump(mode="json", exclude_unset=True, exclude={"adapters"})
        played, rivals, last = play_folds(job, tuned, name, given, folder)
        how = {"rivals": rivals, "failed_rivals": last["failed_rivals"], "metric": options.metric}
        result = summarize_evaluation(job.name, job.task, played, **how, metrics=_metrics(job))
        allow_for_folds(result)
        result |= {key: last[key] for key in ("base_model", "seed", "samples", "sampling", "rival_rows")}
        result["agreement"] = find_agreement(
            job, tuned, [episode.example for episode in played[name]], "test"
        )
        result["models"][-1] |= {"adapter": tuned.source, "adapter_hash": tuned.adapter.digest()}
        _write_episodes(run.folder / "episodes.jsonl", played)
        _write_episodes(run.folder / "rivals.jsonl", rivals)
        write_json(run.folder / "eval.json", result)
        write_report(run.folder, result, played, job.task, rivals)
        shutil.rmtree(folder)
        return StageResult(details={"examples": result["models"][0]["n"]})

    def _play_rivals(
        self, runner: EvalRunner, base: Arm, training: TrainingData
    ) -> tuple[dict[str, list[Episode]], dict[str, str], Sequence[tuple[Example, str]]]:
        """The rivals' episodes, why any failed, and the training rows that they doubt."""
        played, failed = {}, {}
        suspects: list[tuple[Example, str]] = []
        for name in [*self._rivals, *self._predictions]:
            try:
                model = self._predictions.get(name) or self._rivals[name].fit(training)
                if model is not None:
                    episodes = runner.play(replace(base, name=name), model)
                    runner.check(name, episodes)
                    played[name] = episodes
                    suspects += getattr(model, "suspects", ())
            except WorkerLost:
                raise
            except Exception as error:
                known = isinstance(error, TunewrightError)
                failed[name] = str(error).rstrip(".") if known else f"{type(error).__name__}: {error}"
                log.debug(f"The rival '{name}' failed.", exc_info=True)
        return played, failed, suspects


def _metrics(job: Job) -> Mapping[str, Metric]:
    built = {name: job.context.build("metric", name, {}) for name in job.context.registry.names("metric")}
    return with_shape_metrics(built, job.task)


def _provenance(arm: Arm, played: Mapping[str, Sequence[Episode]]) -> dict[str, Any]:
    """What ties a result to its model, and whether the adapter changed anything."""
    entry: dict[str, Any] = {"model": arm.model, "adapter": arm.adapter, "system_prompt": arm.system_prompt}
    entry["constraint"] = write_constraint(arm.constraint)
    if arm.adapter is not None:
        pairs = zip(played[arm.name], played[BASE], strict=True)
        entry["same_as_base"] = all((a.messages, a.info) == (b.messages, b.info) for a, b in pairs)
        if entry["same_as_base"]:
            log.warning(f"'{arm.name}' answered exactly as the base model did. Is the adapter being applied?")
    if adapter := arm.tuned.adapter:
        entry |= {"adapter_hash": adapter.digest(), "trained_on": sum(map(adapter.has_seen, arm.examples))}
        if calibration := read_calibration(adapter):
            entry["calibration"] = calibration.model_dump(mode="json")
    return entry


def _write_episodes(path: Path, played: Mapping[str, Sequence[Episode]]) -> None:
    Journal(path).replace({"model": name, **episode.to_json()} for name in played for episode in played[name])
