"""The task: a file's rows as examples, graded in the way that fits their answers."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from tunewright import (
    TRAINABLE,
    Chat,
    Choices,
    Context,
    Demonstration,
    Episode,
    Example,
    InputError,
    Preference,
    Reward,
    Score,
    Split,
    Task,
    file_splits,
    per_episode,
)
from tunewright.base.seeds import seeded_sample
from tunewright.base.text import as_text, split_thought
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.constraints import Constraint
from tunewright.chat.local import LocalModel
from tunewright.chat.quotes import quoted_text
from tunewright.data.examples import ExampleFile, LeftOut
from tunewright.data.layout import Layout
from tunewright.data.splits import split_sources, stored_split
from tunewright.play.json_values import json_fields
from tunewright.play.rewards import TargetReward
from tunewright.train.encoding import mean_logprob
from tunewright_tasks.dataset import answers, shapes
from tunewright_tasks.dataset.files import Files
from tunewright_tasks.dataset.labels import Labels
from tunewright_tasks.dataset.options import DatasetOptions

log = logging.getLogger(__name__)

OTHER = "(no label)"
ROOM_TO_REASON = 256
REPLIES_CHECKED = 100


class Dataset(Task):
    def __init__(self, options: DatasetOptions, context: Context) -> None:
        self.options = options
        self.settings = context.settings
        self.context = context
        self.labels = Labels()
        self._files = Files(options, context.settings)

    def open_file(self, source: str) -> ExampleFile:
        file = self._open(source)

        def parse(row: dict[str, Any], number: int) -> Example | LeftOut:
            parsed = file.parse(row, number)
            return self.labels.respelled(parsed) if isinstance(parsed, Example) else parsed

        return replace(file, parse=parse, labelled=file.labelled and bool(self.labels))

    def input_layout(self) -> Layout:
        """How the columns of the training file make a prompt. The adapter's record keeps it for `predict`."""
        return self._files.layout(self._first_file.source)

    def examples(self, split: Split) -> Sequence[Example]:
        if not self._splits.get(split):
            remedy = {
                "train": "Name a file with --data.",
                "validation": f"Give more rows with different prompts, or raise -o {split}_share.",
                "test": "Evaluate on other rows, with --data or a recipe's `test_data`, or see -o group.",
            }
            raise InputError(f"There are no {split} rows. {remedy[split]}")
        return self._gradable[split]

    @cached_property
    def metric(self) -> str:  # type: ignore[override]
        rewards = self._reward_names
        if not self.settings.rewards and self._format == "text":
            return "logprob"
        if not self.settings.rewards and self._format == "preference" and rewards == ["f1"]:
            return "preferred"
        return "f1" if rewards[:1] == ["f1"] else "accuracy"

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        replies = self._targets
        if self.options.reasoning:
            replies = [
                self._files.parse(e).reply[0]["content"] for side in self._splits.values() for e in side
            ]
        limit = answers.reply_limit(replies)
        limit = min(limit, self.options.reply_cap or limit)
        terse = not self.options.reasoning and self._reward_names in (["exact"], ["f1"], ["json-value"])
        return limit if terse else max(limit, ROOM_TO_REASON)

    def ask(self, text: str) -> Example:
        prompt = self.options.system_prompt
        return Example("typed", with_system_prompt([{"role": "user", "content": text}], prompt))

    def constraint(self, example: Example) -> Constraint | None:
        return self._constraint

    async def play(self, example: Example, chat: Chat) -> None:
        if not example.messages:
            chat.info["logprob"] = _likelihood(chat, Demonstration(text=example.target))
            return
        prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in chat.messages]
        # A reply that has outgrown every target is wrong already. A higher limit leaves room to reason.
        terse = (
            self.labels and self._reward_names == ["exact"] and chat.sampling.max_tokens == self.max_tokens
        )
        await chat.reply(until=(lambda text: len(text) > self.max_tokens) if terse else None)
        evaluated = isinstance(chat.model, LocalModel) and chat.adapter != TRAINABLE
        if evaluated and self.metric == "preferred" and (pair := self.preference(example)):
            chosen, rejected = (
                _likelihood(chat, Demonstration([*prompt, *reply], pair.tools))
                for reply in (pair.chosen, pair.rejected)
            )
            chat.info["preferred"] = chosen > rejected

    def rewards(self) -> Sequence[Reward | str]:
        if self._format == "text":
            return [per_episode(logprob)]
        return [*self._reward_names, *([per_episode(preferred)] if self.metric == "preferred" else [])]

    def reward_options(self, name: str) -> Mapping[str, Any]:
        if name in ("final-number", "math"):
            return {"decimal_mark": answers.decimal_mark(self._targets)}
        return {"unordered": self._unordered, "literal": self.labels.literal} if name == "exact" else {}

    def demonstration(self, example: Example) -> Demonstration | None:
        parsed = self._files.parse(example)
        if parsed.text is not None:
            return Demonstration(text=parsed.text)
        if not parsed.reply:
            return None
        first, *rest = parsed.reply
        if first["content"] == parsed.target:
            first = first | {"content": example.target}  # a label, in its usual spelling
        return Demonstration([*self._files.prompt(parsed), first, *rest], parsed.tools)

    def preference(self, example: Example) -> Preference | None:
        parsed = self._files.parse(example)
        if not parsed.rejected:
            return None
        return Preference(self._files.prompt(parsed), parsed.reply, parsed.rejected, parsed.tools)

    def counterexamples(self, split: Split) -> Sequence[Example]:
        return self._files.counterexamples(split, self._splits)

    def classify(self, episode: Episode) -> tuple[str, str] | None:
        if not self.labels or "exact" not in self._reward_names:
            return None
        target, said = str(episode.example.target), split_thought(episode.completion)[1]
        return self.labels.named_by(target) or target, self.labels.named_by(said) or OTHER

    def fields(self, episode: Episode) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
        due = json_fields(str(episode.example.target)) if "json-value" in self._reward_names else None
        return None if due is None else (due, json_fields(episode.completion) or {})

    def baselines(self, examples: Sequence[Example]) -> Mapping[str, Sequence[float]]:
        if not self.labels or self.metric != "accuracy":
            return {}
        labels = [self.labels.named_by(str(example.target)) or str(example.target) for example in examples]
        [(commonest, _)] = Counter(labels).most_common(1)
        return {"majority class": [float(label == commonest) for label in labels]}

    def _open(self, source: str) -> ExampleFile:
        file = self._files.open(source)
        spellings = [*self.labels.names, *self._files.labels.values()]
        self.labels = Labels(spellings if spellings and answers.are_labels(set(spellings)) else ())
        return file

    @cached_property
    def _gradable(self) -> Mapping[Split, Sequence[Example]]:
        """The splits. A target that no reply can match makes a bad row."""
        name = next(iter(self._reward_names), "") if self._format != "text" else ""
        plugin = {e.plugin.name: e.plugin for e in self.context.registry.entries if e.kind == "reward"}.get(
            name
        )
        # Other rewards are not even built, as a judge would ask for its key.
        if not plugin or plugin.missing() or not isinstance(plugin.load(), TargetReward):
            return self._splits
        reward = cast(TargetReward, self.context.reward(name, self.reward_options).reward)
        examples = [example for side in self._splits.values() for example in side]
        if warning := answers.constant_warning(name, reward, examples):
            log.warning(warning)
        if not (bad := answers.unmatchable(reward, examples)):
            return self._splits
        fault = (
            f"The reward '{name}' cannot grade {len(bad):,} of the {len(examples):,} targets. "
            f"The first is {bad[0].id}: {as_text(bad[0].target)[:60]!r}."
        )
        stored = stored_split(self.settings)
        if len(bad) == len(examples) or not (self.settings.skip_bad_rows or stored):
            raise InputError(f"{fault} Correct them, pick another --reward, or add --skip-bad-rows.")
        log.warning(f"{fault} They are left out.")
        ids = {example.id for example in bad}
        # A stored run goes on with the rows that it began with.
        used = {e.id for e in bad if stored and (not stored.sides or stored.side_of(e))}
        return {
            side: [e for e in rows if e.id not in ids or (side != "test" and e.id in used)]
            for side, rows in self._splits.items()
        }

    @cached_property
    def _splits(self) -> Mapping[Split, Sequence[Example]]:
        if not (self.settings.data or self.settings.test_data):
            raise InputError("The task 'dataset' needs a file. Name one with --data.")
        first = self._first_file
        splits = file_splits(
            self.settings,
            lambda source: self._files.read(self._open(source), self.settings.skip_bad_rows),
            first.label if first.labelled else None,
            test_share=self.options.test_share,
            validation_share=self.options.validation_share,
        )
        # Labels are respelled after the split, so that a file keeps the split that it always had.
        return {side: list(map(self.labels.respelled, examples)) for side, examples in splits.items()}

    @property
    def _first_file(self) -> ExampleFile:
        return self._open(next(iter(split_sources(self.settings).values())))

    @cached_property
    def _format(self) -> str:
        return self._first_file.format if self._splits else ""

    @cached_property
    def _targets(self) -> list[Any]:
        return [example.target for examples in self._splits.values() for example in examples]

    @cached_property
    def _reward_names(self) -> list[str]:
        if self.settings.rewards:
            return [spec.partition("@")[0] for spec in self.settings.rewards]
        if self._format not in ("text", "preference") and shapes.are_objects(self._targets):
            return ["json-value"]
        fitting = answers.fitting_reward(self._targets, bool(self.labels))
        return [fitting] if fitting else []

    @cached_property
    def _constraint(self) -> Constraint | None:
        """From the training targets alone. The user's own reward may want other replies."""
        train = self._splits.get("train", ())
        if self.settings.rewards or self._format in ("text", "preference") or any(e.tools for e in train):
            return None
        # A reply that reasons first is more than its target.
        shown = (self.demonstration(example) for example in seeded_sample(train, REPLIES_CHECKED, 0))
        targets = [example.target for example in train]
        if not all(
            d and d.messages[-1]["content"] in targets and not d.messages[-1].get("reasoning_content")
            for d in shown
        ):
            return None
        if self._reward_names == ["json-value"]:
            return shapes.target_schema(
                targets, [quoted_text(e.messages) for e in train], self.options.tidy_targets
            )
        labels = sorted(set(targets)) if self.labels and not self.labels.unordered else []
        return Choices(labels) if len(labels) > 1 else None

    @cached_property
    def _unordered(self) -> bool:
        sample = seeded_sample(self._targets, answers.ROWS_THAT_SHOW_THE_KIND, 0)
        unordered = self.labels.unordered if self.labels else answers.are_label_sets(sample)
        if unordered and "unordered" not in self.settings.section("reward.exact"):
            log.info(
                "The answers are lists of labels, and are graded as sets. "
                "If their order matters, add -o reward.exact.unordered=false."
            )
        return unordered


def logprob(episode: Episode) -> Score:
    return Score(episode.info["logprob"], {"logprob": episode.info["logprob"]})


def preferred(episode: Episode) -> Score:
    """Adds a metric and nothing to the reward, as it does not depend on the reply."""
    return Score(0, {key: value for key, value in episode.info.items() if key == "preferred"})


def _likelihood(chat: Chat, demonstration: Demonstration) -> float:
    if not isinstance(chat.model, LocalModel) or chat.adapter == TRAINABLE:
        raise InputError("Plain text has no prompts to answer. Use --method sft, and a local backend.")
    return mean_logprob(chat.model, demonstration, chat.adapter)
