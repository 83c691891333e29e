"""The `euler` task. Its reward reads the attempts that the checker recorded, never the transcript."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import lru_cache
from math import comb
from statistics import fmean
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from tunewright import (
    Chat,
    Context,
    Demonstration,
    Episode,
    Example,
    InputError,
    Limits,
    Options,
    Reward,
    Score,
    Split,
    Task,
    Ungraded,
    derive_seed,
    per_episode,
    tool_call,
    tool_schema,
)
from tunewright.base.errors import suggest
from tunewright_tasks.euler.checker import LANGUAGES, Attempt, Checker
from tunewright_tasks.euler.problems import FAMILIES, HELD_OUT, Problem, generate

PROMPT = "Write the function that is asked for, and submit it with check_solution. If it fails, try again."

NO_ATTEMPT = -0.1
USUAL_KS = (1, 5, 10)
REMEMBERED_SUBMISSIONS = 4096


class EulerOptions(Options):
    families: list[str] = Field(default=list(FAMILIES), min_length=1)
    """The families of problems to use."""
    held_out: list[str] = HELD_OUT
    """Families that appear only in the test split, and are reported apart."""
    languages: list[str] = Field(default=["python"], min_length=1)
    """The languages in which each problem is posed: python, javascript or julia."""
    wordings: Literal["one", "many"] = "one"
    """With `many`, each list of numbers and each condition is put in one of five ways."""
    train_tasks: PositiveInt = 24
    """The number of training problems in each family."""
    validation_tasks: PositiveInt = 3
    """The number of validation problems in each family."""
    test_tasks: PositiveInt = 6
    """The number of test problems in each family."""
    held_out_tasks: PositiveInt | None = None
    """The number of test problems in each held-out family. By default as in the others."""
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


class EulerTask(Task):
    metric = "hidden_all_passed"
    lower_is_better = ("submission_error", "infrastructure_error")

    def __init__(self, options: EulerOptions, context: Context) -> None:
        self.options = options
        self.context = context
        self.max_tokens = options.turn_tokens
        self.seed = context.settings.seed if options.seed is None else options.seed
        self.seen = [family for family in options.families if family not in options.held_out]
        self.tools = [tool_schema(self._tool({}, []))]
        self._submission = lru_cache(REMEMBERED_SUBMISSIONS)(_new_submission)

    def examples(self, split: Split) -> Sequence[Example]:
        options = self.options
        if split != "test" and not self.seen:
            raise InputError("Every chosen family is held out. Add another, or set -o held_out=[].")
        count = getattr(options, f"{split}_tasks")
        counts = dict.fromkeys(options.held_out, options.held_out_tasks or count)
        return [
            self._example(f"{split}-{family}-{index}", family, problem, language)
            for family in (options.families if split == "test" else self.seen)
            for index, problem in enumerate(
                generate(family, split, counts.get(family, count), options.cases, self.seed)
            )
            for language in options.languages
        ]

    def ask(self, text: str) -> Example:
        messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": text}]
        return Example("typed", messages, tools=self.tools)

    async def prepare(self) -> None:
        """Check that a reference solution passes in every language.

        Otherwise a failure would mean nothing.
        """
        [problem] = generate(self.options.families[0], "train", 1, self.options.cases, self.seed)
        for language in self.options.languages:
            code = problem.variant.solution(language)
            attempt = await self._checker(language).check(code, problem.example, problem.cases)
            if attempt.status != "passed":
                remedy = (
                    "Fix that, or pick another sandbox with -o sandbox=NAME ('unsafe' isolates nothing)."
                    if attempt.status == "infrastructure_error"
                    else "Raise -o seconds or -o memory_mb, or check the interpreter."
                )
                cause = attempt.diagnostic.rstrip(".")
                raise InputError(f"A right {language} solution fails in the sandbox: {cause}. {remedy}")

    async def play(self, example: Example, chat: Chat) -> None:
        options, attempts = self.options, chat.info.setdefault("attempts", [])
        chat.info["ending"] = await chat.use_tools(
            [self._tool(example.row, attempts)],
            max_turns=options.max_turns,
            max_calls=options.max_calls,
            max_total_tokens=options.episode_tokens,
            done=lambda: any(attempt["status"] in ("passed", "infrastructure_error") for attempt in attempts),
        )
        # The task's own reward reports an outage, with its metrics. The user's would take it for a failure.
        if self.context.settings.rewards and (outage := euler(chat.episode).error):
            raise Ungraded(outage)

    def rewards(self) -> Sequence[Reward]:
        return [per_episode(euler)]

    def demonstration(self, example: Example) -> Demonstration:
        call = tool_call("check_solution", {"code": example.target})
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
        return Demonstration([*example.messages, reply], example.tools)

    def summarize(self, episodes: Sequence[Episode]) -> Mapping[str, float]:
        first, best = pass_at_k(episodes, "first_attempt_passed"), pass_at_k(episodes, "hidden_all_passed")
        return {f"pass@{k}": v for k, v in first.items()} | {f"best_pass@{k}": v for k, v in best.items()}

    def _example(self, name: str, family: str, problem: Problem, language: str) -> Example:
        variant, (n, answer) = problem.variant, problem.example
        if self.options.wordings == "many":
            variant = variant.reworded(random.Random(derive_seed(name, self.seed)))
        largest = variant.family.n[1]
        bound = f"10^{len(str(largest)) - 1}" if largest >= 10**6 else largest
        question = (
            f"In {LANGUAGES[language]}, write solve(n) to return {variant.statement}. "
            f"n is at most {bound}. solve({n}) is {answer}."
        )
        return Example(
            f"{name}-{language}",
            self.ask(question).messages,
            variant.solution(language),
            row={
                "family": family,
                "language": language,
                "question": question,
                "example": [n, answer],
                "cases": [list(case) for case in problem.cases],
            },
            slices={
                "families": "seen" if family in self.seen else "held out",
                "family": family,
                "language": language,
            },
            cluster=name,
            tools=self.tools,
        )

    def _tool(self, row: Mapping[str, Any], attempts: list[Any]) -> Callable[[str], Awaitable[Any]]:
        async def check_solution(code: str) -> Any:
            """Run the code on hidden tests."""
            attempts.append((await self._check(code, row)).to_json())
            return attempts[-1]

        return check_solution

    async def _check(self, code: str, row: Mapping[str, Any]) -> Attempt:
        """A group often submits the same code many times, and each run may last until the time limit."""
        lock, known = self._submission(code, row["question"], str(row["cases"]))
        async with lock:
            if not known or known[0].status == "infrastructure_error":
                known[:] = [await self._checker(row["language"]).check(code, row["example"], row["cases"])]
            return known[0]

    def _checker(self, language: str) -> Checker:
        options = self.options
        return Checker(
            self.context.sandbox(options.sandbox), Limits(options.seconds, options.memory_mb), language
        )


def _new_submission(*_: str) -> tuple[asyncio.Lock, list[Attempt]]:
    return asyncio.Lock(), []


def euler(episode: Episode) -> Score:
    attempts = episode.info["attempts"]
    outage = next((a["diagnostic"] for a in attempts if a["status"] == "infrastructure_error"), None)
    metrics = {"tool_called": float(bool(attempts)), "infrastructure_error": float(outage is not None)}
    if outage is not None:
        return Score(error=outage, metrics=metrics)
    best = max(attempts, key=lambda attempt: attempt["passed_cases"], default=None)
    rate = best["passed_cases"] / best["total_cases"] if best else 0.0
    metrics |= {
        "submission_error": any(attempt["status"] == "submission_error" for attempt in attempts),
        "hidden_pass_rate": rate,
        "hidden_all_passed": rate == 1,
        "first_attempt_passed": bool(attempts and attempts[0]["passed"]),
    }
    if best is None:
        return Score(NO_ATTEMPT, metrics, "check_solution was never called with code.")
    feedback = f"Passed {best['passed_cases']} of {best['total_cases']} hidden cases. {best['diagnostic']}"
    return Score(0.5 * rate + 0.5 * (rate == 1), metrics, feedback.strip())


def pass_at_k(episodes: Sequence[Episode], metric: str) -> dict[int, float]:
    """For each k, the unbiased estimate of the chance that one of k episodes passes."""
    outcomes = defaultdict(list)
    for episode in episodes:
        if episode.score and metric in episode.score.metrics:
            outcomes[episode.example.id].append(episode.score.metrics[metric])
    counts = [(len(values), values.count(0)) for values in outcomes.values()]
    most = max((played for played, _ in counts), default=0)
    return {
        k: fmean(1 - comb(failed, k) / comb(played, k) for played, failed in counts if played >= k)
        for k in sorted({*USUAL_KS, most})
        if 0 < k <= most
    }
