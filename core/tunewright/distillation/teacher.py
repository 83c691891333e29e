"""The large model that is replaced. Each of its answers is in the run's journal as soon as it arrives."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tunewright.base.errors import InputError, RunError, TunewrightError, Ungraded
from tunewright.base.journal import Journal
from tunewright.base.process import map_bounded
from tunewright.base.terminal import progress_bar
from tunewright.distillation.inputs import Answer, Input, distinct
from tunewright.host.context import Context
from tunewright.providers.client import ProviderClient
from tunewright.run.folder import DISTILLED

log = logging.getLogger(__name__)

MOST_FAILED, FEW_FAILED = 0.1, 3  # a share of the calls that are made together, or else so many
CHARACTERS_IN_A_TOKEN = 4
USUAL_OUTPUT = 50  # tokens, until an answer shows better


@dataclass(frozen=True)
class Price:
    """Dollars for a million tokens."""

    input: float
    output: float

    def of(self, tokens: Sequence[float]) -> float:
        return (self.input * tokens[0] + self.output * tokens[1]) / 1e6


def journal_of(run: Path) -> Journal:
    """After its header, come each side's `inputs` with the `earlier` answers, each `answer` and `round`."""
    return Journal(run / DISTILLED / "answers.jsonl")


def paid_answers(journal: Journal) -> dict[str, Answer]:
    return {line["key"]: Answer(**line["answer"]) for line in journal.entries() if "answer" in line}


def kept_answers(journal: Journal) -> dict[str, Answer]:
    """The answers that a run paid for, and those that it took over from earlier runs."""
    earlier = (pair for line in journal.entries() for pair in line.get("earlier", {}).items())
    return {key: Answer(**answer) for key, answer in earlier} | paid_answers(journal)


class Teacher:
    """Asks each input at most once, across interruptions too."""

    def __init__(
        self, context: Context, client: ProviderClient | None, journal: Journal, max_calls: int
    ) -> None:
        self.context, self.client, self.journal, self.max_calls = context, client, journal, max_calls
        self.paid = paid_answers(journal)
        self._failed: set[str] = set()  # they cost nothing, so a resumed run tries them again

    @property
    def calls_left(self) -> int:
        return max(self.max_calls - len(self.paid) - len(self._failed), 0)

    def answer_to(self, each: Input) -> Answer | None:
        return each.answer or self.paid.get(each.key)

    def unasked(self, inputs: Iterable[Input]) -> list[Input]:
        return distinct(each for each in inputs if not (self.answer_to(each) or each.key in self._failed))

    def answered(self, inputs: Iterable[Input]) -> list[tuple[Input, Answer]]:
        """The inputs that have an answer, whether it fits or not."""
        return [(each, answer) for each in inputs if (answer := self.answer_to(each))]

    def ask(self, inputs: Sequence[Input], purpose: str) -> None:
        """Get the answers that are missing. A few calls may fail, and their inputs are then given up."""
        if not (missing := self.unasked(inputs)[: self.calls_left]):
            return
        client, failures, stops = self.client, dict[str, str](), list[TunewrightError]()
        assert client is not None

        async def ask(each: Input) -> None:
            # An error is raised only once the calls in flight are back, as those are paid for.
            if stops:
                return
            try:
                reply = await client.send(request_for(each))
                counts = reply.input_tokens, reply.output_tokens
                answer = Answer(reply.message(), reply.finish == "stop", client.name, *counts)
                self.journal.append({"key": each.key, "answer": asdict(answer)})
                self.paid[each.key] = answer
            except Ungraded as error:
                failures[each.key] = str(error).rstrip(".")
            except TunewrightError as error:
                stops.append(error)
            advance()

        with progress_bar(purpose, len(missing)) as advance:
            self.context.wait(map_bounded(ask, missing, client.options.concurrency))
        kept = f" The {len(self.paid):,} answers so far are kept, and the same command goes on from them."
        if stops:
            kind = InputError if isinstance(stops[0], InputError) else RunError
            raise kind(f"{stops[0]}{kept * bool(self.paid)}")
        if failures:
            said = (
                f"{len(failures):,} of {len(missing):,} calls failed. The first: {[*failures.values()][0]}."
            )
            if len(failures) > max(MOST_FAILED * len(inputs), FEW_FAILED * bool(self.paid)):
                raise RunError(said + kept * bool(self.paid))
            log.warning(f"{said} Their inputs are not learned, and in the test they are disagreements.")
            self._failed.update(failures)

    def mean_tokens(self, inputs: Sequence[Input]) -> tuple[float, float]:
        """What one call reads and writes: as counted for these inputs or, without answers, by their size."""
        counts = [_tokens(each, answer) for each, answer in self.answered(inputs)]
        counts = counts or [(_size(request_for(each)), USUAL_OUTPUT) for each in inputs]
        return fmean(read for read, _ in counts), fmean(written for _, written in counts)

    def announce(self, inputs: Sequence[Input], price: Price | None) -> None:
        """Say what the calls that are still to come will use."""
        if self.client and (calls := min(self.calls_left, len(self.unasked(inputs)))):
            tokens = [calls * mean for mean in self.mean_tokens(inputs)]
            log.info(
                f"Up to {calls:,}{' more' * bool(self.paid)} calls to {self.client.name}: about "
                f"{tokens[0]:,.0f} tokens in and {tokens[1]:,.0f} out"
                + (f", or {dollars(price.of(tokens))}." if price else ".")
            )

    def spent_tokens(self, inputs: Iterable[Input]) -> tuple[float, float]:
        asked = self.answered(distinct(each for each in inputs if each.answer is None))
        counts = [_tokens(each, answer) for each, answer in asked]
        return sum(read for read, _ in counts), sum(written for _, written in counts)


def request_for(each: Input) -> dict[str, Any]:
    """The body of the call: the prompt word for word, and the input."""
    prompt = each.prompt
    opening = [{"role": "system", "content": prompt.system_prompt}] if prompt.system_prompt else []
    rest = {key: value for key, value in prompt if value is not None and key != "system_prompt"}
    return {"messages": [*opening, *each.example.messages], **rest}


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.2g}"


def _tokens(each: Input, answer: Answer) -> tuple[float, float]:
    said = answer.message.get("tool_calls") or answer.message.get("content")
    return answer.input_tokens or _size(request_for(each)), answer.output_tokens or _size(said)


def _size(value: Any) -> int:
    return math.ceil(len(json.dumps(value, ensure_ascii=False)) / CHARACTERS_IN_A_TOKEN)
