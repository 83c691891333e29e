"""Running each model of an evaluation, with a journal for resuming and a cache of replies."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version

from tunewright.adapters.models import find_model
from tunewright.base.cache import cache_folder
from tunewright.base.episodes import Episode, Example
from tunewright.base.journal import Journal
from tunewright.base.terminal import progress_bar
from tunewright.chat.local import LocalModel, ReplyCache
from tunewright.chat.model import ChatModel
from tunewright.evaluate.arms import Arm
from tunewright.host.context import Context
from tunewright.play.groups import PlayOptions, check_ungraded, failures
from tunewright.play.player import Player
from tunewright.run.run import Run

log = logging.getLogger(__name__)

REMEDY = "Fix that and evaluate again; with --out, --resume plays only those."


@dataclass
class EvalRunner:
    run: Run
    options: PlayOptions
    journal: Journal
    cache: bool = False
    base: Sequence[Episode] = ()  # the base model's episodes, for rewards that compare with them

    def play(self, arm: Arm, model: ChatModel | None = None) -> list[Episode]:
        """Each graded group goes into the journal as it ends, and a resumed run plays only the others."""
        job, world, options = self.run.job, self.run.world, self.options
        groups = self._saved_groups(arm)
        against: dict[str, list[Episode]] = defaultdict(list)
        for episode in self.base:
            against[episode.example.id].append(episode)

        def keep(example: Example, group: list[Episode]) -> None:
            groups[example.id] = group = [self._with_verdict(arm, episode) for episode in group]
            if not failures(group):
                self.journal.append({"model": arm.name, "episodes": [episode.to_json() for episode in group]})
            advance()

        if missing := [example for example in arm.examples if example.id not in groups]:
            model = model or (arm.tuned.load(arm.slot) if arm.adapter else job.context.load_model(arm.model))
            sampling = options.sampling(job.task, arm.constraint)
            player = Player(
                job.task,
                model,
                sampling,
                arm.tuned.slot,
                arm.system_prompt,
                arm.fixed_prompt,
                unread_is_wrong=True,
            )
            how = {
                "concurrency": options.concurrency,
                "on_group": keep,
                "keep_tokens": arm.tuned.threshold is not None,
                "baseline": lambda e: against.get(e.id),
            }
            with (
                cached_replies(job.context, arm.model) if self.cache and not arm.adapter else nullcontext(),
                progress_bar(f"eval {arm.name}", len(arm.examples), len(groups)) as advance,
            ):
                mine = job.play(player, world.share(missing), job.settings.seed, options.samples, **how)
                for example, group in zip(missing, world.join(mine), strict=True):
                    if example.id not in groups:
                        keep(example, group)
        return [episode for example in arm.examples for episode in groups[example.id]]

    def check(self, name: str, episodes: Sequence[Episode]) -> str | None:
        """Fail if too many of the episodes are ungraded. Returns a warning if a few are."""
        if unread := [episode.info["unread"] for episode in episodes if "unread" in episode.info]:
            log.warning(
                f"Prompts that '{name}' could not read count as wrong: {len(unread):,}. In one, {unread[0]}."
            )
        what = f"episodes of '{name}'"
        return check_ungraded(failures(episodes), len(episodes), self.options.max_ungraded, what, REMEDY)

    def _with_verdict(self, arm: Arm, episode: Episode) -> Episode:
        """The episode without its tokens, and with whether the adapter's threshold accepts its reply."""
        _, accepted = arm.tuned.verdict(episode, self.options.sampling(self.run.job.task, arm.constraint))
        as_trained = arm.system_prompt == arm.tuned.system_prompt
        return replace(episode, turns=[], accepted=accepted if as_trained else None)

    def _saved_groups(self, arm: Arm) -> dict[str, list[Episode]]:
        lines = self.journal.read()
        saved = {line["episodes"][0]["example"]["id"]: line for line in lines if line["model"] == arm.name}
        return {
            example.id: [
                replace(episode, example=replace(example, tools=episode.example.tools))
                for episode in map(Episode.from_json, saved[example.id]["episodes"])
            ]
            for example in arm.examples
            if example.id in saved
        }


@contextmanager
def cached_replies(context: Context, name: str) -> Iterator[None]:
    """Within the block, the model answers from the cache whenever it is asked without an adapter."""
    backend = context.backend()
    if not (backend.repeatable and isinstance(model := context.load_model(name), LocalModel)):
        yield
        return
    folder, facts = find_model(model.name).folder, backend.describe()
    files = {file.name: (file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir()}
    runner = [type(backend).__name__, context.settings.section("backend"), facts["device"], facts["dtype"]]
    model.replies = ReplyCache(cache_folder("replies"), [version("tunewright"), str(folder), files, runner])
    try:
        yield
    finally:
        model.replies = None
