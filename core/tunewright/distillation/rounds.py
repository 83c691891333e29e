"""Choosing the inputs that teach the most, in rounds.

A round must be cheap. So a frozen encoder reads each input once, and a kernel ridge model on its vectors
stands in for the student. The teacher is asked about the inputs of which that model is least sure.
"""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.base.errors import InputError
from tunewright.base.journal import Journal
from tunewright.base.seeds import derive_seed, seeded_sample
from tunewright.base.terminal import progress_bar
from tunewright.chat.encoder import prompt_text
from tunewright.distillation.answers import LABELLED, Answers
from tunewright.distillation.inputs import Answer, Input, distinct
from tunewright.distillation.teacher import Teacher
from tunewright.host.context import Context
from tunewright.play.json_values import json_fields
from tunewright.run.student import frozen_encoder

log = logging.getLogger(__name__)

ROUNDS, SMALLEST_ROUND, LARGEST_ROUND = 8, 20, 500
MOST_CANDIDATES, MOST_FITTED = 20_000, 8000  # the kernel's size is their product
BATCH = 500
LEAST_GAIN, PATIENCE = 0.002, 2  # on the validation rows, over this many rounds
FEWEST_OF_A_TAG = 5
UNFIT = "\0"  # a class of its own, or inputs that get no usable answer would be asked about for ever


def run_rounds(teacher: Teacher, pool: Sequence[Input], validation: Sequence[Input]) -> None:
    """Ask about the `pool` until the calls are spent, or more of them no longer help."""
    context, by_key = teacher.context, {each.key: each for each in pool}
    rounds = stored_rounds(teacher.journal)
    teacher.ask([by_key[key] for done in rounds for key in done["keys"]], "teacher")
    budget = teacher.calls_left + sum(len(done["keys"]) for done in rounds)
    size = min(max(budget // ROUNDS, SMALLEST_ROUND), LARGEST_ROUND)
    # Rows are shuffled with their repeats, so that common inputs come early.
    shuffled = random.Random(derive_seed(context.settings.seed, "rounds")).sample(pool, len(pool))
    vectors = Vectors(context)
    while (not rounds or rounds[-1]["keys"]) and teacher.calls_left and teacher.unasked(pool):
        candidates, taught = teacher.unasked(shuffled)[:MOST_CANDIDATES], teacher.answered(distinct(pool))
        count, score = min(size * (1 if rounds else 2), teacher.calls_left), None
        if len(taught) >= size and (
            ranked := _rank(vectors, taught, teacher.answered(validation), candidates)
        ):
            candidates, score = ranked
        if has_stalled([*(done["score"] for done in rounds), score]):
            log.info(f"The last {PATIENCE} rounds did not help, so {teacher.calls_left:,} calls are saved.")
            count = 0
        # It is stored before any call, so that a resumed run asks about the same inputs.
        rounds.append({"keys": [each.key for each in candidates[:count]], "score": score})
        teacher.journal.append({"round": rounds[-1]})
        if count:
            log.info(f"Round {len(rounds)}: asking about {len(rounds[-1]['keys']):,} inputs.")
            teacher.ask(candidates[:count], "teacher")


def stored_rounds(journal: Journal) -> list[dict[str, Any]]:
    """Each round's `keys`, and the `score` before it. One without keys ended the rounds."""
    return [line["round"] for line in journal.entries() if "round" in line]


def has_stalled(scores: Sequence[float | None]) -> bool:
    """Whether the latest rounds gained nothing on the validation rows. A round may have no score."""
    known = [score for score in scores if score is not None]
    return len(known) > PATIENCE and max(known[-PATIENCE:]) < max(known[:-PATIENCE]) + LEAST_GAIN


class Vectors:
    """A frozen encoder's vector for each input, computed once."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._known: dict[str, Floats] = {}

    def of(self, inputs: Sequence[Input]) -> Floats:
        """Raises InputError if no encoder can be had."""
        new = {e.key: prompt_text(e.example.messages) for e in inputs if e.key not in self._known}
        encoder = self.context.shared(
            ("frozen encoder",), lambda: frozen_encoder(self.context, [*new.values()])
        )
        waiting = list(new)
        with progress_bar("reading inputs", len(new)) as advance:
            for keys in (waiting[start : start + BATCH] for start in range(0, len(new), BATCH)):
                for key, vector in zip(keys, encoder.vectors([new[key] for key in keys]), strict=True):
                    self._known[key] = vector
                    advance()
        return np.array([self._known[each.key] for each in inputs])


def _rank(
    vectors: Vectors,
    taught: Sequence[tuple[Input, Answer]],
    validation: Sequence[tuple[Input, Answer]],
    candidates: Sequence[Input],
) -> tuple[list[Input], float | None] | None:
    """The candidates, the least sure first, and for labels the score on the validation rows.

    None where the answers have nothing in common that a classifier could learn, as with free text.
    """
    from sklearn.kernel_ridge import KernelRidge

    answers, taught = Answers(vectors.context, taught), seeded_sample(taught, MOST_FITTED, 0)
    tags = [_tags(answers, answer) for _, answer in (*taught, *validation)]
    least = 1 if answers.shape.predicts in LABELLED else FEWEST_OF_A_TAG
    counts = Counter(tag for some in tags[: len(taught)] for tag in some)
    if len(names := sorted(tag for tag, count in counts.items() if count >= least)) < 2:
        return None
    try:
        rows = vectors.of([*(each for each, _ in (*taught, *validation)), *candidates])
    except InputError as error:
        log.warning(f"The inputs are chosen at random, for want of an encoder: {error}")
        return None
    due = np.array([[name in some for name in names] for some in tags], np.float32)
    model = KernelRidge(alpha=0.3, kernel="rbf", gamma=1).fit(rows[: len(taught)], due[: len(taught)])
    rest = rows[len(taught) :]
    scores = np.concatenate([model.predict(part) for part in np.array_split(rest, len(rest) // BATCH + 1)])
    said, open_scores, due = scores[: len(validation)], scores[len(validation) :], due[len(taught) :]
    if answers.shape.predicts == "label":
        sureness = np.diff(np.sort(open_scores)[:, -2:])[:, 0]
        leads = np.where(due, said, -1).max(1) - np.where(due, -1, said).max(1)
    else:
        sureness, leads = abs(open_scores - 0.5).min(1), ((2 * due - 1) * (2 * said - 1)).min(1)
    ranked = [candidates[at] for at in np.argsort(sureness, kind="stable")]
    # A smooth accuracy, as a plain one on so few rows moves more by chance than by a round.
    is_scored = answers.shape.predicts in LABELLED and validation
    return ranked, float(np.mean(1 / (1 + np.exp(-10 * leads)))) if is_scored else None


def _tags(answers: Answers, answer: Answer) -> set[str]:
    """What an answer has that others may share: its labels, its tools or its fields, and their values."""
    if (target := answers.target(answer)) is None:
        return {UNFIT}
    if answers.shape.predicts in LABELLED:
        return set(answers.shape.labels_of(target))
    if isinstance(target, list):
        return {f"{call['name']}({name})" for call in target for name in ("", *call["arguments"])}
    fields = json_fields(target) or {"": target}
    return {*filter(None, fields), *(f"{name}={value}" for name, value in fields.items())}
