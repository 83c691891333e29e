"""A plain function as a reward, in our own style or in that of TRL, verl or verifiers."""

import asyncio
import inspect
import logging
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import PositiveFloat

from tunewright.base.episodes import Episode, Message, Score
from tunewright.base.errors import InputError, TunewrightError, Ungraded, suggest
from tunewright.base.options import Options
from tunewright.base.user_code import TookTooLong, interruptible, prints_to_stderr
from tunewright.play.rewards import NOT_APPLICABLE, Reward, RewardCrash

log = logging.getLogger(__name__)

Style = Literal["tunewright", "trl", "trl-text", "verl", "verifiers"]

OWN_KEYWORDS = ("prompt", "completion", "target", "row", "episode")
# The parameters by which each other style is known.
SIGNS: Mapping[Style, set[str]] = {
    "trl": {"completions"},
    "verl": {"solution_str"},
    "verifiers": {"answer", "info", "state", "task"},
}


class FunctionOptions(Options):
    style: Style | None = None
    timeout: PositiveFloat = 300


class FunctionReward:
    def __init__(self, function: Callable[..., Any], options: FunctionOptions | None = None) -> None:
        self.function = function
        self.options = options or FunctionOptions()
        self.name: str = getattr(function, "__name__", "function")
        self.parameters = inspect.signature(function).parameters
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())
        self.style = self.options.style or self._style_of_signature()
        self.reads_the_episode = bool({"episode", "state", "completion_ids"} & self.parameters.keys()) or (
            self.takes_any and self.style == "tunewright"
        )

    def _style_of_signature(self) -> Style:
        """Our own, wherever that gives every parameter a value."""
        named = {name: each for name, each in self.parameters.items() if each.kind is not each.VAR_KEYWORD}
        lacking = [
            name for name, each in named.items() if each.default is each.empty and name not in OWN_KEYWORDS
        ]
        other = next((style for style, signs in SIGNS.items() if signs & named.keys()), None)
        if other is None and lacking:
            name = lacking[0]
            raise InputError(f"The reward '{self.name}' asks for '{name}'. {suggest(name, OWN_KEYWORDS)}")
        if other and not lacking:
            log.warning(
                f"The reward '{self.name}' gets the completion as text, and no value for "
                f"'{min(SIGNS[other] & named.keys())}'. If it was written for {other}, "
                f"add -o reward.{self.name}.style={other}."
            )
        return other if other and lacking else "tunewright"

    async def __call__(self, group: Sequence[Episode]) -> Sequence[Score]:
        if arguments := FOR_ONE_EPISODE.get(self.style):
            results = await asyncio.gather(*(self._call(arguments(episode)) for episode in group))
            return list(map(self._score, results))
        result = await self._call(trl_arguments(group, self.style == "trl-text"))
        if isinstance(result, Score):
            return [result] * len(group)
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(group):
            problem = f"the reward '{self.name}' did not return a list with a number for each completion"
            return [Score(error=problem)] * len(group)
        return [NOT_APPLICABLE if value is None else self._score(value) for value in values]

    async def _call(self, arguments: Mapping[str, Any]) -> Any:
        """What the function returns, or a Score that says why it did not."""
        taken = {
            name: value for name, value in arguments.items() if self.takes_any or name in self.parameters
        }
        seconds = self.options.timeout
        try:
            with prints_to_stderr():
                with interruptible(seconds):
                    result = self.function(**taken)
                return await _within(result, seconds) if inspect.isawaitable(result) else result
        except Ungraded as error:
            return Score(error=str(error))
        except TunewrightError:
            raise
        except TookTooLong:
            allow = f"-o reward.{self.name}.timeout allows more"
            return RewardCrash(error=f"the reward '{self.name}' took over {seconds:g} seconds; {allow}")
        except (Exception, SystemExit) as error:
            kind = Score if isinstance(error, OSError) else RewardCrash
            return kind(error=f"the reward '{self.name}' raised {type(error).__name__}: {error}")

    def _score(self, result: Any) -> Score:
        if isinstance(result, Score):
            return result
        named = dict(result) if self.style == "verl" and isinstance(result, Mapping) else {"score": result}
        if (value := _number(named.pop("score", None))) is None:
            return RewardCrash(error=f"the reward '{self.name}' returned {result!r}, not a finite number")
        return Score(value, {name: n for name, each in named.items() if (n := _number(each)) is not None})


async def _within(work: Any, seconds: float) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await work
    except TimeoutError as error:
        raise (TookTooLong() if limit.expired() else error) from None


def _number(value: Any) -> float | None:
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def per_episode(function: Callable[..., Any]) -> Reward:
    """Make a reward of a function, plain or async, that returns a number or a Score.

    It takes the keywords that it needs: `prompt`, `completion`, `target`, `row` or `episode`. It may also be
    written for TRL, verl or verifiers.
    """
    return FunctionReward(function)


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


FOR_ONE_EPISODE = {"tunewright": own_arguments, "verl": verl_arguments, "verifiers": verifiers_arguments}
