"""A base model's replies on disk, so that a second evaluation need not sample them again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunewright.base.cache import AnswerCache, digest
from tunewright.chat.constraints import Constraint, write_constraint
from tunewright.compute.policy import Event, Request


class ReplyCache:
    def __init__(self, folder: Path, model: Any) -> None:
        """`model` is a JSON value that changes with anything that could change the model's replies."""
        self._answers = AnswerCache(folder)
        self._model = digest(model)

    def key(self, request: Request, constraint: Constraint | None) -> str:
        return digest([self._model, vars(request), write_constraint(constraint)])

    def get(self, key: str) -> list[Event]:
        """The stored events, without their masks, which only training reads."""
        return [Event(-1, *event) for event in self._answers.get(key) or ()]

    def put(self, key: str, events: Sequence[Event]) -> None:
        self._answers.put(key, [[event.token, event.logprob, event.finish] for event in events])
