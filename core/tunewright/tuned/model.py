"""One adapter on its base model: how it is asked, what it replies, and whether that can be relied on."""

import json
import logging
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tunewright.adapters.checks import check_base
from tunewright.adapters.store import TRAINED_KEYS, find_adapter, load_adapter
from tunewright.base.episodes import Episode, Example, Message, Split
from tunewright.base.errors import InputError, TunewrightError, Ungraded
from tunewright.base.moves import enclosing_run
from tunewright.base.options import parse_options
from tunewright.base.process import map_bounded
from tunewright.base.related import related_keys
from tunewright.base.settings import Settings
from tunewright.base.terminal import quietly
from tunewright.chat.chat import system_texts, with_system_prompt
from tunewright.chat.constraints import (
    Choices,
    Constraint,
    ConstraintSetting,
    JsonSchema,
    ToolCalls,
    read_constraint,
)
from tunewright.chat.encoder import EncoderModel, Reading, checked_text, prompt_text
from tunewright.chat.guides import Guides
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatModel, ChatRequest, Completion, Sampling
from tunewright.chat.quotes import quoted_text
from tunewright.compute.policy import Event, Request
from tunewright.data.cells import cell, cell_text
from tunewright.data.rows import BadRow, Fields, check_characters
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.host.shapes import stored_shape
from tunewright.play.json_values import read_json
from tunewright.play.shape import Shape
from tunewright.play.task import Task
from tunewright.records.adapter import AdapterRecord
from tunewright.records.run import RunRecord
from tunewright.records.split import read_split
from tunewright.tuned.calibration import accepts, has_known_form, tempered, valid_threshold
from tunewright.tuned.interface import has_fixed_prompt, obeyed, posed_chat
from tunewright.tuned.rows import RowReader
from tunewright.tuned.settings import trained_settings

log = logging.getLogger(__name__)

CONCURRENCY, ENCODED_AT_ONCE = 64, 256
MAX_TOKENS = 512


@dataclass(frozen=True)
class Prediction:
    """An adapter's answer to one input."""

    text: str | None
    """The reply, or None if there is none."""
    value: Any = None
    """What the reply means: the label, the parsed JSON, the tool calls, or else the text."""
    confidence: float | None = None
    """The probability of the reply under the adapter's constraint, times any `familiarity`."""
    accepted: bool | None = None
    """Whether the reply can be relied on. None without a threshold, and where that was not measured."""
    error: str | None = None
    """Why there is no reply, or no whole one."""
    message: Message | None = None
    """The reply as a chat message."""
    probabilities: dict[str, float] | None = None
    """For a label, each one's probability, the likeliest first. 30 validation rows calibrate them."""
    familiarity: float | None = None
    """From an encoder: 1 for an input like its training rows, and near 0 for one that is far from all."""


class TunedModel:
    """An adapter with its base model. It is asked as in training, but for what the context's settings change.

    Without a source it is the base model. On a backend that is a server, the source is a name there.
    """

    def __init__(self, source: str | None, context: Context) -> None:
        settings = context.settings
        self.context, self.source = context, source and settings.locate(source)
        self.adapter = load_adapter(self.source) if self.source and context.backend().local else None
        self.record = record = self.adapter.record if self.adapter else AdapterRecord()
        self.slot: str | None = None  # the name under which the loaded model holds the adapter
        self._readers: dict[frozenset[str], RowReader] = {}
        if record.base_model and record.base_revision:
            context.revisions.setdefault(record.base_model, record.base_revision)

        self.on_own_task = (
            not (record.task and settings.task) or settings.locate_in_file(settings.task) == record.task
        )
        self.system_prompt = settings.system_prompt or record.system_prompt
        self.has_own_prompt = self.system_prompt == record.system_prompt
        self._own_constraint = own = read_constraint(record.constraint)
        asked = read_constraint(settings.constraint, settings.locate)
        self.constraint: ConstraintSetting = own if self.on_own_task else "auto"
        self.constraint = self.constraint if asked == "auto" else self.own_if_equal(asked)
        if not (self.has_own_prompt or record.is_empty):
            log.warning(
                f"{source} gets the system prompt that you gave, not the one that it was trained with."
            )
        if asked != "auto" and own not in ("auto", self.constraint):
            log.warning(f"{source} answers under --constraint, not as it was trained to.")

    @classmethod
    def open(
        cls, source: str | Path | None, context: Context | None = None, *, registry: Registry | None = None
    ) -> "TunedModel":
        """Read the adapter, once for each context, and check that it was made for the context's base model.

        Without a context it gets one with the settings of its training, which a `with` block closes.
        """
        name = None if source is None else str(source)
        if context is None:
            values = trained_settings(name, {}) if name else {}
            return cls(name, Context(parse_options(Settings, values, str(name)), registry))
        key = ("tuned", context.settings.locate(name) if name else "")
        return context.shared(key, lambda: cls(name, context).checked())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.context.close()

    def checked(self) -> Self:
        """Refuse an adapter that was made for another base model. No weights are loaded."""
        if self.adapter:
            check_base(self.adapter, self.context.pinned_model(), str(self.source))
        return self

    def load(self, slot: str = "tuned") -> ChatModel:
        """Load the base model, and offer the adapter on it under the name `slot`."""
        self.model = model = self.context.load_model()
        if self.source and slot != self.slot:
            if self.adapter and isinstance(model, EncoderModel):
                shape = self.record.shape and stored_shape(self.context, self.record.shape, {})
                model.attach(slot, self.adapter, self.source, shape.write if shape else json.dumps)
            elif self.adapter and isinstance(model, LocalModel):
                model.attach(slot, self.adapter, self.source)
            else:
                model.add_adapter(slot, self.source)
            self.slot = slot
        return model

    # The task

    def job(self, **changes: Any) -> Job:
        """The job that it was trained on, with these settings changed. On another task, it is that one's."""
        trained: dict[str, Any] = {}
        if self.source and self.record.task and self.on_own_task:
            trained = trained_settings(self.source, {})
        return Job(self.context.with_settings(**(trained | changes)))

    def examples(self, split: Split, limit: int | None = None) -> list[Example]:
        """Examples of its task, or none where that task or its data is not on this machine."""
        try:
            return self.job().examples(split, limit)
        except (TunewrightError, OSError) as error:
            log.debug(f"The task of {self.source} is not at hand: {error}")
            return []

    @cached_property
    def task(self) -> Task | None:
        """The task that poses its requests and reads its replies, or None if there is none here."""
        settings = self.context.settings
        if not (settings.task or settings.data or self.record.task):
            return None
        try:
            return (Job(self.context) if settings.task or settings.data else self.job()).task
        except TunewrightError as error:
            log.warning(
                f"The task of {self.source} did not load, so texts pass to and fro as they are: {error}"
            )
            return None

    @cached_property
    def shape(self) -> Shape | None:
        """The shape of its answers, with its calibration's tolerance and its training's database."""
        if not (self.record.shape and self.on_own_task):
            return None
        options = dict(self.record.calibration.shape_options) if self.record.calibration else {}
        if (database := self.record.settings.get("options", {}).get("database")) and Path(database).is_file():
            options["database"] = database
        return stored_shape(self.context, self.record.shape, options)

    @cached_property
    def trained_on(self) -> frozenset[str]:
        """For `is_related`, the keys of its training rows. It is empty if the adapter does not list them."""
        if not (self.adapter and self.source):
            return frozenset()
        keys = self.adapter.trained_keys or self.adapter.trained_rows
        if (
            not (keys and self.record.settings.get("data"))
            or (find_adapter(self.source) / TRAINED_KEYS).exists()
        ):
            return keys
        with quietly():  # an older adapter lists only its prompts, and the rows tell their relatives
            return keys | related_keys(list(filter(self.adapter.has_seen, self.examples("train"))))

    @property
    def chosen_on(self) -> frozenset[str]:
        """For `is_related`, the keys of the validation rows, if those chose its checkpoint or its prompt."""
        return self._chosen_on or frozenset()

    @property
    def knows_its_rows(self) -> bool:
        """Whether `trained_on` and `chosen_on` are whole. An export or a foreign adapter lists no rows."""
        return bool(self.trained_on) and not self.record.has_unlisted_rows and self._chosen_on is not None

    @cached_property
    def _chosen_on(self) -> frozenset[str] | None:
        if not (self.adapter and self.source):
            return frozenset()
        run = enclosing_run(folder := find_adapter(self.source))
        record = RunRecord.find(run) if run else None
        stages = [spec.model_dump() for spec in record.config.stages] if record else [self.record.train]
        chose = any(stage.get("validate_every") or stage.get("kind") == "optimize-prompt" for stage in stages)
        if not (chose or self.record.selected):
            return frozenset()
        with quietly():
            rows = self.examples("validation")  # only the rows themselves tell their relatives
        split = read_split(run or folder)
        if not (rows or split):
            return None
        sides = split.sides if split else {}
        return related_keys(rows).union(key for key, side in sides.items() if side == "validation")

    # Requests

    def pose(self, item: Any, reader: RowReader | None = None) -> Example:
        """A text, a list of chat messages or a row as its task's example. Raises BadRow or InputError."""
        example = self._pose(item, reader)
        own = self.record.tools if self.on_own_task else None
        return replace(example, tools=own) if own and not example.tools else example

    def _pose(self, item: Any, reader: RowReader | None) -> Example:
        if isinstance(item, str) and item.strip():
            check_characters(item)
            return self.task.ask(item) if self.task else Example("typed", [{"role": "user", "content": item}])
        if not (isinstance(item, Mapping | list) and item):
            raise BadRow(None, f"there is no text to answer, but {item!r}", "")
        row = (
            item
            if isinstance(item, Fields)
            else Fields({"messages": item} if isinstance(item, list) else item)
        )
        if reader is None and (reader := self._readers.get(frozenset(row))) is None:
            reader = self._readers[frozenset(row)] = RowReader(self.record, self.task, "The row", [row])
        if isinstance(asked := reader(row), Example):
            return asked
        if len(asked.prompt) == 1 and not asked.tools and not reader.reads_chats:
            example = self.pose(asked.prompt[0]["content"])
            return replace(example, row=example.row or row)
        return replace(self.pose_chat(asked.prompt, asked.tools), row=row)

    def pose_chat(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()) -> Example:
        """A client's conversation as its task's example. Raises InputError."""
        task = self.task if self.record.posed_by_task else None
        return Example("chat", posed_chat(task, messages) if task else messages, tools=tools)

    def messages(self, example: Example) -> list[Message]:
        """What the model reads: the example's messages, under the adapter's system prompt."""
        if not system_texts(example.messages):
            return with_system_prompt(example.messages, self.system_prompt)
        return with_system_prompt(example.messages, self.prompt_for([example]), self.fixed_prompt)

    @cached_property
    def fixed_prompt(self) -> bool:
        """Whether a request's own system messages are dropped. Where the record is silent, its rows tell."""
        fixed = self._rows_had_one_prompt if (told := self.record.fixed_system_prompt) is None else told
        return self.on_own_task and (self.record.system_prompt is not None if fixed is None else fixed)

    @cached_property
    def _rows_had_one_prompt(self) -> bool | None:
        """None where the record says so itself, or the rows are not at hand."""
        if self.record.fixed_system_prompt is not None or not (self.record.task and self.on_own_task):
            return None
        with quietly():
            rows = self.examples("train") + self.examples("test")
        return has_fixed_prompt(rows, self.record.settings.get("system_prompt")) if rows else None

    def prompt_for(self, examples: Sequence[Example], training: bool = False) -> str | None:
        """The system prompt that replaces the examples' own. None leaves them as they are.

        Examples keep another one where they teach it, or where the adapter has no fixed one.
        """
        replaces = self.context.settings.system_prompt or self.record.settings.get("system_prompt")
        if replaces or (not training and self.fixed_prompt):
            return self.system_prompt
        theirs = {text for example in examples for text in system_texts(example.messages[:1])}
        return self.system_prompt if theirs <= {self.system_prompt} else None

    def own_if_equal(self, asked: Constraint | None) -> Constraint | None:
        """The adapter's own schema in place of one that differs only in order and in our `x-` keywords."""
        own = self._own_constraint
        if (
            isinstance(own, JsonSchema)
            and isinstance(asked, JsonSchema)
            and own.standard() == asked.standard()
        ):
            return own
        return asked

    @cached_property
    def reply_constraint(self) -> Constraint | None:
        """The constraint on its answers to requests. A task's own may need data, so it does not count."""
        constraint = obeyed(self.constraint, self.context)
        return None if constraint == "auto" else constraint

    def constraint_for(self, example: Example) -> Constraint | None:
        """With tools, only a constraint on calls holds. Any other would leave no way to make one."""
        if isinstance(own := self.reply_constraint, ToolCalls):
            return own.of(example.tools)
        return None if example.tools else own

    # The guarantee

    @property
    def is_as_trained(self) -> bool:
        """Whether the settings leave its task, system prompt, constraint and template as they were."""
        arguments = self.context.settings.template_overrides().items()
        same_template = arguments <= self.record.template_arguments.items()
        same_task = self.on_own_task and not (self.record.posed_by_task and self.task is None)
        return same_task and self.has_own_prompt and self.constraint == self._own_constraint and same_template

    @cached_property
    def threshold(self) -> float | None:
        """The confidence from which its replies are accepted, or None. Read it after `load`."""
        if not (self.adapter and self.record.calibration):
            return None
        # A template file in the adapter's folder takes the place of the recorded one.
        template = self.record.chat_template
        if not self.is_as_trained or (template and template != self.guides.template.source):
            log.warning(
                f"The threshold of {self.source} holds only for its own task, prompt, template and "
                "constraint, so it is not used."
            )
            return None
        return valid_threshold(self.adapter, self.context, str(self.source))

    def is_own_job(self, example: Example, constraint: ConstraintSetting, stop: Sequence[str] = ()) -> bool:
        """Whether a request has its constraint, and the system prompt, tools and turns of its calibration."""
        used = None if constraint == "auto" else constraint
        used = used.of(example.tools) if isinstance(used, ToolCalls) else used
        known = has_known_form(example, self.record, any_prompt=self._rows_had_one_prompt is False)
        return used == self.constraint_for(example) and not stop and known

    def threshold_for(
        self,
        example: Example,
        constraint: ConstraintSetting,
        temperature: float = 0,
        stop: Sequence[str] = (),
    ) -> float | None:
        """The threshold, if it was measured on requests like this one. It was on greedy replies alone."""
        holds = self.threshold is not None and not temperature and self.is_own_job(example, constraint, stop)
        return self.threshold if holds else None

    def verdict(self, episode: Episode, sampling: Sampling) -> tuple[float | None, bool | None]:
        """The confidence of an episode that is one reply, and whether that is accepted."""
        if len(episode.turns) != 1 or not episode.turns[0].logprobs:
            return None, None
        confidence = math.exp(sum(episode.turns[0].logprobs))
        threshold = self.threshold_for(episode.example, sampling.constraint, sampling.temperature)
        return confidence, accepts(threshold, confidence, not episode.truncated)

    # Replies

    def answer(self, examples: Sequence[Example], max_tokens: int | None = None) -> list[Prediction]:
        """Each example's greedy reply. One that fails has an `error`. Call it after `load`."""
        sampling = Sampling(max_tokens or max(MAX_TOKENS, self.record.max_tokens or 0))
        at_once = ENCODED_AT_ONCE if self.record.head else CONCURRENCY
        return self.context.wait(map_bounded(lambda each: self._answer(each, sampling), examples, at_once))

    def predict(
        self, items: Sequence[Any], max_tokens: int | None = None, reader: RowReader | None = None
    ) -> list[Prediction]:
        """Pose each item and answer it. One that cannot be posed has an `error`, and stops no other."""
        posed: list[Example | Prediction] = []
        for item in items:
            try:
                posed.append(self.pose(item, reader))
            except (BadRow, InputError) as error:
                posed.append(self.failure(str(error).strip()))
        answers = iter(self.answer([each for each in posed if isinstance(each, Example)], max_tokens))
        return [next(answers) if isinstance(each, Example) else each for each in posed]

    def read(self, examples: Sequence[Example]) -> Reading:
        """An encoder's logits, probabilities and vectors for one or more examples. Call it after `load`."""
        assert isinstance(self.model, EncoderModel)
        return self.model.read([prompt_text(example.messages) for example in examples], self.slot)

    def token_request(self, example: Example, sampling: Sampling) -> tuple[Request, str]:
        """The example as a request for `stream`, and its prompt as text. Raises ContextFull."""
        return self._local.token_request(self._request(example, sampling))

    def count_tokens(self, example: Example) -> int:
        """The length of the example's prompt. Raises ContextFull."""
        if isinstance(self.model, EncoderModel):
            return len(self.model.policy.tokenize([checked_text(example.messages)])[0])
        return len(self.token_request(example, Sampling())[0].prompt)

    def stream(self, request: Request, constraint: Constraint | None) -> AsyncGenerator[Event, None]:
        """The reply's tokens as they come. Closing the generator frees its place in the batch."""
        return self._local.stream(request, constraint)

    @property
    def guides(self) -> Guides:
        """The constraints' guides on the loaded model, with the template that it was trained with."""
        return self._local.guides_for(self.slot)

    @property
    def _local(self) -> LocalModel:
        assert isinstance(self.model, LocalModel)
        return self.model

    def _request(
        self, example: Example, sampling: Sampling, constraint: Constraint | None = None
    ) -> ChatRequest:
        return ChatRequest(
            self.messages(example),
            sampling,
            0,
            self.slot,
            example.tools,
            constraint=constraint,
            probabilities=isinstance(constraint, Choices),
        )

    def failure(self, error: str) -> Prediction:
        """The prediction for an input that gets no reply."""
        return Prediction(None, accepted=accepts(self.threshold, 0, False), error=error)

    async def _answer(self, example: Example, sampling: Sampling) -> Prediction:
        constraint = self.constraint_for(example)
        try:
            return await self.reply(example, sampling, constraint)
        except (Ungraded, InputError) as error:
            return self.failure(str(error))

    async def reply(self, example: Example, sampling: Sampling, constraint: Constraint | None) -> Prediction:
        """One example's greedy reply under this constraint. Raises Ungraded or InputError."""
        reply = await self.model.complete(self._request(example, sampling, constraint))
        if self.record.head and self.record.head.shape == "score" and isinstance(constraint, Choices):
            reply = self._as_spelled(reply, constraint.labels)
        text, whole = str(reply.message.get("content") or ""), reply.finish == "stop"
        accepted = accepts(self.threshold_for(example, constraint), reply.confidence, whole)
        cut = None if whole else f"the reply was cut off after {reply.length} tokens; raise --max-tokens"
        value = reply.message.get("tool_calls") or self._value(text, example)
        shares = reply.probabilities if isinstance(constraint, Choices) else None
        shares = tempered(shares, self.record.temperature) if shares else None
        return Prediction(
            text, value, reply.confidence, accepted, cut, reply.message, shares, reply.familiarity
        )

    def _as_spelled(self, reply: Completion, grades: Sequence[str]) -> Completion:
        """An encoder's score and probabilities, with each grade as the training rows spell it."""
        assert self.shape is not None
        spelled, text = {self.shape.value(grade): grade for grade in grades}, reply.message["content"]
        shares = {spelled.get(float(point), point): p for point, p in (reply.probabilities or {}).items()}
        message = {**reply.message, "content": spelled.get(self.shape.value(text), text)}
        return replace(reply, message=message, probabilities=shares)

    def _value(self, text: str, example: Example) -> Any:
        shape = self.shape if self.constraint == self._own_constraint else None
        if shape:
            cells = _input_cells(example, (self.record.inputs or {}).get("inputs", ()))
            value = shape.row_value(text, cells) if cells else shape.value(text, _as_given(example))
            if value is not None:
                return value
        if self.task and (value := self.task.reply_value(text)) is not None:
            return value
        with suppress(ValueError):
            if not isinstance(self.constraint, Choices) and isinstance(value := read_json(text), dict | list):
                return value
        return text


def _input_cells(example: Example, columns: Sequence[str]) -> dict[str, str]:
    """The texts that a prompt was made of, if it has several columns."""
    if len(columns) < 2:
        return {}
    return {name: text for name in columns if isinstance(text := cell(example.row, name), str)}


def _as_given(example: Example) -> str:
    """The input as its cell has it, for offsets. The prompt's accents may have been composed."""
    prompt, cells = quoted_text(example.messages), example.row.values()
    return next((each for each in cells if isinstance(each, str) and cell_text(each) == prompt), prompt)
