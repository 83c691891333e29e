"""Rollouts: one model plays a task, and its episodes go to a JSONL file, for `rank`, SFT or people."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from tunewright.base.episodes import Episode, Example
from tunewright.base.files import locked
from tunewright.base.journal import Journal
from tunewright.base.secrets import without_secrets
from tunewright.base.seeds import derive_seed, seeded_sample
from tunewright.base.terminal import progress_bar
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.play.groups import PlayOptions, check_ungraded, failures, play_groups
from tunewright.play.player import Player
from tunewright.records import migrate
from tunewright.rollout.steps import to_trajectory
from tunewright.run.episodes import EPISODES
from tunewright.run.run import Run, StageResult
from tunewright.tuned.interface import check_prompt_lengths, obeyed, settled
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

ADAPTER = "rollout"
Format = Literal["episodes", "steps"]


class RolloutOptions(PlayOptions):
    """The options of `rollout`."""

    adapter: str | None = None
    """`base`, an earlier stage or an adapter. By default the last stage that trained, else the base."""
    split: Literal["train", "validation", "test"] = "train"
    """The split whose examples are played."""
    grade: bool | None = None
    """Score the episodes. By default, whenever there is a reward."""


class RolloutStage:
    """The stage that lets a model play the task, and saves its episodes for later stages."""

    makes_episodes = True

    def __init__(self, options: RolloutOptions, context: Context) -> None:
        self.options = options

    def check(self, run: Run, name: str) -> None:
        """Check the examples, the adapter and the rewards."""
        planned = self.options.adapter in ("base", *run.planned_adapters(before=name))
        Rollout(run.job, self.options).check(None if planned else self.options.adapter)

    def run(self, run: Run, name: str) -> StageResult:
        """Play the episodes into this stage's folder."""
        source = run.find_adapter(self.options.adapter)
        # From the name too, so that a later round meets other examples and draws other samples.
        seed = derive_seed(run.job.settings.seed, name)
        out = run.stage_folder(name) / EPISODES
        return StageResult(details=Rollout(run.job, self.options).write(out, source, seed))


class Rollout:
    """One model's pass over a task's examples, which can be resumed."""

    def __init__(self, job: Job, options: RolloutOptions) -> None:
        self.job = job
        self.context = job.context
        self.options = options
        self._times: dict[str, list[float]] = {}  # when each example's group started and ended
        self.grades = (
            bool(job.settings.rewards or job.task.rewards()) if options.grade is None else options.grade
        )

    def check(self, source: str | None) -> None:
        """Check what playing needs, before any weights load. `source` is an adapter, if any."""
        job, context = self.job, self.context
        examples, options = job.examples(self.options.split), self.options
        # A sample is drawn only when it is played.
        if context.backend().local and options.limit is None and not context.is_encoder():
            prompt = job.settings.system_prompt
            check_prompt_lengths(context.template(), examples, prompt, options.max_ungraded)
        TunedModel.open(source, context)
        if self.grades:
            job.prepare()
        else:
            context.wait(job.task.prepare())

    def write(self, out: Path, source: str | None, seed: int, format: Format = "episodes") -> dict[str, Any]:
        """Play the episodes, write them to `out`, and return their counts and mean reward."""
        with locked(out):
            journal = unfinished_journal(out)
            episodes = self._play_all(journal, source and self.job.settings.locate(source), seed)
            Journal(out).replace(self._rows(episodes, format, source))
            journal.path.unlink()
        values = [episode.value for episode in episodes if episode.value is not None]
        return {
            "episodes": len(episodes),
            "ungraded": failures(episodes).total(),
            "truncated": sum(episode.truncated for episode in episodes),
            "reward": fmean(values) if values else None,
        }

    def _rows(self, episodes: Sequence[Episode], format: Format, source: str | None) -> list[dict[str, Any]]:
        if format == "episodes":
            return [episode.to_json() for episode in episodes]
        agent = source or self.context.model_name()
        return [to_trajectory(e, agent, self._times.get(e.example.id)) for e in episodes if e.error is None]

    def _play_all(self, journal: Journal, source: str | None, seed: int) -> list[Episode]:
        """Each group goes into the journal as it ends. One with a failure does not, and is played again."""
        job, options = self.job, self.options
        examples = seeded_sample(job.examples(options.split), options.limit, seed)
        identity = migrate.rollout(self._identity(source, seed), next(journal.stream(), None))
        player = self._player(source, examples, "constraint" in identity)
        journal.begin(identity)
        groups = {group[0]["example"]["id"]: group for group in journal.entries()}
        played = {key: list(map(Episode.from_json, group)) for key, group in groups.items()}
        self._times = {key: group[0]["times"] for key, group in groups.items() if "times" in group[0]}
        started: dict[str, float] = {}
        causes: Counter[str] = Counter()
        total, remedy = len(examples) * options.samples, "Fix that, and go on with --resume."

        def keep(example: Example, group: list[Episode]) -> None:
            played[example.id] = group
            times = self._times[example.id] = [started[example.id], time.time()]
            causes.update(failed := failures(group))
            check_ungraded(causes, total, options.max_ungraded, "episodes", remedy)
            if not failed:
                journal.append([episode.to_json() | {"times": times} for episode in group])
            advance()

        missing = [example for example in examples if example.id not in played]
        rewards, size = job.rewards if self.grades else None, options.samples
        with progress_bar("rollout", len(examples), len(examples) - len(missing)) as advance:
            self.context.wait(
                play_groups(
                    player,
                    rewards,
                    missing,
                    seed,
                    size,
                    concurrency=options.concurrency,
                    on_start=lambda example: started.update({example.id: time.time()}),
                    on_group=keep,
                )
            )
        if warning := check_ungraded(causes, total, options.max_ungraded, "episodes", remedy):
            log.warning(warning)
        return [episode for example in examples for episode in played[example.id]]

    def _player(self, source: str | None, examples: Sequence[Example], constrained: bool) -> Player:
        task, tuned = self.job.task, TunedModel.open(source, self.context)
        constraint = obeyed(settled(tuned.constraint, task, examples), self.context) if constrained else None
        model, sampling = tuned.load(ADAPTER), self.options.sampling(task, constraint)
        return Player(task, model, sampling, tuned.slot, tuned.prompt_for(examples), tuned.fixed_prompt)

    def _identity(self, source: str | None, seed: int) -> dict[str, Any]:
        """All that decides the episodes. Where a server listens, and how hard it is pressed, does not."""
        settings, adapter = self.job.resolved_settings(), TunedModel.open(source, self.context).adapter
        movable = ("backend.", "sandbox.", "judge.")
        settings["options"] = {k: v for k, v in settings["options"].items() if not k.startswith(movable)}
        return {
            **without_secrets(settings),
            **self.options.model_dump(exclude={"concurrency", "max_ungraded"}),
            "seed": seed,
            "data_hashes": self.job.data_hashes(),
            "adapter": adapter.digest() if adapter else source,
        }


def unfinished_journal(out: Path) -> Journal:
    """The file beside `out` that holds the episodes of a rollout until it ends."""
    return Journal(out.with_name(f"{out.name}.unfinished"))
