"""The requests that a local backend is answering."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from tunewright.base.episodes import Finish
from tunewright.base.errors import InputError, RunError, suggest
from tunewright.compute.masks import Mask
from tunewright.compute.policy import Event, Request

LAST_DRAW = 1 - 1e-6


@dataclass(eq=False)
class Generation:
    """A request and the tokens sampled for it so far."""

    id: int
    request: Request
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    _draws: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def tail(self, count: int) -> list[int]:
        """The last tokens of the prompt and the reply together."""
        return [*self.request.prompt[-count:], *self.tokens[-count:]][-count:] if count else []

    @property
    def mask(self) -> Mask | None:
        """The tokens that may come next, or None if all may."""
        return self.request.guide.mask() if self.request.guide else None

    def draw(self) -> float:
        """The next token's random number. It stays below 1 after rounding, to land on a possible token."""
        if len(self._draws) <= len(self.tokens):
            self._draws += self.random.random(len(self.tokens) + 32).clip(max=LAST_DRAW).tolist()
        return self._draws[len(self.tokens)]

    def extend(self, token: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> Event:
        """Add a sampled token, and return its event."""
        if not math.isfinite(logprob):
            raise RunError("The model's output is not finite. Lower --lr, or set backend.dtype=float32.")
        self.tokens.append(token)
        request, mask = self.request, None
        full = len(self.tokens) >= request.max_tokens
        if request.guide is not None:
            mask = request.guide.mask()
            full = not request.guide.advance(token) or full
            top = [(other, value) for other, value in top if math.isfinite(value)]
        finish: Finish | None = "stop" if token in request.stop_tokens else "length" if full else None
        return Event(self.id, token, logprob, finish, top, mask)


class RequestTable:
    """The unfinished sampling requests of a policy, oldest first.

    `adapters` holds the adapter names that a request may ask for.
    """

    def __init__(self, adapters: Collection[str | None]) -> None:
        self.adapters = adapters
        self.running: dict[int, Generation] = {}
        self._ids = itertools.count()

    def check_adapter(self, name: str | None) -> None:
        """Raise an error for an unknown adapter name. None, which means the base model, is allowed."""
        if name is not None and name not in self.adapters:
            raise InputError(f"No adapter is called '{name}'. {suggest(name, filter(None, self.adapters))}")

    def submit(self, request: Request) -> int:
        """Add a request, and return its id."""
        self.check_adapter(request.adapter)
        if not request.prompt or request.max_tokens < 1:
            raise InputError("A request needs a prompt and room for at least one token.")
        number = next(self._ids)
        self.running[number] = Generation(number, request, np.random.default_rng(request.seed))
        return number

    def cancel(self, request: int) -> None:
        """Drop a request, if it is still running."""
        self.running.pop(request, None)

    def retire(self, events: list[Event]) -> list[Event]:
        """Drop the requests that `events` finish, and return the events."""
        for event in events:
            if event.finish:
                self.cancel(event.request)
        return events
