"""What a rival is: another way to do the job, which learns from the same rows as the adapter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tunewright.base.episodes import Demonstration, Example, Message
from tunewright.base.errors import InputError
from tunewright.chat.calls import read_calls, tool_call
from tunewright.chat.constraints import Constraint
from tunewright.chat.encoder import prompt_text
from tunewright.chat.model import ChatModel, ChatRequest, Completion
from tunewright.play.shape import Shape
from tunewright.play.task import Task


@dataclass(frozen=True)
class TrainingData:
    """What a rival may learn from. It holds no test row."""

    examples: Sequence[tuple[Example, str]] = ()  # the adapter's training examples, each with its reply
    validation: Sequence[tuple[Example, str]] = ()  # others, on which to choose settings
    labels: Sequence[str] = ()  # the possible replies, where they are a set of labels
    constraint: Constraint | None = None
    shots: Sequence[Demonstration] = ()  # worked examples that the task gives
    shape: Shape | None = None  # of the replies. It reads them with `value`, and writes them with `write`.
    missing: str | None = None  # why the training rows are not here, if there should be some

    def require_rows(self) -> None:
        """Raise InputError if there were training rows and they could not be found."""
        if self.missing:
            raise InputError(f"{self.missing} Name them with --train-data FILE")


class Rival(Protocol):
    """A plugin that sees the training rows and answers the test rows. The task grades it like any model."""

    def fit(self, training: TrainingData) -> ChatModel | None:
        """A model that gives the rival's answers, or None if the rival does not suit this job.

        If the model has `suspects`, pairs of a training example and a likelier reply, the report lists them.
        """


class TextClassifier(ABC):
    """The base of a rival's model that maps a prompt's text to a reply."""

    name = "rival"

    @abstractmethod
    def predict(self, text: str) -> str:
        """The reply to a prompt, given as `prompt_text` writes it."""

    def add_adapter(self, name: str, source: str) -> None:
        """A rival takes no adapter."""
        raise InputError("A rival takes no adapter.")

    async def complete(self, request: ChatRequest) -> Completion:
        """Answer with `predict`."""
        return Completion(reply_message(self.predict(prompt_text(request.messages))), "stop")


def reply_message(reply: str) -> Message:
    """A reply as a message. One that lists calls, as a target does, makes them."""
    if calls := read_calls(reply):
        entries = [tool_call(*call, f"call_{index}") for index, call in enumerate(calls)]
        return {"role": "assistant", "content": None, "tool_calls": entries}
    return {"role": "assistant", "content": reply}


def answered(task: Task, examples: Iterable[Example]) -> list[tuple[Example, str]]:
    """The examples that have a target and are answered in one reply of text, each with that reply."""
    if (shape := task.shape) and shape.name == "calls":
        return [(e, shape.target_text(e.target)) for e in examples if e.target is not None]
    pairs = []
    for example in examples:
        shown = task.demonstration(example) if example.target is not None and example.messages else None
        if (
            shown
            and len(shown.messages) == len(example.messages) + 1
            and "tool_calls" not in shown.messages[-1]
        ):
            pairs.append((example, str(shown.messages[-1].get("content") or "")))
    return pairs
