"""A task with its rewards and examples, built from the settings and ready to play."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tunewright.base.episodes import Episode, Example, Split
from tunewright.base.errors import InputError, suggest
from tunewright.base.files import file_hash
from tunewright.base.process import collector_paused
from tunewright.base.seeds import seeded_sample
from tunewright.base.settings import Settings
from tunewright.base.user_code import prints_to_stderr
from tunewright.chat.thoughts import thought_and_answer
from tunewright.data.sources import source_files
from tunewright.data.splits import split_sources
from tunewright.host.context import Context, default_backend
from tunewright.play.groups import play_groups
from tunewright.play.player import Player
from tunewright.play.rewards import RewardMix, Weighted, split_weight
from tunewright.play.task import Task

EXAMPLES_ASKED = 200  # enough to tell what all of a task's examples have in common
SHORT_REPLY = 256  # tokens, which leave no room to reason


class Job:
    """What is to be learned: the task, its examples and the rewards that grade it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = settings = context.settings
        name = settings.task or ("dataset" if settings.data or settings.test_data else None)
        if name is None:
            known = ", ".join(context.registry.names("task"))
            raise InputError(f"No task was given. Name one with --task ({known}), or a file with --data.")
        self.name = name
        self.task_options = context.options("task", name, settings.task_options())
        self.task: Task = context.build("task", name, settings.task_options())
        if settings.more_data and not (settings.data and hasattr(self.task, "open_file")):
            raise InputError(
                f"Further data files need a first one, and a task that reads rows, which '{name}' may not. "
                "Join the rows in one file, and give it as --data."
            )
        self._examples: dict[Split, Sequence[Example]] = {}
        self._prepared = False
        context.template_defaults.thinks = context.template_defaults.thinks or self._suits_thinking

    @cached_property
    def rewards(self) -> RewardMix:
        """The weighted mix of the user's rewards or, if there are none, of the task's own."""
        parts = [
            self._named_reward(reward)
            if isinstance(reward, str)
            else Weighted(getattr(reward, "name", type(reward).__name__), reward)
            for reward in self.settings.rewards or self.task.rewards()
        ]
        if not parts:
            raise InputError(f"The task '{self.name}' has no reward of its own here. Name one with --reward.")
        in_use = {part.name for part in parts}
        for key in self.settings.section("reward"):
            if (name := key.split(".")[0]) not in in_use:
                raise InputError(f"The option 'reward.{key}' names no reward in use. {suggest(name, in_use)}")
        return RewardMix(parts)

    def _named_reward(self, spec: str) -> Weighted:
        name, weight = split_weight(spec)
        if (
            name not in self.context.registry.names("reward")
            and (shape := self.task.shape)
            and shape.name == name
        ):
            return Weighted(name, shape, weight)
        return self.context.reward(spec, self.task.reward_options)

    def prepare(self) -> None:
        """Check that the rewards and whatever the task needs are ready. Call it before loading weights."""
        if not self._prepared:
            _ = self.rewards
            self.context.wait(self.task.prepare())
            self._prepared = True

    def examples(self, split: Split, limit: int | None = None) -> list[Example]:
        """The task's examples, or a seeded sample of them."""
        if split not in self._examples:
            with collector_paused():
                examples = self.task.examples(split)
            if not examples:
                raise InputError(f"The task '{self.name}' has no {split} examples. Give it more data.")
            [(repeated, count)] = Counter(example.id for example in examples).most_common(1)
            if count > 1:
                raise InputError(f"The task '{self.name}' repeats the id '{repeated}'. Ids must be unique.")
            self._examples[split] = examples
        return seeded_sample(self._examples[split], limit, self.settings.seed)

    def _suits_thinking(self) -> bool | None:
        for split in ("train", "test"):
            with suppress(InputError):
                return _suits_thinking(self.task, self.examples(split, EXAMPLES_ASKED))
        return None

    def play(
        self, player: Player, examples: Sequence[Example], seed: int, size: int = 1, **how: Any
    ) -> list[list[Episode]]:
        """Play each example `size` times, and return the graded episodes as one group for each example.

        Keywords such as `concurrency` and `keep_tokens` are passed on to `play_groups`.
        """
        with prints_to_stderr():  # a task in a file may print too
            return self.context.wait(play_groups(player, self.rewards, examples, seed, size, **how))

    def resolved_settings(self) -> dict[str, Any]:
        """The settings as JSON, with defaults chosen and paths absolute, so that they hold anywhere."""
        settings = self.settings
        task_options = self.task_options.model_dump(mode="json", exclude_unset=True, by_alias=True)
        others = {key: value for key, value in settings.options.items() if key not in settings.task_options()}
        return settings.model_dump(mode="json", include=set(Settings.model_fields)) | {
            "task": settings.locate_in_file(self.name),
            "model": self.context.model_name(),
            "student": "encoder" if self.context.is_encoder() else "decoder",
            "backend": settings.backend or default_backend(),
            "data": settings.data and settings.locate(settings.data),
            "more_data": list(map(settings.locate, settings.more_data)),
            "test_data": settings.test_data and settings.locate(settings.test_data),
            "rewards": list(map(settings.locate_in_file, settings.rewards)),
            "options": task_options | others,
        }

    def data_hashes(self) -> dict[str, str]:
        """The SHA-256 of each file that the task or its rewards read."""
        settings = self.settings
        sources = [*split_sources(settings).values(), *map(settings.locate, settings.more_data)]
        paths = [path for source in sources for path in source_files(source)]
        named = [spec.rpartition(":")[0] for spec in (self.name, *settings.rewards)]
        named += [value for value in settings.section("reward").values() if isinstance(value, str)]
        paths += [Path(settings.locate(source)) for source in named if source]
        paths += [value for _, value in self.task_options if isinstance(value, Path)]
        return {str(path): file_hash(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113 - it takes any text


def _suits_thinking(task: Task, examples: Sequence[Example]) -> bool | None:
    """True if the task's answers show reasoning, False if they do not or must be short, and else None."""
    shown = (demonstration.messages for example in examples if (demonstration := task.demonstration(example)))
    replies = [message for messages in shown for message in messages if message["role"] == "assistant"]
    if any(thought_and_answer(reply)[0] for reply in replies):
        return True
    return False if replies or task.max_tokens <= SHORT_REPLY else None
