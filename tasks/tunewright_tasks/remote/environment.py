"""The `openenv` task."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import cycle, product
from typing import Any, get_args

import httpx2

from tunewright import (
    Chat,
    Context,
    Episode,
    Example,
    InputError,
    Reward,
    RunError,
    Score,
    Split,
    Task,
    Ungraded,
    per_episode,
)
from tunewright.base.errors import suggest
from tunewright.chat.model import ContextFull
from tunewright.providers.http import named_key
from tunewright_tasks.remote.metrics import LAST_ACTION, ObservationMetric, find_field
from tunewright_tasks.remote.options import OpenEnvOptions
from tunewright_tasks.remote.session import Invalid, Sessions, Step
from tunewright_tasks.remote.spaces import SYSTEM_PROMPT, Actions, show

log = logging.getLogger(__name__)

# A seed's remainder by three names its split, so no choice of counts or of --seed can mix them.
SPLITS: tuple[Split, ...] = get_args(Split)
SEEDS_IN_A_SPLIT = 2**31 // len(SPLITS)


class OpenEnvTask(Task):
    """Episodes played on an OpenEnv server. An example is a seed for its `reset`."""

    def __init__(self, options: OpenEnvOptions, context: Context) -> None:
        if "seed" in options.reset | options.slices:
            raise InputError("Each example sets its own seed. Take `seed` out of the option reset or slices.")
        if options.action_pattern is not None and options.action_field is not None:
            raise InputError("The options action_pattern and action_field both read replies. Leave one out.")
        if options.action_pattern is not None and options.instructions is None:
            raise InputError(
                "The model must be told the form of action_pattern. Add the option instructions."
            )
        named = options.observation_metrics
        expressions = named if isinstance(named, dict) else {field: field for field in named}
        if "reward" in expressions:
            raise InputError("The metric 'reward' is the episode's. Rename it in observation_metrics.")
        self.observed = {name: ObservationMetric(text) for name, text in expressions.items()}
        self.slice_metrics = (*self.observed, "reward", "turns") if self.observed else ()
        self._paths = {term.path for metric in self.observed.values() for term in metric.terms}
        self._paths_found: set[str] | None = None  # None until an episode has ended
        self._repeats = True
        self.options = options
        self.metric = options.metric
        self.seed = context.settings.seed
        key = named_key(options.api_key_env, "api_key_env")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.sessions = Sessions(options.url, options.sessions, options.timeout, self._headers)

    def examples(self, split: Split) -> Sequence[Example]:
        count = getattr(self.options, f"{split}_seeds")
        numbers = ((self.seed * count + index) % SEEDS_IN_A_SPLIT for index in range(count))
        seeds = (number * len(SPLITS) + SPLITS.index(split) for number in numbers)
        opening = [{"role": "system", "content": self._instructions}]
        return [
            Example(f"seed-{seed}", opening, row={"seed": seed, **part}, slices=_as_text(part))
            for seed, part in zip(seeds, cycle(self._slices))
        ]

    async def prepare(self) -> None:
        first = self._first.observation
        known = {*first, *self._schema.get("observation", {}).get("properties", ())}
        measurable = known | {f"{LAST_ACTION}.{field}" for field in self._actions.fields}
        missing = [name for name in self.options.observation_fields if name not in known]
        missing += [
            path for path in self._paths if not any(f"{path}.".startswith(f"{m}.") for m in measurable)
        ]
        for name in missing:
            raise InputError(f"The server's observation has no field '{name}'. {suggest(name, measurable)}")
        with self._checking():
            again = self.sessions.peek(self._first_reset).observation
        self._repeats = self._show(again) == self._show(first)

    async def play(self, example: Example, chat: Chat) -> None:
        rewards: list[float] = []
        invalid = turns = 0
        last_action = None
        async with self.sessions.episode({**self.options.reset, **example.row}) as (session, step):
            if step.done:
                raise Ungraded("the environment was done before the model's first turn")
            own = step.observation.get(SYSTEM_PROMPT)
            if own and self.options.instructions is None and chat.messages == list(example.messages):
                chat.messages[0] = {"role": "system", "content": own}
            chat.user(self._show(step.observation))
            while not step.done and turns < self.options.max_turns:
                if (reply := await _reply(chat, is_first=turns == 0)) is None:
                    break
                turns += 1
                try:
                    action = self._actions.read(reply)
                    step = await self.sessions.run(session.call, "step", action)
                except Invalid as error:
                    invalid += 1
                    chat.user(f"That is not a valid action ({error}).")
                else:
                    last_action = action
                    rewards += [] if step.reward is None else [step.reward]
                    chat.user(self._show(step.observation))
        if step.done and not rewards:
            raise Ungraded("the environment ended the episode without a reward")
        notes = step.metadata or {}
        chat.info.update(rewards=rewards, invalid=invalid, turns=turns, done=step.done)
        metrics = _numbers(notes.get("metrics")) | self._measure(step, last_action)
        chat.info.update(metrics=metrics, feedback=str(notes.get("feedback") or ""))

    def rewards(self) -> Sequence[Reward]:
        return [per_episode(self.environment)]

    def environment(self, episode: Episode) -> Score:
        info, metric = episode.info, self.metric
        earned = sum(info["rewards"] if self.options.reward == "sum" else info["rewards"][-1:])
        metrics = {"finished": info["done"], "turns": info["turns"], "invalid_actions": info["invalid"]}
        metrics |= info["metrics"]
        if metric != "reward" and metric not in metrics:
            if info["done"]:
                raise InputError(f"The server reports no metric '{metric}'. {suggest(metric, metrics)}")
            metrics[metric] = 0.0  # leaving out the episodes that a model cannot finish would flatter it
        return Score(earned + self.options.invalid_action * info["invalid"], metrics, info["feedback"])

    def unfairness(self, played: Mapping[str, Sequence[Episode]]) -> str | None:
        if not self._repeats:
            return "the server starts differently for the same seed, so models meet different problems"
        # One model may do the same whatever the problem. If all do, the seeds are one problem.
        alike = all(len({json.dumps(e.messages) for e in episodes}) == 1 for episodes in played.values())
        if alike and len({e.example.id for episodes in played.values() for e in episodes}) > 1:
            return "every seed gave the same episode, so the server seems to ignore seeds"
        return None

    async def close(self) -> None:
        self.sessions.close()
        for path in sorted(self._paths - self._paths_found) if self._paths_found is not None else ():
            log.warning(f"No episode ended with the field '{path}', which observation_metrics names.")

    def _measure(self, last: Step, action: Mapping[str, Any] | None) -> dict[str, float]:
        fields = last.model_dump(exclude={"observation"}) | last.observation | {LAST_ACTION: action}
        found = {path for path in self._paths if find_field(fields, path) is not None}
        self._paths_found = found | (self._paths_found or set())
        values = {name: metric.measure(fields) for name, metric in self.observed.items()}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def _slices(self) -> list[dict[str, Any]]:
        """Every combination of the slices' values. Without slices, that is one empty combination."""
        slices = self.options.slices
        return [dict(zip(slices, values, strict=True)) for values in product(*slices.values())]

    @property
    def _first_reset(self) -> dict[str, Any]:
        return {**self.options.reset, "seed": 0, **self._slices[0]}

    def _show(self, observation: Mapping[str, Any]) -> str:
        return show(observation, self.options.observation_fields)

    @cached_property
    def _first(self) -> Step:
        with self._checking():
            return self.sessions.peek(self._first_reset)

    @cached_property
    def _schema(self) -> dict[str, Any]:
        return self._get("schema")

    @cached_property
    def _actions(self) -> Actions:
        return Actions(self._schema.get("action", {}), self.options.action_field, self.options.action_pattern)

    @cached_property
    def _instructions(self) -> str:
        if given := self.options.instructions or self._first.observation.get(SYSTEM_PROMPT):
            return str(given)
        parts = [str(self._get("metadata").get("description") or ""), self._actions.describe()]
        if self._actions.calls_tools:
            with self._checking():
                tools = self.sessions.peek(self._first_reset, {"type": "list_tools"}).observation
            parts.append(show(tools, ()))
        return "\n\n".join(filter(None, parts))

    def _get(self, route: str) -> dict[str, Any]:
        url = f"{self.options.url}/{route}"
        with self._checking():
            try:
                response = httpx2.get(url, headers=self._headers, timeout=self.options.timeout)
                return dict(response.raise_for_status().json())
            except (httpx2.HTTPError, ValueError, TypeError) as error:
                raise Ungraded(f"{url} could not be read ({type(error).__name__})") from None

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """Before the first episode, an outage ends the command."""
        try:
            yield
        except Ungraded as error:
            raise RunError(
                f"The task cannot start: {error}. Check the server, and url, reset and api_key_env."
            ) from None


async def _reply(chat: Chat, is_first: bool) -> str | None:
    """None once the episode has filled the context, which is the model's limit and not an outage."""
    try:
        return await chat.reply()
    except ContextFull:
        if is_first:
            raise
        chat.episode.truncated = True
        return None


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def _numbers(metrics: Any) -> dict[str, float]:
    pairs = metrics.items() if isinstance(metrics, dict) else ()
    return {name: value for name, value in pairs if isinstance(value, int | float) and math.isfinite(value)}
