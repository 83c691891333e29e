"""Training curves and sampled episodes, read from a run folder."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewright.base.episodes import Episode, replies_in_brief
from tunewright.base.journal import Journal
from tunewright.chat.encoder import prompt_text
from tunewright.evaluate.excerpts import clip

Points = list[tuple[int, float]]
LOSS_CURVES = {"loss": "loss", "margin": "margin"}
RL_CURVES = {
    "reward": "reward",
    "tied": "share of tied groups",
    "entropy": "entropy",
    "reply_tokens": "tokens in a reply",
    "kl": "KL",
}
SAMPLED_STEPS = 8


@dataclass(frozen=True)
class Curve:
    title: str
    training: Points
    validation: Points


def read_curves(folder: Path) -> list[Curve]:
    """Each stage's loss; for RL, where the loss says little, its reward and how it samples."""
    validation = _by_stage(folder / "validation.jsonl")
    return [
        Curve(f"{stage}: {label}", points, _points(validation.get(stage, []), key))
        for stage, lines in _by_stage(folder / "metrics.jsonl").items()
        for key, label in (RL_CURVES if any("reward" in line for line in lines) else LOSS_CURVES).items()
        if (points := _points(lines, key))
    ]


def read_samples(folder: Path) -> list[list[str]]:
    """For some steps of each RL stage: the step, the prompt, and a best and a worst reply."""
    rows = []
    for stage, lines in _by_stage(folder / "samples.jsonl").items():
        for index in sorted(
            {round(n * (len(lines) - 1) / (SAMPLED_STEPS - 1)) for n in range(SAMPLED_STEPS)}
        ):
            episodes = [Episode.from_json(lines[index][key]) for key in ("best", "worst")]
            replies = [f"{episode.value:.3g}: {clip(replies_in_brief(episode))}" for episode in episodes]
            rows.append(
                [f"{stage} {lines[index]['step']}", clip(prompt_text(episodes[0].example.messages)), *replies]
            )
    return rows


def _by_stage(path: Path) -> dict[str, list[dict[str, Any]]]:
    stages = defaultdict(list)
    for line in Journal(path).stream():
        stages[line.get("stage", "train")].append(line)
    return stages


def _points(lines: list[dict[str, Any]], key: str) -> Points:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]
