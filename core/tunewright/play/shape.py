"""The shape of a job's answers, such as a label, a score or a query. Shapes are plugins."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, cast

from tunewright.base.episodes import Example, Score
from tunewright.base.seeds import seeded_sample
from tunewright.base.text import fold_answer, split_thought
from tunewright.chat.calls import Tools
from tunewright.chat.constraints import Constraint
from tunewright.play.json_values import read_json
from tunewright.play.replies import ComparingReward

Item = tuple[str, Any]  # a label, a type of entity or a field, and its value
Totals = Mapping[Any, float]


@dataclass(frozen=True)
class Targets:
    """The answers of some rows, with what else tells their shape."""

    values: Sequence[Any]  # texts, but for tool calls, which are lists of {"name", "arguments"}
    inputs: Sequence[str] = ()  # each row's last user message
    column: str = ""  # the name of the answers' column, in lower case
    labels: Sequence[str] | None = None  # the answers that repeat as labels do, if the reader counted them
    tidy: bool = True  # the option `tidy_targets`

    def sample(self, size: int) -> "Targets":
        """At most `size` of the rows, drawn at random."""
        return replace(
            self, values=seeded_sample(self.values, size, 0), inputs=seeded_sample(self.inputs, size, 0)
        )


class Match(NamedTuple):
    """Why some targets have a shape. If it is not `sure`, and another shape fits too, the user is asked."""

    reason: str  # completes "The shape is 'score', as "
    sure: bool = True


@dataclass(frozen=True)
class Tally:
    """A metric that is no mean over rows: what a reply adds to some totals, and the figure for those."""

    count: Callable[[str, str], Totals]  # of a reply and its target
    value: Callable[[Totals], float]


class Shape(ComparingReward):
    """The base class of shapes. One owns how targets are recognised, written, constrained and graded.

    Only `name` and `recognize` are required. It is also the job's reward, unless `reward` names another.
    """

    metric: str = "accuracy"  # the headline: one that `grade_text` reports, or one of `tallies`
    lower_is_better: Collection[str] = ()
    precedence: ClassVar[int] = 100  # of two shapes that are sure, the higher wins. Built-in ones are lower.
    rivals: Sequence[str] = ("nearest", "commonest")  # that every evaluation runs, besides `prompted`
    reward: str | None = None
    # What `value` gives, if a classifier can predict it. Then `tfidf`, `embeddings` and the encoder serve it.
    predicts: Literal["label", "labels", "score"] | None = None
    stratified: bool = False  # whether a split gives each answer that repeats its share of every side
    terse: bool = True  # whether a reply needs no more room than the longest target
    outputs_value: bool = False  # whether the command `predict` writes a reply's `value`, and not its text
    labels: Sequence[str] = ()  # the classes that it knows, if it has any
    item_name = "field"  # what the names of its `items` are
    reason = ""  # why it was chosen

    def __init__(self, options: Any, context: Any) -> None:
        self.options, self.context = options, context
        self.learned: dict[str, Any] = {}  # what `value` and `write` need of `fit`. An adapter stores it.

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        """Why a sample of a file's targets have this shape, or None if they do not."""
        raise NotImplementedError

    def fit(self, targets: Targets) -> None:
        """Learn from all of the job's targets, for instance their labels or their scale."""

    def respell(self, target: Any, tools: Tools = ()) -> Any:
        """A target as the model is taught to write it."""
        return target

    def constraint(self, training: Targets) -> Constraint | None:
        """Which replies are possible. It must allow each of these targets, which are respelled already."""
        return None

    def fault(self, example: Example) -> str | None:
        """Why a constraint that is the user's own, such as a tool's schema, rules out this row's target."""
        return None

    def value(self, reply: str, prompt: str = "") -> Any:
        """What a reply to `prompt` means to a program, or None if it cannot be read."""
        answer = split_thought(reply)[1]
        with suppress(ValueError):
            if isinstance(value := read_json(answer), dict | list):
                return value
        return reply if answer.strip() else None

    def row_value(self, reply: str, cells: Mapping[str, str]) -> Any:
        """As `value`, for a prompt that was made of several columns."""
        return self.value(reply, "\n\n".join(cells.values()))

    def write(self, value: Any) -> str:
        """The reply that has this value."""
        return self.target_text(value)

    def fits(self, reply: str) -> bool:
        """Whether a reply could be a target."""
        return self.value(reply) is not None

    def grade_text(self, reply: str, target: str) -> Score:
        """A score from 0 to 1, whose metric `accuracy` says if the reply is right."""
        if self.reward:
            return self._named_reward.grade_text(reply, target)
        right = fold_answer(reply) == fold_answer(target)
        return Score(right, {"accuracy": right}, "" if right else f"The right answer is: {target}")

    @cached_property
    def _named_reward(self) -> ComparingReward:
        return cast(ComparingReward, self.context.reward(self.reward, self.reward_options).reward)

    def reward_options(self, name: str) -> Mapping[str, Any]:
        """As `Task.reward_options`."""
        return {}

    def check_right_answers(self) -> None:
        """Raise InputError if it takes an option to tell a right reply from a wrong one."""

    def agree(self, reply: str, other: str) -> bool:
        """Whether a reply would be right if the other were its target."""
        score = self.grade_text(reply, other)
        return math.isclose(score.metrics.get("accuracy", score.value or 0), 1)

    def items(self, reply: str) -> Counter[Item] | None:
        """The parts of a reply that are right or wrong one by one. The report has a row for each name."""
        return None

    def point(self, reply: str, target: str) -> tuple[float, float] | None:
        """The true and the predicted number, which the report plots against each other."""
        return None

    def marks(self, reply: str, target: str, prompt: str) -> Sequence[tuple[int, int, str]]:
        """The start and end of each stretch of the prompt that the reply got wrong, with a note on it."""
        return ()

    def labels_of(self, target: Any) -> Sequence[str]:
        """The classes that a target has, which `data check` counts."""
        return ()

    def tallies(self) -> Mapping[str, Tally]:
        """Its metrics that are no means over rows, by name."""
        return {}

    def commonest(self, targets: Sequence[str]) -> str:
        """The one reply that does best on all of these targets."""
        return Counter(targets).most_common(1)[0][0]


def count_items(said: Counter[Any], due: Counter[Any]) -> Totals:
    return {"right": (said & due).total(), "said": said.total(), "due": due.total()}


def f1(totals: Totals) -> float:
    """It is 1 where nothing is due and nothing is said."""
    both = totals["said"] + totals["due"]
    return 2 * totals["right"] / both if both else 1.0


def precision(totals: Totals) -> float:
    return totals["right"] / totals["said"] if totals["said"] else 0.0


def recall(totals: Totals) -> float:
    return totals["right"] / totals["due"] if totals["due"] else 0.0


class ItemShape(Shape):
    """The base of shapes whose headline is F1 over the items of all replies. A reply earns its own F1."""

    def grade_text(self, reply: str, target: str) -> Score:
        if self.value(target) is None:
            return Score(error=f"its target does not have the shape '{self.name}'")
        if self.value(reply) is None:
            return Score(0, {"accuracy": 0}, f"The reply cannot be read. The right answer is: {target}")
        value = f1(self._count(reply, target))
        return Score(value, {"accuracy": value == 1}, "" if value == 1 else f"The right answer is: {target}")

    def tallies(self) -> Mapping[str, Tally]:
        figures = {self.metric: f1, "precision": precision, "recall": recall}
        return {name: Tally(self._count, value) for name, value in figures.items()}

    def _count(self, reply: str, target: str) -> Totals:
        return count_items(self.items(reply) or Counter(), self.items(target) or Counter())

    def best_items(self, targets: Sequence[str]) -> list[Item]:
        """The items that give the best F1 as the reply to every row. They are some of the commonest."""
        found = [self.items(target) or Counter() for target in targets]
        rows = Counter((item, nth) for items in found for item, n in items.items() for nth in range(n))
        ranked, due, right, scores = rows.most_common(), rows.total(), 0, [0.0]
        for size, (_, count) in enumerate(ranked, 1):
            right += count
            scores.append(right / (due + size * len(targets)))
        return [item for (item, _), _ in ranked[: scores.index(max(scores))]]
