"""A generator's problems as examples, and its scorer as the reward."""

import json
from collections.abc import Sequence
from typing import Any

import reasoning_gym
from reasoning_gym.dataset import ProceduralDataset

from tunewright import (
    Context,
    Episode,
    Example,
    InputError,
    Limits,
    Options,
    Program,
    Reward,
    Score,
    Split,
    Task,
)

SCORER = """import json, sys, reasoning_gym
settings, index, answers = json.load(sys.stdin)
problems = reasoning_gym.create_dataset(**settings)
print(json.dumps([bool(problems.score_answer(answer, problems[index]) == 1) for answer in answers]))"""


class GymOptions(Options):
    generator: str = "chain_sum"
    config: dict[str, Any] = {}
    """The generator's own settings."""
    problems: int = 2000
    """How many to draw. A tenth of the distinct ones are for the test, and a tenth for validation."""


class Gym(Task):
    metric = "accuracy"

    def __init__(self, options: GymOptions, context: Context) -> None:
        self.context = context
        self.settings = options.config | {"name": options.generator, "size": options.problems, "seed": 0}
        try:
            self.problems = reasoning_gym.create_dataset(**self.settings)
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(f"Reasoning Gym refuses -o generator or -o config: {error}") from error
        self.distinct = {
            entry["question"]: (index, entry["answer"]) for index, entry in enumerate(self.problems)
        }

    def examples(self, split: Split) -> Sequence[Example]:
        return [
            Example(str(index), [{"role": "user", "content": f"{question}\nGive only the answer."}], answer)
            for place, (question, (index, answer)) in enumerate(self.distinct.items())
            if {0: "test", 1: "validation"}.get(place % 10, "train") == split
        ]

    def rewards(self) -> Sequence[Reward]:
        return [self.accuracy]

    async def accuracy(self, group: Sequence[Episode]) -> Sequence[Score]:
        """Only full marks count, since a scorer may give part credit to a reply that lists every answer."""
        example, answers = group[0].example, [episode.completion.strip() for episode in group]
        right = {example.target: True}
        others = sorted(set(answers) - set(right))
        if others and type(self.problems).score_answer is not ProceduralDataset.score_answer:
            right |= zip(others, await self.in_sandbox(int(example.id), others), strict=True)
        return [Score(right.get(answer, False), {"accuracy": right.get(answer, False)}) for answer in answers]

    async def in_sandbox(self, index: int, answers: list[str]) -> list[bool]:
        """A generator's own scorer may run an answer as code."""
        program = Program("python", SCORER, json.dumps([self.settings, index, answers]), packages=True)
        result = await self.context.sandbox().run(program, Limits(seconds=20))
        if result.ok and result.stdout.count("\n") == 1:
            return list(json.loads(result.stdout))
        if not answers:
            raise InputError(f"The scorer does not run in the sandbox: {result.stderr[-300:]}")
        if len(answers) == 1:  # it hung the scorer, or broke it
            return [False]
        return [(await self.in_sandbox(index, [answer]))[0] for answer in answers]

    async def prepare(self) -> None:
        await self.in_sandbox(0, [])
