"""The task: its options, examples, reward and baselines."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from tunewright import (
    Chat,
    Choices,
    Context,
    Demonstration,
    Episode,
    Example,
    InputError,
    Message,
    Preference,
    Reward,
    Score,
    Split,
    Task,
    TunewrightError,
    derive_seed,
    file_splits,
    per_episode,
)
from tunewright.data.examples import ExampleFile
from tunewright.data.trajectories import scenario_of
from tunewright.judging.grader import Labelling
from tunewright_tasks.shares import ShareOptions
from tunewright_tasks.should_respond.conversation import Conversation
from tunewright_tasks.should_respond.eliza import find_conversation, is_live_prompt, read_template
from tunewright_tasks.should_respond.generator import generate_rows, spare_names
from tunewright_tasks.should_respond.prompt import (
    AGENT,
    HISTORY_WORDS,
    build_messages,
    judge_rules,
    show_to_judge,
)
from tunewright_tasks.should_respond.rows import (
    ACTIONS,
    END,
    IGNORE,
    RESPOND,
    STOP,
    eliza_prompt,
    eliza_row,
    has_block,
    is_eliza_row,
    native_row,
    read_action,
    read_conversation,
    read_fields,
    write_reply,
)

log = logging.getLogger(__name__)

INVALID = "invalid"
JUDGE_LABEL = "judge_label"
REPLIES = Choices([write_reply(action) for action in ACTIONS])
# elizaOS prompts ask for a name and reasoning before the action.
ELIZA_MAX_TOKENS = 192


class ShouldRespondOptions(ShareOptions):
    template: Path | None = None
    """An elizaOS template with {{agentName}} and {{providers}}, in place of the built-in prompt."""
    agent: str = "Bot"
    """The agent's name in a chat that is typed for `generate`."""
    placeholders: bool = True
    """The built-in prompt calls the agent Bot and the others A, B, C. False keeps their names."""
    history_words: PositiveInt = HISTORY_WORDS
    """The built-in prompt cuts each earlier message to this many words, and the names in the rest."""
    live_messages: PositiveInt = 5
    """How many of the latest messages in a live elizaOS prompt the adapter is shown."""
    cues: bool = True
    """The built-in prompt says whom the last message names, or whom its speaker was talking with."""
    open_calls: bool = False
    """Whether a call for help to the whole room means RESPOND."""
    action_aliases: dict[str, Literal["RESPOND", "IGNORE", "STOP"]] = {}
    """Other words to accept for an action, such as {"REPLY": "RESPOND"}."""
    rename_check: bool = True
    """In evaluation, ask again with everyone renamed, and report how often the answer flips."""
    train_rows: PositiveInt = 1500
    """Rows to generate for training, where no file is given."""
    validation_rows: PositiveInt = 150
    """Rows to generate for validation."""
    test_rows: PositiveInt = 300
    """Rows to generate for the test."""
    right: float = 1.0
    """The reward for the right action."""
    wrong: float = -0.3
    """The reward for any other reply."""
    ignored_stop: float = 0.3
    """The reward for IGNORE where STOP was due, which at least stays quiet."""
    spoke_after_stop: float | None = None
    """The reward for RESPOND where STOP was due. By default it is `wrong`."""
    well_formed: float = 0.2
    """Added for a <response> block that holds a known action."""
    no_action: float = -0.5
    """Added for a reply without a known action."""


class ShouldRespond(Task):
    metric = "accuracy"
    lower_is_better = ("rename_flip",)
    max_tokens = 64

    def __init__(self, options: ShouldRespondOptions, context: Context) -> None:
        self.options = options
        self.settings = context.settings
        self.template = read_template(options.template) if options.template else None
        self._held_out: set[str] = set()
        self._judge_labels = JudgeLabels(self.labelling(), context)

    def examples(self, split: Split) -> Sequence[Example]:
        examples = self._files[split] if split in self._files else self._generate(split)
        if self.template or any("history" not in example.row for example in examples):
            self.max_tokens = ELIZA_MAX_TOKENS
        if split != "train":
            self._held_out.update(example.id for example in examples)
        return examples

    async def play(self, example: Example, chat: Chat) -> None:
        opening = list(chat.messages[:-1])
        reply = await chat.reply(stop=[END])
        if self.options.rename_check and example.id in self._held_out and "history" in example.row:
            renamed = Conversation.from_row(example.row).renamed(spare_names(derive_seed(example.id)))
            question = self._messages(renamed.to_row())[-1]
            # With placeholders the two prompts are the same, and so are their answers.
            if question != example.messages[-1]:
                episode = Episode(example, [*opening, question])
                twin = Chat(episode, chat.model, chat.sampling, chat.seed, chat.adapter)
                reply = await twin.reply(stop=[END], constraint=REPLIES)
            chat.info["renamed_reply"] = reply

    def ask(self, text: str) -> Example:
        if is_live_prompt(text):
            messages: list[Message] = [{"role": "user", "content": text}]
            return Example("typed", self.rewrite_request(messages) or messages)
        row = Conversation.from_transcript(self.options.agent, text).to_row()
        return Example("typed", self._messages(row), row=row)

    def ask_row(self, row: Mapping[str, Any]) -> Example | None:
        if is_eliza_row(row):
            prompt = eliza_prompt(row)
            return Example("row", self.rewrite_request(prompt) or prompt, row=row)
        if "history" not in row and "agent" not in row:
            return None
        read_conversation(row)
        return Example("row", self._messages(row), row=row)

    def reply_value(self, reply: str) -> str | None:
        return read_action(reply, self.options.action_aliases)

    def constraint(self, example: Example) -> Choices:
        return REPLIES

    def rewrite_request(self, messages: Sequence[Message]) -> list[Message] | None:
        """A live elizaOS prompt becomes the prompt that this task trains on."""
        content = messages[-1].get("content") or ""
        prompt = content if isinstance(content, str) else "".join(part["text"] for part in content)
        if not is_live_prompt(prompt) or not self._trains_on_own_prompts:
            return None
        named = self.options.agent if self.options.agent != AGENT else None
        if chat := find_conversation(prompt, named):
            latest = replace(chat, history=chat.history[-self.options.live_messages :])
            return self._messages(latest.to_row())
        if self.template:
            return None
        raise InputError(
            "This elizaOS prompt does not name its agent. Use elizaOS's own shouldRespond template, "
            "or end yours with the line: You are {{agentName}}."
        )

    def rewards(self) -> Sequence[Reward]:
        return [per_episode(self.judged_decision if self._has_unlabelled_rows else self.decision)]

    async def judged_decision(self, episode: Episode) -> Score:
        """As `decision`, after asking the judge for the label of a row that has none."""
        if episode.example.target is None:
            episode.info[JUDGE_LABEL] = await self._judge_labels.label(episode.example.row)
        return self.decision(episode)

    def decision(self, episode: Episode) -> Score:
        options = self.options
        due, said = episode.example.target or episode.info[JUDGE_LABEL], self._action(episode.completion)
        well_formed = said != INVALID and has_block(episode.completion)
        rewards = {(due, due): options.right, (STOP, IGNORE): options.ignored_stop}
        if options.spoke_after_stop is not None:
            rewards[STOP, RESPOND] = options.spoke_after_stop
        value = rewards.get((due, said), options.wrong)
        value += options.well_formed * well_formed + options.no_action * (said == INVALID)
        metrics = {"accuracy": said == due, "format": well_formed}
        if "renamed_reply" in episode.info:
            metrics["rename_flip"] = self._action(episode.info["renamed_reply"]) != said
        feedback = f"The right action is {due}; the reply's is {said}."
        return Score(value, metrics, feedback if well_formed else f"{feedback} Write {write_reply(due)}")

    def classify(self, episode: Episode) -> tuple[str, str] | None:
        due = episode.example.target or episode.info.get(JUDGE_LABEL)
        return (due, self._action(episode.completion)) if due else None

    def demonstration(self, example: Example) -> Demonstration:
        return Demonstration([*example.messages, _answer(_taught_action(example))])

    def preference(self, example: Example) -> Preference:
        wrong = [action for action in ACTIONS if action != example.target]
        rejected = wrong[derive_seed(example.id) % len(wrong)]
        return Preference(example.messages, [_answer(_taught_action(example))], [_answer(rejected)])

    def baselines(self, examples: Sequence[Example]) -> Mapping[str, Sequence[float]]:
        if any(example.target is None for example in examples):
            return {}
        [(commonest, _)] = Counter(example.target for example in examples).most_common(1)
        scores = {"majority class": [float(example.target == commonest) for example in examples]}
        chats = [chat for example in examples if (chat := _conversation(example))]
        if len(chats) == len(examples):
            scores["respond when named"] = [
                float(example.target == (RESPOND if chat.names_agent() else IGNORE))
                for example, chat in zip(examples, chats, strict=True)
            ]
        return scores

    def labelling(self) -> Labelling:
        rules = judge_rules(self.options.open_calls)
        return Labelling(ACTIONS, rules, "action", _show_to_judge)

    @cached_property
    def _files(self) -> Mapping[Split, Sequence[Example]]:
        return file_splits(
            self.settings,
            self._read,
            lambda example: example.target,
            test_share=self.options.test_share,
            validation_share=self.options.validation_share,
        )

    @property
    def _has_unlabelled_rows(self) -> bool:
        if self.settings.judge is None:
            return False
        return any(example.target is None for examples in self._files.values() for example in examples)

    @cached_property
    def _trains_on_own_prompts(self) -> bool:
        """False for a file of elizaOS rows, whose prompts are learned as they are."""
        rules = self._messages(Conversation.from_transcript(AGENT, "Hi").to_row())[0]["content"]
        if not self.settings.data or self.settings.system_prompt == rules:
            return True
        try:
            return "history" in next(iter(self.open_file(self.settings.data).read(True))).row
        except TunewrightError:  # the file is not on this machine
            return self.template is not None

    def open_file(self, source: str) -> ExampleFile:
        def parse(row: dict[str, Any], line: int) -> Example:
            return self._example(f"{Path(source).name}:{line}", row)

        return ExampleFile(source, "should-respond", parse, labelled=True)

    def _read(self, source: str) -> list[Example]:
        examples = list(self.open_file(source).read(self.settings.skip_bad_rows))
        if unlabelled := sum(example.target is None for example in examples):
            log.warning(
                f"{unlabelled:,} of the {len(examples):,} rows in {Path(source).name} have no label. "
                "The judge decides what is right for them, so their score is agreement with the judge."
            )
        return examples

    def _generate(self, split: Split) -> list[Example]:
        options = self.options
        count = {
            "train": options.train_rows,
            "validation": options.validation_rows,
            "test": options.test_rows,
        }
        # An elizaOS prompt has no place to declare an alias.
        rows = generate_rows(split, count[split], self.settings.seed, options.open_calls, not self.template)
        return [self._example(f"{split}-{number}", row) for number, row in enumerate(rows, 1)]

    def _example(self, id: str, row: Mapping[str, Any]) -> Example:
        slices = {} if row.get("slice") in (None, "") else {"slice": str(row["slice"])}
        aliases, needs_label = self.options.action_aliases, self.settings.judge is None
        ids = {"scenario_id": scenario} if (scenario := scenario_of(row)) else {}
        if is_eliza_row(row):
            messages, action = eliza_row(row, aliases, needs_label)
            label = {"action": action} if len(messages) == len(row["messages"]) else {}
            source = {key: row[key] for key in ("label_source", "judged_by", "metadata") if key in row}
            row = {"messages": row["messages"], **label, **source, **slices}
        else:
            row = native_row(row, aliases, needs_label)
            messages, action = self._messages(row), row["action"]
            slices = slices or {"slice": "named" if Conversation.from_row(row).names_agent() else "unnamed"}
        slices = slices if action else slices | {"label": "model-labelled"}
        return Example(id, messages, action, row, slices, group_ids=ids)

    def _messages(self, row: Mapping[str, Any]) -> list[Message]:
        return build_messages(
            row["agent"],
            row["history"],
            row.get("aliases") or (),
            open_calls=self.options.open_calls,
            placeholders=self.options.placeholders,
            history_words=self.options.history_words,
            cues=self.options.cues,
            template=self.template,
        )

    def _action(self, reply: str) -> str:
        return read_action(reply, self.options.action_aliases) or INVALID


def _taught_action(example: Example) -> str:
    if example.target is None:
        raise InputError(
            f"The row {example.id} has no label to learn from. Label the file first, with "
            "`tunewright data label FILE --task should-respond`."
        )
    return str(example.target)


def _show_to_judge(row: Mapping[str, Any]) -> str:
    if is_eliza_row(row):
        return "\n\n".join(message["content"] for message in eliza_prompt(row))
    return show_to_judge(read_conversation(row))


def _answer(action: str) -> Message:
    return {"role": "assistant", "content": write_reply(action)}


def _conversation(example: Example) -> Conversation | None:
    if "history" in example.row:
        return Conversation.from_row(example.row)
    last = example.row["messages"][-1]
    named = read_fields(last["content"]).get("name") if last["role"] == "assistant" else None
    return find_conversation(example.messages[-1]["content"], named)


class JudgeLabels:
    """Asks the judge about a conversation when it is first graded, so that unused rows cost nothing.

    The judge sees the conversation and the task's rules, and never the model's prompt or reply. Every prompt
    and every model is therefore graded against the same label.
    """

    def __init__(self, labelling: Labelling, context: Context) -> None:
        self.labelling = labelling
        self.context = context
        self._labels: dict[str, str] = {}
        self._asking: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def label(self, row: Mapping[str, Any]) -> str:
        """The action that the judge finds right. Raises Ungraded if it gives none."""
        shown = self.labelling.show(row)
        async with self._asking[shown]:
            if shown not in self._labels:
                self._labels[shown], _ = await self.labelling.ask(self.context.judge(), shown)
        return self._labels[shown]
