"""The reward `json-value`: a JSON reply is compared with its target by value, field by field."""

from tunewright import Context, Options, Score
from tunewright.play.json_values import json_fields
from tunewright_plugins.rewards.matching import F1
from tunewright_plugins.rewards.replies import ComparingReward


class JsonValue(ComparingReward):
    """Pays the F1 of the fields. `accuracy` is 1 only if the whole value is equal, and `f1` counts words."""

    name = "json-value"

    def __init__(self, options: Options, context: Context) -> None:
        self.words = F1(options, context)

    def grade_text(self, reply: str, target: str) -> Score:
        due, said = json_fields(target), json_fields(reply)
        if due is None:
            return Score(error="its target is not JSON")
        metrics = {
            "accuracy": said == due,
            "valid_json": said is not None,
            **self.words.grade_text(reply, target).metrics,
        }
        if said is None:
            return Score(0, metrics, "The reply is not JSON.")
        wrong = [name for name in {**due, **said} if due.get(name) != said.get(name)]
        right = sum(said.get(name) == value for name, value in due.items())
        return Score(
            2 * right / (len(due) + len(said)) if wrong else 1,
            metrics,
            f"Wrong fields: {', '.join(wrong)}." if wrong else "",
        )
