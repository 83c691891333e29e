"""The task: a file's rows as examples, graded in the way that fits their answers."""

import logging
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from heapq import nsmallest
from typing import Any, cast

from tunewright import (
    TRAINABLE,
    Chat,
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
from tunewright.chat.calls import to_json
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.constraints import Constraint, ToolCalls
from tunewright.chat.local import LocalModel
from tunewright.chat.quotes import quoted_text
from tunewright.data.examples import ExampleFile, LeftOut
from tunewright.data.formats import RowFormat
from tunewright.data.rows import fold_name
from tunewright.data.splits import split_sources, stored_split
from tunewright.dataset import Shape, Targets
from tunewright.host.shapes import ROWS_THAT_SHOW_THE_SHAPE, find_shape
from tunewright.play.json_values import filled, json_fields
from tunewright.play.rewards import TargetReward
from tunewright.train.encoding import mean_logprob
from tunewright_tasks.dataset import answers
from tunewright_tasks.dataset.files import Files
from tunewright_tasks.dataset.options import DatasetOptions
from tunewright_tasks.dataset.shapes.label import Label, Spellings

log = logging.getLogger(__name__)

OTHER = "(no label)"
ROOM_TO_REASON = 256
REPLIES_CHECKED = 100
# These leave the targets as they are, as pairs and the user's own rewards expect.
PLAIN_SHAPES = ["json", "label", "answer", "text"]


class Dataset(Task):
    def __init__(self, options: DatasetOptions, context: Context) -> None:
        self.options = options
        self.settings = context.settings
        self.context = context
        self._spellings = Spellings()
        self._files = Files(options, context)
        self._rows: dict[str, list[Example]] = {}  # by source

    def open_file(self, source: str) -> ExampleFile:
        file = self._open(source)

        def parse(row: dict[str, Any], number: int) -> Example | LeftOut:
            parsed = file.parse(row, number)
            return (
                _retargeted(parsed, self._spellings.usual(parsed.target))
                if isinstance(parsed, Example)
                else parsed
            )

        def shape() -> Shape | None:
            rows = (row for row in file.scan(lambda _: None) if isinstance(row, Example))
            draw = random.Random(0)
            return self._find_shape(file, nsmallest(ROWS_THAT_SHOW_THE_SHAPE, rows, lambda _: draw.random()))

        return replace(file, parse=parse, labelled=file.labelled and bool(self._spellings), find_shape=shape)

    def input_format(self) -> RowFormat:
        """How the columns of the training file make a prompt. The adapter's record keeps it for `predict`."""
        return self._files.format(self._first_file.source)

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
    def shape(self) -> Shape | None:  # type: ignore[override]
        sources = [
            *split_sources(self.settings).values(),
            *map(self.settings.locate, self.settings.more_data),
        ]
        shape = self._find_shape(self._first_file, [row for source in sources for row in self._read(source)])
        if shape:
            log.info(f"The answers have the shape '{shape.name}', as {shape.reason}.")
        return shape

    @cached_property
    def metric(self) -> str:  # type: ignore[override]
        rewards = self._reward_names
        if not self.settings.rewards and self._format == "text":
            return "logprob"
        if not self.settings.rewards and self._format == "preference" and rewards == ["f1"]:
            return "preferred"
        if self.shape and rewards[:1] in ([self.shape.reward], [self.shape.name]):
            return self.shape.metric
        return "f1" if rewards[:1] == ["f1"] else "accuracy"

    @property
    def lower_is_better(self) -> Collection[str]:  # type: ignore[override]
        return self.shape.lower_is_better if self.shape else ()

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        replies = self._targets
        if self.options.reasoning:
            replies = [
                self._files.parse(e).reply[0]["content"] for side in self._splits.values() for e in side
            ]
        limit = answers.reply_limit(replies)
        limit = min(limit, self.options.reply_cap or limit)
        own = self.shape and self.shape.terse and self._reward_names == [self.shape.reward or self.shape.name]
        terse = not self.options.reasoning and (
            own or self._reward_names in (["exact"], ["f1"], ["json-value"])
        )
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
            self._label and self._reward_names == ["exact"] and chat.sampling.max_tokens == self.max_tokens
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
        if self.shape and not (self.shape.reward or self.settings.rewards):
            return [self.shape]
        return [*self._reward_names, *([per_episode(preferred)] if self.metric == "preferred" else [])]

    def reward_options(self, name: str) -> Mapping[str, Any]:
        if name in ("final-number", "math"):
            return {"decimal_mark": answers.decimal_mark(self._targets)}
        return self.shape.reward_options(name) if self.shape else {}

    def demonstration(self, example: Example) -> Demonstration | None:
        parsed = self._files.parse(example)
        if parsed.text is not None:
            return Demonstration(text=parsed.text)
        if not parsed.reply:
            return None
        first, *rest = parsed.reply
        if first["content"] == parsed.target:
            first = first | {"content": example.target}  # a label, in its usual spelling
        elif isinstance(example.target, list) and example.target is not parsed.target:
            calls = zip(first["tool_calls"], example.target, strict=True)
            first = first | {
                "tool_calls": [
                    entry | {"function": call | {"arguments": to_json(call["arguments"])}}
                    for entry, call in calls
                ]
            }
        return Demonstration([*self._files.prompt(parsed), first, *rest], parsed.tools)

    def preference(self, example: Example) -> Preference | None:
        parsed = self._files.parse(example)
        if not parsed.rejected:
            return None
        return Preference(self._files.prompt(parsed), parsed.reply, parsed.rejected, parsed.tools)

    def counterexamples(self, split: Split) -> Sequence[Example]:
        return self._files.counterexamples(split, self._splits)

    def classify(self, episode: Episode) -> tuple[str, str] | None:
        if not self._label or "exact" not in self._reward_names:
            return None
        target = str(episode.example.target)
        return self._named(target) or target, self._named(episode.completion) or OTHER

    def fields(self, episode: Episode) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
        due = json_fields(str(episode.example.target)) if "json-value" in self._reward_names else None
        return None if due is None else (filled(due), filled(json_fields(episode.completion) or {}))

    def baselines(self, examples: Sequence[Example]) -> Mapping[str, Sequence[float]]:
        if not self._label or self.metric != "accuracy":
            return {}
        labels = [self._named(str(example.target)) or str(example.target) for example in examples]
        commonest = self._label.commonest(labels)
        return {"majority class": [float(label == commonest) for label in labels]}

    @property
    def _label(self) -> Label | None:
        return self.shape if isinstance(self.shape, Label) else None

    def _named(self, reply: str) -> str | None:
        """The label that a reply is. A file that an evaluation opened later may have brought it."""
        known = self._spellings.named_by(split_thought(reply)[1])
        return known or (self._label.value(reply) if self._label else None)

    def _open(self, source: str) -> ExampleFile:
        file = self._files.open(source)
        spellings = [*self._spellings.names, *self._files.labels.values()]
        self._spellings = Spellings(spellings if spellings and answers.are_labels(set(spellings)) else ())
        return file

    def _read(self, source: str) -> list[Example]:
        if source not in self._rows:
            self._rows[source] = self._files.read(self._open(source), self.settings.skip_bad_rows)
        return self._rows[source]

    def _find_shape(self, file: ExampleFile, examples: Sequence[Example]) -> Shape | None:
        settings, names = self.settings, self.options.shape
        examples = [example for example in examples if example.target is not None]
        if file.format == "text" or not examples:
            return None
        if not names and settings.trained_shape and not settings.data:
            names = [settings.trained_shape]
        elif not names and settings.rewards:
            shapes = self.context.registry.names("shape")
            names = [
                name for spec in settings.rewards if (name := spec.partition("@")[0]) in shapes
            ] or PLAIN_SHAPES
        if file.format == "preference" and len(names) != 1:
            names = PLAIN_SHAPES[1:]
        options = self.options.model_dump(include={"tolerance", "database"}, exclude_none=True)
        return find_shape(self.context, self._as_targets(examples, file), names, options)

    def _as_targets(self, examples: Sequence[Example], file: ExampleFile) -> Targets:
        return Targets(
            [example.target for example in examples],
            [quoted_text(example.messages) for example in examples],
            fold_name(self._files.format(file.source).target or ""),
            self._spellings.names,
            self.options.tidy_targets,
        )

    @cached_property
    def _gradable(self) -> Mapping[Split, Sequence[Example]]:
        """The splits. A target that no reply can match makes a bad row."""
        if (reward := self._target_reward()) is None:
            return self._splits
        name = self._reward_names[0]
        examples = [example for side in self._splits.values() for example in side]
        if warning := answers.constant_warning(name, reward, examples):
            log.warning(warning)
        faults = answers.unmatchable(reward, examples)
        if self.shape and self.settings.constraint == "auto" and not self.settings.rewards:
            faults |= {e.id: fault for e in examples if (fault := self.shape.fault(e))}
        if not (bad := [example for example in examples if example.id in faults]):
            return self._splits
        fault = (
            f"The {'shape' if reward is self.shape else 'reward'} '{name}' cannot grade {len(bad):,} of the "
            f"{len(examples):,} targets. The first is {bad[0].id}: {as_text(bad[0].target)[:60]!r}, as "
            f"{faults[bad[0].id]}."
        )
        stored = stored_split(self.settings)
        if len(bad) == len(examples) or not (self.settings.skip_bad_rows or stored):
            raise InputError(
                f"{fault} Correct them, pick another -o shape or --reward, or add --skip-bad-rows."
            )
        log.warning(f"{fault} They are left out.")
        ids = {example.id for example in bad}
        # A stored run goes on with the rows that it began with.
        used = {e.id for e in bad if stored and (not stored.sides or stored.side_of(e))}
        return {
            side: [e for e in rows if e.id not in ids or (side != "test" and e.id in used)]
            for side, rows in self._splits.items()
        }

    def _target_reward(self) -> TargetReward | None:
        """The first reward, if it compares texts. No other is built, as a judge would ask for its key."""
        name = next(iter(self._reward_names), "") if self._format != "text" else ""
        if self.shape and name == self.shape.name:
            return self.shape
        plugins = (e.plugin for e in self.context.registry.entries if e.kind == "reward")
        plugin = next((plugin for plugin in plugins if plugin.name == name), None)
        if not plugin or plugin.missing() or not isinstance(plugin.load(), TargetReward):
            return None
        return cast(TargetReward, self.context.reward(name, self.reward_options).reward)

    @cached_property
    def _splits(self) -> Mapping[Split, Sequence[Example]]:
        first, shape, earlier = self._first_file, self.shape, self.settings.earlier_split
        # A run that recorded no split has it rebuilt in the way that it was made.
        stratified = not shape or shape.stratified or (earlier and not earlier.sides)
        splits = file_splits(
            self.settings,
            self._read,
            first.label if first.labelled and stratified else None,
            test_share=self.options.test_share,
            validation_share=self.options.validation_share,
            marked=self._files.marked_side,
        )
        if shape is None:
            return splits
        # Targets are respelled after the split, so that a file keeps the split that it always had.
        return {
            side: [_retargeted(e, e.target and shape.respell(e.target, e.tools)) for e in examples]
            for side, examples in splits.items()
        }

    @property
    def _first_file(self) -> ExampleFile:
        if not (self.settings.data or self.settings.test_data):
            raise InputError("The task 'dataset' needs a file. Name one with --data.")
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
        return [self.shape.reward or self.shape.name] if self.shape else []

    @cached_property
    def _constraint(self) -> Constraint | None:
        """From the training targets alone. The user's own reward may want other replies."""
        train = self._splits.get("train", ())
        if self.settings.rewards or self._format == "preference" or not (self.shape and train):
            return None
        targets = self._as_targets(train, self._first_file)
        shown = [self.demonstration(example) for example in seeded_sample(train, REPLIES_CHECKED, 0)]
        # A reply that reasons first is more than its target.
        if self.options.reasoning or not all(
            d and not d.messages[-1].get("reasoning_content") for d in shown
        ):
            return None
        if isinstance(constraint := self.shape.constraint(targets), ToolCalls):
            return constraint
        plain = all(d and d.messages[-1]["content"] in targets.values for d in shown)
        return constraint if plain and not any(example.tools for example in train) else None


def _retargeted(example: Example, target: Any) -> Example:
    return example if target is example.target else replace(example, target=target)


def logprob(episode: Episode) -> Score:
    return Score(episode.info["logprob"], {"logprob": episode.info["logprob"]})


def preferred(episode: Episode) -> Score:
    """Adds a metric and nothing to the reward, as it does not depend on the reply."""
    return Score(0, {key: value for key, value in episode.info.items() if key == "preferred"})


def _likelihood(chat: Chat, demonstration: Demonstration) -> float:
    if not isinstance(chat.model, LocalModel) or chat.adapter == TRAINABLE:
        raise InputError("Plain text has no prompts to answer. Use --method sft, and a local backend.")
    return mean_logprob(chat.model, demonstration, chat.adapter)
