"""The task: a file's rows as examples, graded in the way that fits their answers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from tunewright import (
    TRAINABLE,
    BadRow,
    Chat,
    Context,
    Demonstration,
    Episode,
    Example,
    ExampleFile,
    InputError,
    Layout,
    LeftOut,
    LocalModel,
    Message,
    Preference,
    Record,
    Reward,
    Score,
    Split,
    Task,
    file_splits,
    find_layout,
    fold_answer,
    fold_text,
    mean_logprob,
    per_episode,
    sound_rows,
    split_sources,
    with_system_prompt,
)
from tunewright_tasks.dataset import answers
from tunewright_tasks.dataset.options import DatasetOptions

OTHER = "(no label)"
ROOM_TO_REASON = 256


class Dataset(Task):
    def __init__(self, options: DatasetOptions, context: Context) -> None:
        self.options = options
        self.settings = context.settings
        self._files: dict[str, ExampleFile] = {}
        self._layouts: dict[str, Layout] = {}  # by the name that the ids of a file's examples start with
        self._labels: dict[str, str] = {}  # by their folded form
        self._marked_bad: dict[str, Example] = {}  # by id

    def open_file(self, source: str) -> ExampleFile:
        if source not in self._files:
            options = self.options
            scored = "min_score" in options.model_fields_set
            layout = find_layout(source, options.input, options.target, options.text, scored)
            name = source if Path(source).name in self._layouts else Path(source).name
            self._layouts[name] = layout
            labels = _find_labels(source, layout)
            self._labels = labels | self._labels

            def parse(row: dict[str, Any], number: int) -> Example | LeftOut:
                return self._example(f"{name}:{number}", row, layout)

            self._files[source] = ExampleFile(source, layout.format, parse, bool(labels), layout.notes)
        return self._files[source]

    def examples(self, split: Split) -> Sequence[Example]:
        if not self._splits.get(split):
            remedy = {
                "train": "Name a file with --data.",
                "validation": f"Give more rows with different prompts, or raise -o {split}_share.",
                "test": "Evaluate on a file of its own, with --data or a recipe's `test_data`.",
            }
            raise InputError(f"There are no {split} rows. {remedy[split]}")
        return self._splits[split]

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
        limit = answers.reply_limit(self._targets)
        return limit if self._reward_names in (["exact"], ["f1"]) else max(limit, ROOM_TO_REASON)

    def ask(self, text: str) -> Example:
        prompt = self.options.system_prompt
        return Example("typed", with_system_prompt([{"role": "user", "content": text}], prompt))

    async def play(self, example: Example, chat: Chat) -> None:
        if not example.messages:
            chat.info["logprob"] = _likelihood(chat, Demonstration(text=example.target))
            return
        prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in chat.messages]
        # A reply that has outgrown every target is wrong already. A higher limit leaves room to reason.
        terse = (
            self._labels and self._reward_names == ["exact"] and chat.sampling.max_tokens == self.max_tokens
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

    def demonstration(self, example: Example) -> Demonstration | None:
        record = self._record(example)
        if record.text is not None:
            return Demonstration(text=record.text)
        if not record.reply:
            return None
        first, *rest = record.reply
        if first["content"] == record.target:
            first = first | {"content": example.target}  # a label, in its usual spelling
        return Demonstration([*self._prompt(record), first, *rest], record.tools)

    def preference(self, example: Example) -> Preference | None:
        record = self._record(example)
        if not record.rejected:
            return None
        return Preference(self._prompt(record), record.reply, record.rejected, record.tools)

    def counterexamples(self, split: Split) -> Sequence[Example]:
        """The rows marked bad. Each goes where the good replies to its prompt went, else to `train`."""
        sides = {
            example.prompt_key(): side for side, examples in self._splits.items() for example in examples
        }
        return [e for e in self._marked_bad.values() if sides.get(e.prompt_key(), "train") == split]

    def classify(self, episode: Episode) -> tuple[str, str] | None:
        if not self._labels or "exact" not in self._reward_names:
            return None
        return str(episode.example.target), self._answers.get(fold_answer(episode.completion), OTHER)

    def baselines(self, examples: Sequence[Example]) -> Mapping[str, Sequence[float]]:
        if not self._labels or self.metric != "accuracy":
            return {}
        [(commonest, _)] = Counter(str(example.target) for example in examples).most_common(1)
        return {"majority class": [float(example.target == commonest) for example in examples]}

    @cached_property
    def _splits(self) -> Mapping[Split, Sequence[Example]]:
        if not (self.settings.data or self.settings.test_data):
            raise InputError("The task 'dataset' needs a file. Name one with --data.")
        first = self._first_file
        return file_splits(
            self.settings,
            lambda source: list(self.open_file(source).read(self.settings.skip_bad_rows)),
            first.label if first.labelled else None,
            test_share=self.options.test_share,
            validation_share=self.options.validation_share,
        )

    @property
    def _first_file(self) -> ExampleFile:
        return self.open_file(next(iter(split_sources(self.settings).values())))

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
        fitting = answers.fitting_reward(self._targets, bool(self._labels))
        return [fitting] if fitting else []

    @cached_property
    def _answers(self) -> dict[str, str]:
        return {fold_answer(label): label for label in self._labels.values()}

    def _example(self, id: str, row: dict[str, Any], layout: Layout) -> Example | LeftOut:
        record, least = layout.record(row), self.options.min_score
        if layout.score and record.score is None:
            return LeftOut("they have no score. `tunewright rank` gives them one.")
        target = record.target
        if self._labels and isinstance(target, str):
            target = self._labels.get(fold_text(target), target)
        messages = [_without_weight(message) for message in self._prompt(record)]
        if missing := [name for name in self.options.slices if name not in row]:
            raise BadRow(missing[0], "it is missing", "Fill it in, or take it out of -o slices.")
        slices = {name: str(row[name]) for name in self.options.slices}
        example = Example(id, messages, target, row, slices, record.cluster, record.tools)
        if record.score is None or record.score >= least:
            return example
        self._marked_bad[id] = example
        if layout.score in ("label", "kto_tag"):
            return LeftOut(f"their {layout.score} is false. Only a method such as KTO learns from them.")
        return LeftOut(f"their {layout.score} is below {least:g}, which -o min_score sets.")

    def _record(self, example: Example) -> Record:
        return self._layouts[example.id.rpartition(":")[0]].record(example.row)

    def _prompt(self, record: Record) -> list[Message]:
        return with_system_prompt(record.prompt, self.options.system_prompt if record.prompt else None)


def logprob(episode: Episode) -> Score:
    return Score(episode.info["logprob"], {"logprob": episode.info["logprob"]})


def preferred(episode: Episode) -> Score:
    """Adds a metric and nothing to the reward, as it does not depend on the reply."""
    return Score(0, {key: value for key, value in episode.info.items() if key == "preferred"})


def _likelihood(chat: Chat, demonstration: Demonstration) -> float:
    if not isinstance(chat.model, LocalModel) or chat.adapter == TRAINABLE:
        raise InputError("Plain text has no prompts to answer. Use --method sft, and a local backend.")
    return mean_logprob(chat.model, demonstration, chat.adapter)


def _find_labels(source: str, layout: Layout) -> dict[str, str]:
    def target(row: dict[str, Any], _: int) -> Any:
        plain = row.get(layout.target) if layout.target else None  # several times quicker than a record
        return plain if isinstance(plain, str) and plain[:1].isalnum() else layout.record(row).target

    first = list(islice(sound_rows(source, target), 500))
    if layout.format == "text" or not answers.mostly([answers.is_short(each) for each in first]):
        return {}
    return answers.label_spellings(sound_rows(source, target))


def _without_weight(message: Message) -> Message:
    return {k: v for k, v in message.items() if k != "weight"} if "weight" in message else message
