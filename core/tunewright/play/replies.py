"""What a reply says, and what it should have said."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tunewright.base.episodes import Episode, Score
from tunewright.base.errors import InputError
from tunewright.base.text import split_thought
from tunewright.play.function_reward import per_episode
from tunewright.play.json_values import read_json


class ComparingReward(ABC):
    """The base of rewards that compare what a reply says with its target. Each is a `TargetReward`."""

    name: ClassVar[str]
    waits: ClassVar[bool] = False  # whether `grade_text` may wait for another process

    @abstractmethod
    def grade_text(self, reply: str, target: str) -> Score:
        """The score of a reply against a target's text."""

    def target_text(self, target: Any) -> str:
        """A target after any reasoning, or as JSON."""
        return _target_text(target)

    def reply_text(self, episode: Episode) -> str:
        """What an episode's last reply says, in the form of `target_text`."""
        return said(episode)

    async def __call__(self, group: Sequence[Episode]) -> Sequence[Score]:
        return await per_episode(self._grade)(group)

    async def _grade(self, episode: Episode) -> Score:
        texts = self.reply_text(episode), expected(episode, self.name, self.target_text)
        return await asyncio.to_thread(self.grade_text, *texts) if self.waits else self.grade_text(*texts)


def said(episode: Episode) -> str:
    """The last reply after any reasoning. Tool calls are given as JSON, as a target gives them."""
    replies = [message for message in episode.messages if message["role"] == "assistant"]
    if replies and (calls := replies[-1].get("tool_calls")):
        return json.dumps([_call(call["function"]) for call in calls], ensure_ascii=False)
    return split_thought(episode.completion)[1].strip()


def _target_text(target: Any) -> str:
    return (
        split_thought(target)[1].strip()
        if isinstance(target, str)
        else json.dumps(target, ensure_ascii=False)
    )


def expected(episode: Episode, reward: str, as_text: Callable[[Any], str] = _target_text) -> str:
    target = episode.example.target
    if target is None:
        raise InputError(
            f"The reward '{reward}' compares with a target, and the example {episode.example.id} has none. "
            "Name the column with -o target=COLUMN, or pick another --reward."
        )
    return as_text(target)


def _call(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments")
    try:
        return {
            "name": function["name"],
            "arguments": read_json(arguments) if type(arguments) is str else arguments,
        }
    except ValueError:
        return {"name": function["name"], "arguments": arguments}
