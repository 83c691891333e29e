"""The task: a file's rows as examples, graded in the way that fits their answers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tunewright import (
    TRAINABLE,
    Chat,
    Context,
    Demonstration,
    Episode,
    Example,
    ExampleFile,
    InputError,
    LocalModel,
    Preference,
    Reward,
    Score,
    Split,
    Task,
    file_splits,
    fold_answer,
    mean_logprob,
    per_episode,
    split_sources,
    with_system_prompt,
)
from tunewright_tasks.dataset import answers
from tunewright_tasks.dataset.files import Files
from tunewright_tasks.dataset.options import DatasetOptions

OTHER = "(no label)"
ROOM_TO_REASON = 256


class Dataset(Task):
    def __init__(self, options: DatasetOptions, context: Context) -> None:
        self.options = options
        self.settings = context.settings
        self._files = Files(options)

    def open_file(self, source: str) -> ExampleFile:
        return self._files.open(source)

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
            self._files.labels
            and self._reward_names == ["exact"]
            and chat.sampling.max_tokens == self.max_tokens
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
        record = self._files.record(example)
        if record.text is not None:
            return Demonstration(text=record.text)
        if not record.reply:
            return None
        first, *rest = record.reply
        if first["content"] == record.target:
            first = first | {"content": example.target}  # a label, in its usual spelling
        return Demonstration([*self._files.prompt(record), first, *rest], record.tools)

    def preference(self, example: Example) -> Preference | None:
        record = self._files.record(example)
        if not record.rejected:
            return None
        return Preference(self._files.prompt(record), record.reply, record.rejected, record.tools)

    def counterexamples(self, split: Split) -> Sequence[Example]:
        """The rows marked bad. Each goes where the good replies to its prompt went, else to `train`."""
        sides = {
            example.prompt_key(): side for side, examples in self._splits.items() for example in examples
        }
        return [e for e in self._files.marked_bad.values() if sides.get(e.prompt_key(), "train") == split]

    def classify(self, episode: Episode) -> tuple[str, str] | None:
        if not self._files.labels or "exact" not in self._reward_names:
            return None
        return str(episode.example.target), self._answers.get(fold_answer(episode.completion), OTHER)

    def baselines(self, examples: Sequence[Example]) -> Mapping[str, Sequence[float]]:
        if not self._files.labels or self.metric != "accuracy":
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
        fitting = answers.fitting_reward(self._targets, bool(self._files.labels))
        return [fitting] if fitting else []

    @cached_property
    def _answers(self) -> dict[str, str]:
        return {fold_answer(label): label for label in self._files.labels.values()}


def logprob(episode: Episode) -> Score:
    return Score(episode.info["logprob"], {"logprob": episode.info["logprob"]})


def preferred(episode: Episode) -> Score:
    """Adds a metric and nothing to the reward, as it does not depend on the reply."""
    return Score(0, {key: value for key, value in episode.info.items() if key == "preferred"})


def _likelihood(chat: Chat, demonstration: Demonstration) -> float:
    if not isinstance(chat.model, LocalModel) or chat.adapter == TRAINABLE:
        raise InputError("Plain text has no prompts to answer. Use --method sft, and a local backend.")
    return mean_logprob(chat.model, demonstration, chat.adapter)
