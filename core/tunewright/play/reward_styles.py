"""The arguments that reward functions get, in our own style and in those of TRL, verl and verifiers."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tunewright.base.episodes import Episode, Message

Style = Literal["tunewright", "trl", "trl-text", "verl", "verifiers"]

OWN_KEYWORDS = ("prompt", "completion", "target", "row", "episode")
# The parameters by which each other style is known.
SIGNS: Mapping[Style, set[str]] = {
    "trl": {"completions"},
    "verl": {"solution_str"},
    "verifiers": {"answer", "info", "state", "task"},
}


def own_arguments(episode: Episode) -> dict[str, Any]:
    example = episode.example
    prompt = next((m.get("content") or "" for m in reversed(example.messages) if m["role"] == "user"), "")
    return dict(
        zip(OWN_KEYWORDS, (prompt, episode.completion, example.target, example.row, episode), strict=True)
    )


def verl_arguments(episode: Episode) -> dict[str, Any]:
    row = episode.example.row
    return {
        "data_source": row.get("data_source", ""),
        "solution_str": episode.completion,
        "ground_truth": (row.get("reward_model") or row).get("ground_truth", episode.example.target),
        "extra_info": row.get("extra_info", row),
    }


def verifiers_arguments(episode: Episode) -> dict[str, Any]:
    example = episode.example
    arguments = {
        "prompt": list(example.messages),
        "completion": _played(episode),
        "answer": example.row.get("answer", example.target),
        "info": example.row.get("info", example.row),
        "task": example.row.get("task", "default"),
    }
    return arguments | {"state": episode.info | arguments}


def trl_arguments(group: Sequence[Episode], as_text: bool) -> dict[str, Any]:
    """A list for each keyword, with an item for each episode. Every column of the row is a keyword."""
    example = group[0].example
    prompt = own_arguments(group[0])["prompt"] if as_text else list(example.messages)
    return {
        name: [value] * len(group) for name, value in {"answer": example.target, **example.row}.items()
    } | {
        "prompts": [prompt] * len(group),
        "completions": [episode.completion if as_text else _played(episode) for episode in group],
        "completion_ids": [[token for turn in episode.turns for token in turn.tokens] for episode in group],
    }


def _played(episode: Episode) -> list[Message]:
    """The conversation from the model's first reply on."""
    shown = sum(message["role"] == "assistant" for message in episode.example.messages)
    replies = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return episode.messages[replies[shown] :] if len(replies) > shown else []
