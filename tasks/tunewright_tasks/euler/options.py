from collections.abc import Collection

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from tunewright import Options
from tunewright.base.errors import suggest
from tunewright_tasks.euler.families import FAMILIES
from tunewright_tasks.euler.harness import LANGUAGES


class EulerOptions(Options):
    families: list[str] = Field(default=list(FAMILIES), min_length=1)
    """The families of problems to use."""
    held_out: list[str] = ["coprimes", "palindromes", "polygonals"]
    """Families that appear only in the test split, and are reported apart."""
    languages: list[str] = Field(default=["python"], min_length=1)
    """The languages in which each problem is posed: python, javascript or julia."""
    train_tasks: PositiveInt = 24
    """The number of training problems in each family."""
    validation_tasks: PositiveInt = 3
    """The number of validation problems in each family."""
    test_tasks: PositiveInt = 6
    """The number of test problems in each family."""
    cases: int = Field(default=8, ge=1, le=50)
    """The number of hidden test cases of each problem."""
    seed: int | None = None
    """The seed from which problems are generated. By default the run's seed."""
    sandbox: str | None = None
    """By default bubblewrap on Linux and sandbox-exec on macOS. `unsafe` runs code without isolation."""
    seconds: PositiveFloat = 5
    """The time limit for all the cases of one attempt, start-up included."""
    memory_mb: PositiveInt = 1024
    """The memory limit of one attempt, in megabytes."""
    max_turns: PositiveInt = 3
    """The most replies in one episode."""
    max_calls: PositiveInt = 3
    """The most attempts that the model may submit in one episode."""
    turn_tokens: PositiveInt = 512
    """The longest reply, unless --max-tokens says otherwise."""
    episode_tokens: PositiveInt = 2048
    """The most that the model may write in one episode."""

    @field_validator("families", "held_out")
    @classmethod
    def _known_families(cls, names: list[str]) -> list[str]:
        return _known(names, FAMILIES, "family")

    @field_validator("languages")
    @classmethod
    def _known_languages(cls, names: list[str]) -> list[str]:
        return _known([name.lower() for name in names], LANGUAGES, "language")


def _known(names: list[str], known: Collection[str], kind: str) -> list[str]:
    for name in names:
        if name not in known:
            raise ValueError(f"there is no {kind} '{name}'. {suggest(name, known)}")
    return list(dict.fromkeys(names))
