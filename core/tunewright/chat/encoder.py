"""The encoder student, spoken to in messages: it answers a chat with a label and its probabilities."""

import asyncio
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.checks import check_base, check_fit
from tunewright.adapters.store import load_adapter
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Message, Turn
from tunewright.base.errors import InputError
from tunewright.chat.batcher import SETTLE
from tunewright.chat.chat import SYSTEM_ROLES
from tunewright.chat.constraints import Choices, Constraint
from tunewright.chat.model import ChatRequest, Completion, ContextFull
from tunewright.chat.openai import normalize
from tunewright.compute.encoder import EncoderPolicy
from tunewright.records.adapter import Head

MOST_CHARACTERS = 100_000  # of one input. The encoder reads all of it, so this bounds a request's work.


@dataclass(frozen=True)
class Reading:
    """What an encoder makes of some texts. Each array has a row for each text."""

    head: Head
    logits: Floats  # a column for each of `head.labels`
    vectors: Floats  # of length 1

    @property
    def probabilities(self) -> Floats:
        """With the shape `labels` each label has its own, and otherwise a row's sum to 1."""
        return probabilities(self.head, self.logits)


class EncoderModel:
    """A `ChatModel` over an encoder. Without an adapter, it picks the label whose name is nearest."""

    def __init__(self, name: str, policy: EncoderPolicy) -> None:
        self.name = name
        self.policy = policy
        self.heads: dict[str | None, Head] = {}  # by adapter. The base model takes the latest one's labels.
        self.executor: Executor | None = None  # a server sets this, to keep answering while it computes
        self._writers: dict[str | None, Callable[[Any], str]] = {}
        self._trained: dict[str | None, Floats | None] = {}  # the vectors of each adapter's training rows
        self._names: dict[tuple[str, ...], Floats] = {}
        self._waiting: list[tuple[ChatRequest, str, asyncio.Future[Completion]]] = []
        self._pump: asyncio.Task[None] | None = None

    def add_adapter(self, name: str, source: str) -> None:
        """Load the adapter at `source`, check that it fits this model, and offer it under `name`."""
        self.attach(name, load_adapter(source), source)

    def attach(
        self, name: str, adapter: Adapter, source: str, write: Callable[[Any], str] = json.dumps
    ) -> None:
        """As `add_adapter`, for an adapter that has been read. `write` words several labels or a score."""
        check_base(adapter, self.name, source)
        check_fit(adapter, self.policy.linear_shapes(), source)
        if not adapter.record.head:
            raise InputError(f"The adapter {source} has no head, so it cannot answer. Train one anew.")
        self.policy.add_adapter(name, adapter)
        self._trained[name] = adapter.vectors
        self.heads[name] = self.heads[None] = adapter.record.head
        self._writers[name] = self._writers[None] = write

    def vectors(self, texts: Sequence[str], adapter: str | None = None) -> Floats:
        """Each text's vector, of length 1."""
        return self.policy.read(self.policy.tokenize(texts), adapter)[1]

    def read(self, texts: Sequence[str], adapter: str | None, choices: Constraint | None = None) -> Reading:
        """Read one or more texts, as `prompt_text` writes them. The base model may be given its `choices`."""
        logits, vectors = self.policy.read(self.policy.tokenize(texts), adapter)
        if adapter is not None:
            return Reading(self.heads[adapter], logits, vectors)
        head = Head(labels=list(choices.labels)) if isinstance(choices, Choices) else self.heads.get(None)
        if head is None:
            raise InputError(f"'{self.name}' is an encoder, which can only pick among labels. Give it some.")
        if (key := tuple(head.labels)) not in self._names:
            self._names[key] = self.vectors(list(map(label_words, key)))
        logits = head.scale * vectors @ self._names[key].T
        if head.shape == "labels":
            logits -= logits.max(1, keepdims=True) - 1
        return Reading(head, logits, vectors)

    @property
    def in_flight(self) -> int:
        return len(self._waiting)

    async def complete(self, request: ChatRequest) -> Completion:
        """Answer one chat. Concurrent calls share a batch."""
        text = checked_text(request.messages)
        if request.adapter is not None:
            _allowed(self.heads[request.adapter], request.constraint)
        answer: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, text, answer))
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._answer_waiting())
        return await answer

    async def _answer_waiting(self) -> None:
        while self._waiting:
            for _ in range(SETTLE):
                await asyncio.sleep(0)
            waiting, self._waiting, batches = self._waiting, [], defaultdict(list)
            for request, text, answer in waiting:
                batches[request.adapter, request.constraint].append((text, answer))
            for (adapter, constraint), batch in batches.items():
                asked = [text for text, _ in batch], adapter, constraint
                try:
                    if self.executor:
                        replies = await asyncio.wrap_future(self.executor.submit(self._replies, *asked))
                    else:
                        replies = self._replies(*asked)
                    for (_, answer), reply in zip(batch, replies, strict=True):
                        if not answer.done():  # its caller may have left
                            answer.set_result(reply)
                except Exception as error:
                    for answer in (answer for _, answer in batch if not answer.done()):
                        answer.set_exception(error)

    def _replies(self, texts: list[str], adapter: str | None, choices: Constraint | None) -> list[Completion]:
        reading = self.read(texts, adapter, choices)
        head, replies = reading.head, []
        logits = np.where(_allowed(head, choices), reading.logits, -np.inf)
        trained, nearness = self._trained.get(adapter), [None] * len(texts)
        if trained is not None and head.usual_distance:
            nearness = familiarity(distances(reading.vectors, trained), head.usual_distance).tolist()
        for row, near in zip(probabilities(head, logits), nearness, strict=True):
            value, confidence = decide(head, row)
            text = value if head.shape == "label" else self._writers[adapter](value)
            turn = Turn([], [0], [math.log(max(confidence * (near or 1), 1e-300))], text)
            shares = dict(zip(head.labels, row.tolist(), strict=True))
            message = {"role": "assistant", "content": text}
            replies.append(Completion(message, "stop", turn, probabilities=shares, familiarity=near))
        return replies


def _allowed(head: Head, constraint: Constraint | None) -> list[bool]:
    """Which of the head's labels a constraint leaves. Other shapes keep to their own form anyway."""
    if constraint is None or head.shape != "label":
        return [True] * len(head.labels)
    choices = set(constraint.labels if isinstance(constraint, Choices) else ())
    if choices.isdisjoint(head.labels):
        raise InputError(f"An encoder answers only with its own labels, and none of them is {constraint}.")
    return [label in choices for label in head.labels]


def probabilities(head: Head, logits: Floats) -> Floats:
    """The probabilities that a head's logits stand for."""
    if head.shape == "labels":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def decide(head: Head, shares: Floats) -> tuple[Any, float]:
    """The label, labels or score that one text's probabilities stand for, and its probability."""
    if head.shape == "labels":
        chosen = [label for label, share in zip(head.labels, shares, strict=True) if share > 0.5]
        return chosen, float(np.maximum(shares, 1 - shares).prod())
    if head.shape == "label":
        return head.labels[shares.argmax()], float(shares.max())
    median = int(np.searchsorted(shares.cumsum(), 0.5))  # it has the least absolute error
    points = np.array(head.labels, float)
    return float(shares @ points if head.interpolates else points[median]), float(shares[median])


def distances(vectors: Floats, trained: Floats) -> Floats:
    """The cosine distance from each vector to the nearest training row's."""
    # A matrix product wakes BLAS's threads, which then spin on the cores that the next request needs.
    products = np.einsum("ik,jk->ij", vectors, trained) if len(vectors) == 1 else vectors @ trained.T
    return np.asarray(1 - products.max(1))


def familiarity(distance: Floats, usual: float) -> Floats:
    """The factor of the confidence: 1 up to the usual distance, and falling towards 0 beyond it."""
    return np.asarray((usual / np.maximum(distance, usual)) ** 2)


def label_words(label: str) -> str:
    """A label's name as words: `card_arrival` and `CardArrival` are `card arrival`."""
    return re.sub(r"[_\-./]+|(?<=[a-z])(?=[A-Z])", " ", label).lower()


def message_text(message: Message) -> str:
    calls = [json.dumps(call.get("function", call), default=str) for call in message.get("tool_calls") or ()]
    content = message.get("content") or ""
    return "\n".join([content if isinstance(content, str) else normalize(message)["content"], *calls]).strip()


def prompt_text(messages: Sequence[Message]) -> str:
    """What a conversation asks, without its system prompt."""
    return "\n".join(message_text(message) for message in messages if message["role"] not in SYSTEM_ROLES)


def checked_text(messages: Sequence[Message]) -> str:
    """As `prompt_text`. Raises ContextFull."""
    if len(text := prompt_text(messages)) > MOST_CHARACTERS:
        raise ContextFull(f"the prompt has over {MOST_CHARACTERS:,} characters; shorten it")
    return text
