"""The evaluation stage: every model plays the same examples with the same seeds."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.adapters.store import load_adapter
from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError
from tunewright.base.files import write_json
from tunewright.base.journal import Journal
from tunewright.base.progress import progress_bar
from tunewright.chat.model import Sampling
from tunewright.evaluate.report import write_report
from tunewright.evaluate.results import summarize_evaluation
from tunewright.host.context import Context
from tunewright.play.groups import PlayOptions, check_ungraded, failures
from tunewright.play.player import Player
from tunewright.run.run import Run, StageResult

log = logging.getLogger(__name__)

BASE = "base"


class EvalOptions(PlayOptions):
    adapters: dict[str, str] = {}
    """Adapters to compare, by name, besides those that the run trained."""
    candidates: dict[str, str] = {}
    """Full models to compare, by name."""
    split: Literal["validation", "test"] = "test"
    """Choose between settings on `validation`; keep `test` for the report."""


@dataclass(frozen=True)
class Arm:
    """One contestant: a model, perhaps with an adapter and a prompt."""

    name: str
    model: str
    adapter: str | None = None
    system_prompt: str | None = None


class EvalStage:
    shares_work = True

    def __init__(self, options: EvalOptions, context: Context) -> None:
        self.options = options
        self.context = context
        self.adapter_sources = list(options.adapters.values())

    def check(self, run: Run, name: str) -> None:
        options, context = self.options, self.context
        names = [BASE, *options.candidates, *options.adapters, *run.planned_adapters(before=name)]
        for repeated in {name for name in names if names.count(name) > 1}:
            raise InputError(f"Two models are called '{repeated}'. Name them apart, as NAME=PATH.")
        run.job.examples(options.split)
        if context.backend().local:
            for model in options.candidates.values():
                find_model(context.settings.locate(model))
        for source in options.adapters.values():
            context.check_adapter(source)
        run.job.prepare()

    def run(self, run: Run, name: str) -> StageResult:
        options, job = self.options, run.job
        examples = job.examples(options.split, options.limit)
        sampling = options.sampling(job.task)
        arms, adapters = self._arms(run)
        played: dict[str, list[Episode]] = {}
        journal = Journal(run.stage_folder(name) / "unfinished.jsonl")
        for arm in arms:
            played[arm.name] = self._play(run, arm, examples, sampling, played.get(BASE), journal)
            if arm.model != arms[0].model:
                self.context.unload_model(arm.model)
        result = summarize_evaluation(job.name, job.task, played)
        result |= {"base_model": arms[0].model, "split": options.split, "seed": job.settings.seed}
        result |= {"samples": options.samples, "sampling": asdict(sampling)}
        for arm, entry in zip(arms, result["models"], strict=True):
            entry |= _provenance(arm, adapters.get(arm.name), examples, played)
        lines = ({"model": model, **episode.to_json()} for model in played for episode in played[model])
        Journal(run.folder / "episodes.jsonl").replace(lines)
        remedy = "Fix that and evaluate again; with --out, --resume plays only those."
        for model, episodes in played.items():
            what = f"episodes of '{model}'"
            if warning := check_ungraded(
                failures(episodes), len(episodes), options.max_ungraded, what, remedy
            ):
                log.warning(warning)
        write_json(run.folder / "eval.json", result)
        if not run.world.rank:
            write_report(run.folder, result, played)
        shutil.rmtree(journal.path.parent)
        return StageResult(details={"examples": len(examples)})

    def _arms(self, run: Run) -> tuple[list[Arm], dict[str, Adapter]]:
        """The base model first, the run's final adapter last. An adapter keeps the prompt it learned with."""
        settings, model = self.context.settings, self.context.model_name()
        sources = {name: settings.locate(source) for name, source in self.options.adapters.items()}
        sources |= {name: str(path) for name, path in run.adapters().items()}
        local = self.context.backend().local
        adapters = {name: load_adapter(source) for name, source in sources.items()} if local else {}
        prompts = {
            name: settings.system_prompt or adapter.record.get("settings", {}).get("system_prompt")
            for name, adapter in adapters.items()
        }
        prompt = next(reversed(prompts.values()), settings.system_prompt)
        base = Arm(BASE, model, None, prompt)
        full = [Arm(name, settings.locate(m), None, prompt) for name, m in self.options.candidates.items()]
        tuned = [Arm(name, model, source, prompts.get(name, prompt)) for name, source in sources.items()]
        prompted = []
        for stage, better in run.prompts().items():
            for arm in [base, *tuned[-1:]]:
                name = stage if arm is base else f"{arm.name}+{stage}"
                prompted.append(replace(arm, name=name, system_prompt=better or arm.system_prompt))
        return [base, *full, *prompted, *tuned], adapters

    def _play(
        self,
        run: Run,
        arm: Arm,
        examples: Sequence[Example],
        sampling: Sampling,
        base: list[Episode] | None,
        journal: Journal,
    ) -> list[Episode]:
        """Each graded group goes into the journal as it ends, and a resumed run plays only the others."""
        job, options = run.job, self.options
        groups = _saved_groups(journal, arm, examples)
        against: dict[str, list[Episode]] = defaultdict(list)
        for episode in base or ():
            against[episode.example.id].append(episode)

        def keep(example: Example, group: list[Episode]) -> None:
            groups[example.id] = group
            if not failures(group):
                journal.append({"model": arm.name, "episodes": [episode.to_json() for episode in group]})
            advance()

        if missing := [example for example in examples if example.id not in groups]:
            model = self.context.load_model(arm.model)
            if arm.adapter is not None:
                model.add_adapter(arm.name, arm.adapter)
            player = Player(job.task, model, sampling, arm.adapter and arm.name, arm.system_prompt)
            how = {
                "concurrency": options.concurrency,
                "on_group": keep,
                "baseline": lambda e: against.get(e.id),
            }
            with progress_bar(f"eval {arm.name}", len(examples), len(groups)) as advance:
                mine = job.play(player, run.world.share(missing), job.settings.seed, options.samples, **how)
                for example, group in zip(missing, run.world.join(mine), strict=True):
                    if example.id not in groups:
                        keep(example, group)
        return [episode for example in examples for episode in groups[example.id]]


def _saved_groups(journal: Journal, arm: Arm, examples: Sequence[Example]) -> dict[str, list[Episode]]:
    journal.replace(lines := journal.read())
    saved = {line["episodes"][0]["example"]["id"]: line for line in lines if line["model"] == arm.name}
    groups = {}
    for example in examples:
        if line := saved.get(example.id):
            episodes = map(Episode.from_json, line["episodes"])
            groups[example.id] = [
                replace(e, example=replace(example, tools=e.example.tools)) for e in episodes
            ]
    return groups


def _provenance(
    arm: Arm, adapter: Adapter | None, examples: Sequence[Example], played: Mapping[str, Sequence[Episode]]
) -> dict[str, Any]:
    """What ties a result to its model, and two reasons to distrust it."""
    entry: dict[str, Any] = {"model": arm.model, "adapter": arm.adapter, "system_prompt": arm.system_prompt}
    if arm.adapter is not None:
        pairs = zip(played[arm.name], played[BASE], strict=True)
        entry["same_as_base"] = all((a.messages, a.info) == (b.messages, b.info) for a, b in pairs)
        if entry["same_as_base"]:
            log.warning(f"'{arm.name}' answered exactly as the base model did. Is the adapter being applied?")
    if adapter is not None:
        seen = sum(map(adapter.has_seen, examples))
        entry |= {"adapter_hash": adapter.digest(), "trained_on": seen}
        if seen:
            log.warning(
                f"'{arm.name}' was trained on {seen} of the {len(examples)} evaluation rows, "
                "so its score is too high. Evaluate on rows that it has not seen."
            )
    return entry
