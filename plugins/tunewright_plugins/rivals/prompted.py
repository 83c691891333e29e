"""The rival `prompted`: the base model, told the job and shown a few examples."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import NonNegativeInt

from tunewright import ChatModel, Choices, Context, Message, Options, derive_seed
from tunewright.chat.constraints import constraint_instructions
from tunewright.chat.encoder import message_text
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatRequest, Completion
from tunewright.evaluate import TrainingData
from tunewright.evaluate.rival import reply_message

MOST_TOKENS = 2000  # of instructions and examples, which a local backend reads once
BYTES_IN_A_TOKEN = 3  # a cautious guess, for a model whose tokenizer is on a server


class PromptedOptions(Options):
    shots: NonNegativeInt = 16
    """The most training rows to show as examples. They take turns among the labels."""


class Prompted:
    def __init__(self, options: PromptedOptions, context: Context) -> None:
        self.options = options
        self.context = context

    def fit(self, training: TrainingData) -> ChatModel | None:
        if not (training.shots or training.labels):
            training.require_rows()
        if not (training.shots or training.labels or training.examples):
            return None
        name = self.context.backend().default_model() if self.context.is_encoder() else None
        model, instructions = self.context.load_model(name), _instructions(training)
        template = model.template if isinstance(model, LocalModel) else None

        def size(text: str) -> int:
            return len(template.encode(text)) if template else len(text.encode()) // BYTES_IN_A_TOKEN

        room = min(MOST_TOKENS, template.context_length // 2 if template else MOST_TOKENS)
        if size(instructions) > room:  # too many labels to list; the constraint still holds
            instructions = _instructions(TrainingData())
        room -= size(instructions)
        shown = []
        for shot in self._shots(training):
            if (cost := sum(size(message_text(message)) + 5 for message in shot)) <= room:
                room -= cost
                shown += shot
        return FewShot(model, instructions, shown)

    def _shots(self, training: TrainingData) -> list[list[Message]]:
        talks = [shot.messages for shot in training.shots]
        if not talks:
            draw, seen = random.Random(derive_seed(self.context.settings.seed, "shots")), Counter[str]()
            turns = []
            for example, reply in draw.sample(training.examples, len(training.examples)):
                seen[reply] += 1
                turns.append((seen[reply], example, reply))
            chosen = sorted(turns, key=lambda turn: turn[0])[: self.options.shots]
            draw.shuffle(chosen)
            talks = [[*e.messages, reply_message(reply)] for _, e, reply in chosen]
        return [[message for message in talk if message["role"] != "system"] for talk in talks]


def _instructions(training: TrainingData) -> str:
    if constraint := Choices(training.labels) if training.labels else training.constraint:
        return constraint_instructions(constraint)
    return "Reply to each message in the same way and form as to the ones before it."


@dataclass
class FewShot:
    """A model whose every conversation opens with the instructions and the examples."""

    model: ChatModel
    instructions: str
    shots: Sequence[Message]
    name: str = "prompted"

    def add_adapter(self, name: str, source: str) -> None:
        self.model.add_adapter(name, source)

    async def complete(self, request: ChatRequest) -> Completion:
        own = [str(message["content"]) for message in request.messages[:1] if message["role"] == "system"]
        opening = {"role": "system", "content": "\n\n".join([*own, self.instructions])}
        messages = [opening, *self.shots, *request.messages[len(own) :]]
        return await self.model.complete(replace(request, messages=messages))
