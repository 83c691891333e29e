"""Problems, generated from a seed: a variant of a family in families.toml or parts.toml, and hidden cases."""

import random
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any

from pydantic import BaseModel

from tunewright import InputError, Split, derive_seed

Rule = Mapping[str, str]  # "text", perhaps "also", and "code" or a language's own

Case = tuple[int, int]  # an input and its answer

SHARES: list[Split] = ["train", "train", "train", "validation", "test"]
LARGEST_ANSWER = 2**53 - 1  # what a JavaScript number holds exactly
FEWEST_ANSWERS = 6  # different ones among the hidden cases, so that returning a constant earns little
HELD_OUT_EVERY = 4  # of the composed families, along diagonals, so that each part is also in trained ones
PATIENCE = 2000  # draws in a row that bring nothing new, after which a family counts as used up


class Family(BaseModel):
    statement: str
    n: tuple[int, int]
    example: int
    constants: dict[str, tuple[int, int]]
    rules: dict[str, list[Rule]]
    python: str
    javascript: str
    julia: str

    def draw(self, rng: random.Random) -> "Variant":
        holes = Template(self.statement).get_identifiers()
        rules = {hole: rng.choice(self.rules[hole]) for hole in holes if hole in self.rules}
        return Variant(self, rules, {name: rng.randint(*span) for name, span in self.constants.items()})


@dataclass(frozen=True)
class Variant:
    family: Family
    rules: Mapping[str, Rule]
    constants: Mapping[str, int]

    @property
    def statement(self) -> str:
        return self._fill(self.family.statement, "text")

    def reworded(self, rng: random.Random) -> "Variant":
        """The same problem, with each rule in any of its wordings."""
        rules = {
            hole: {**rule, "text": rng.choice([rule["text"], *rule.get("also", "").splitlines()])}
            for hole, rule in self.rules.items()
        }
        return replace(self, rules=rules)

    def solution(self, language: str) -> str:
        return self._fill(getattr(self.family, language), language)

    @cached_property
    def solve(self) -> Callable[[int], int]:
        """The reference solver. It is this package's own code, so it needs no sandbox."""
        names: dict[str, Any] = {}
        exec(self.solution("python"), names)
        solve: Callable[[int], int] = names["solve"]
        return solve

    def _fill(self, template: str, form: str) -> str:
        parts = {hole: rule.get(form, rule["code"]) for hole, rule in self.rules.items()}
        return Template(Template(template).safe_substitute(parts)).substitute(self.constants)


def _load() -> tuple[dict[str, Family], list[str]]:
    """All families, and the names of those that are held out by default."""
    written, parts = (
        tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
        for name in ("families.toml", "parts.toml")
    )
    entries, held_out = written["families"], written["held_out"]
    for row, (kind, numbers) in enumerate(parts["numbers"].items()):
        for column, (test, condition) in enumerate(parts["conditions"].items()):
            name = f"{kind}-{test}"
            entries[name] = parts["family"] | {"rules": {"numbers": numbers, "condition": condition}}
            if (row + column) % HELD_OUT_EVERY == 0:
                held_out.append(name)
    return {
        name: Family.model_validate(entry | {"rules": written["rules"] | entry.get("rules", {})})
        for name, entry in entries.items()
    }, held_out


FAMILIES, HELD_OUT = _load()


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
            option = f"{split}_tasks{' or held_out_tasks' * (split == 'test')}"
            raise InputError(f"The family '{family}' has {len(problems)} {split} tasks. Lower {option}.")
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
