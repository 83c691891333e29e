"""The shape `json`: an object."""

from collections.abc import Mapping
from typing import Any

from tunewright import JsonSchema
from tunewright.dataset import Match, Shape, Targets
from tunewright_tasks.dataset.schemas import Inference, are_objects, target_schema


class Json(Shape):
    name, precedence, reward = "json", 60, "json-value"
    stratified = True
    _count_empty = False

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        return Match("they are JSON objects") if are_objects(targets.values) else None

    def fit(self, targets: Targets) -> None:
        self._count_empty = not targets.tidy

    def constraint(self, training: Targets) -> JsonSchema | None:
        return target_schema(training.values, training.inputs, Inference(training.tidy))

    def value(self, reply: str, prompt: str = "") -> Any:
        value = super().value(reply)
        return None if isinstance(value, str) else value

    def fits(self, reply: str) -> bool:
        return isinstance(self.value(reply), dict)

    def reward_options(self, name: str) -> Mapping[str, Any]:
        return {"count_empty": self._count_empty} if name == "json-value" else {}
