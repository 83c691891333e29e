"""Having a judge pick a row's label."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunewright.base.text import as_text
from tunewright.judging.client import JudgeClient
from tunewright.judging.replies import read_option
from tunewright.judging.transcript import DATA_NOTICE, fence


def show_row(row: Mapping[str, Any]) -> str:
    """The row as text, with a `name: value` line for each field."""
    return "\n".join(f"{name}: {as_text(value)}" for name, value in row.items())


@dataclass(frozen=True)
class Labelling:
    """The labels that a judge may give a row, and their rules.

    A task works with `data label --task` if it has a `labelling()` method that returns one of these.
    """

    labels: Sequence[str]
    instructions: str  # what each label means
    field: str = "label"  # where a row keeps its label
    show: Callable[[Mapping[str, Any]], str] = show_row  # a row without its label, as text; may raise BadRow

    async def ask(self, judge: JudgeClient, shown: str) -> tuple[str, str]:
        """The label that the judge gives the text from `show`, and its reasoning. Raises Ungraded."""
        labels = list(self.labels)
        system = f"You label rows of data. {DATA_NOTICE}\n\n{self.instructions}\n\nLabels: {as_text(labels)}"
        form = 'one JSON object and nothing else: {"reasoning": "one sentence", "label": LABEL}'
        request = f"Which label fits this row? Reply with {'the label alone.' if judge.chooses else form}"
        user = f"{fence('row', shown)}\n\n{request}"
        question = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        if not judge.chooses:
            return await judge.ask(question, lambda text: read_option(text, "label", labels))
        probability, label = max(zip(await judge.choose(question, labels), labels, strict=True))
        return label, f"The judge gives this label {probability:.0%}."
