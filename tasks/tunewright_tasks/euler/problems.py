"""Problems, generated from a seed: a variant with its hidden cases."""

import random
from dataclasses import dataclass

from tunewright import InputError, Split, derive_seed
from tunewright_tasks.euler.families import FAMILIES, Variant

Case = tuple[int, int]  # an input and its answer

SHARES: list[Split] = ["train", "train", "train", "validation", "test"]
LARGEST_ANSWER = 2**53 - 1  # what a JavaScript number holds exactly
FEWEST_ANSWERS = 6  # different ones among the hidden cases, so that returning a constant earns little
PATIENCE = 2000  # draws in a row that bring nothing new, after which a family counts as used up


@dataclass(frozen=True)
class Problem:
    variant: Variant
    example: Case
    cases: list[Case]


def generate(family: str, split: Split, count: int, cases: int, seed: int) -> list[Problem]:
    rng = random.Random(derive_seed("euler", family, split, seed))
    problems: list[Problem] = []
    met: set[tuple[int, ...]] = set()
    misses = 0
    while len(problems) < count:
        variant, misses = FAMILIES[family].draw(rng), misses + 1
        if misses > PATIENCE:
            raise InputError(f"The family '{family}' has {len(problems)} {split} tasks. Lower {split}_tasks.")
        key = behaviour(variant)
        if key in met or SHARES[derive_seed(family, key) % len(SHARES)] != split:
            continue
        met.add(key)
        if hidden := _hidden_cases(variant, cases, rng):
            shown = variant.family.example
            problems.append(Problem(variant, (shown, variant.solve(shown)), hidden))
            misses = 0
    return problems


def behaviour(variant: Variant) -> tuple[int, ...]:
    """Return a few of a variant's answers, which identify the problem and decide its split."""
    low = variant.family.n[0]
    return tuple(map(variant.solve, (low, 2 * low + 1, 3 * low)))


def _hidden_cases(variant: Variant, count: int, rng: random.Random) -> list[Case] | None:
    """Inputs of every magnitude, with answers that differ where they can. None if the variant is unfit."""
    low, high = variant.family.n
    answers: dict[int, int] = {}
    for attempt in range(8 * count):
        n = rng.randint(high // 2, high) if attempt == 0 else round(low * (high / low) ** rng.random())
        answer = variant.solve(n)
        if answer > LARGEST_ANSWER:
            return None
        if answer not in answers.values() or attempt >= 4 * count:
            answers[n] = answer
        if len(answers) == count:
            varied = len(set(answers.values())) >= min(count, FEWEST_ANSWERS)
            return sorted(answers.items()) if varied else None
    return None
