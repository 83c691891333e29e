"""Episodes that pass between the stages of a run, and those of them that are good enough to imitate."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunewright.base.episodes import Demonstration, Episode, Example
from tunewright.base.errors import InputError, RunError, suggest
from tunewright.data.reader import read_rows
from tunewright.run.run import Run

log = logging.getLogger(__name__)

EPISODES = "episodes.jsonl"


def episodes_file(run: Run, name: str, source: str | None) -> Path:
    """Return the file of episodes that the stage `name` reads: that of `source`, or the latest before it."""
    names = list(run.stages)
    earlier = [n for n in names[: names.index(name)] if getattr(run.stages[n], "makes_episodes", False)]
    if not earlier:
        raise InputError(f"The stage '{name}' has no episodes to read. Put a `rollout` stage before it.")
    source = source or earlier[-1]
    if source not in earlier:
        raise InputError(f"No stage '{source}' writes episodes before '{name}'. {suggest(source, earlier)}")
    if run.status(source) == "skipped":
        raise InputError(f"The stage '{source}' is skipped, so '{name}' has no episodes. Skip both.")
    return run.stage_folder(source) / EPISODES


def best_episodes(path: Path, min_score: float) -> list[tuple[Example, Demonstration]]:
    """Return the episodes that scored at least `min_score`, each under an example id of its own.

    An unscored episode is never taken, nor one that was cut off, which would teach the model not to finish.
    """
    episodes = list(read_rows(path, _episode))
    whole = [(e.value, e) for e in episodes if e.value is not None and not e.truncated]
    best = [episode for value, episode in whole if value >= min_score]
    if not whole:
        raise RunError(
            f"Every episode of '{path.parent.name}' is unscored or cut off. "
            "Rank them first, or raise the rollout's `max_tokens`."
        )
    if not best:
        raise RunError(
            f"No episode of '{path.parent.name}' scored {min_score:g} or more; the best got "
            f"{max(value for value, _ in whole):.2f}. Lower `min_score`, or roll out more samples."
        )
    log.info(
        f"{len(best)} of {len(episodes)} episodes are trained on: {len(whole) - len(best)} scored below "
        f"{min_score:g}, and {len(episodes) - len(whole)} are unscored or cut off."
    )
    return [(episode.example, _demonstration(episode)) for episode in best]


def _episode(row: dict[str, Any], line: int) -> Episode:
    episode = Episode.from_json(row)
    return replace(episode, example=replace(episode.example, id=f"{episode.example.id}#{line}"))


def _demonstration(episode: Episode) -> Demonstration:
    """Turn an episode into a demonstration. Replies that came with the example are not trained on."""
    given = sum(message["role"] == "assistant" for message in episode.example.messages)
    replies = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    messages = [{**m, "weight": 0} if i in replies[:given] else m for i, m in enumerate(episode.messages)]
    return Demonstration(messages, episode.example.tools)
