"""The `euler` task."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from tunewright import (
    Chat,
    Context,
    Demonstration,
    Episode,
    Example,
    InputError,
    Limits,
    Reward,
    Split,
    Task,
    Ungraded,
    per_episode,
    tool_call,
    tool_schema,
)
from tunewright_tasks.euler.checker import Checker
from tunewright_tasks.euler.harness import LANGUAGES
from tunewright_tasks.euler.options import EulerOptions
from tunewright_tasks.euler.problems import Problem, generate
from tunewright_tasks.euler.reward import euler, pass_at_k

PROMPT = "Write the function that is asked for, and submit it with check_solution. If it fails, try again."


class EulerTask(Task):
    metric = "hidden_all_passed"

    def __init__(self, options: EulerOptions, context: Context) -> None:
        self.options = options
        self.context = context
        self.max_tokens = options.turn_tokens
        self.seed = context.settings.seed if options.seed is None else options.seed
        self.seen = [family for family in options.families if family not in options.held_out]
        self.tools = [tool_schema(self._tool({}, []))]

    def examples(self, split: Split) -> Sequence[Example]:
        options = self.options
        if split != "test" and not self.seen:
            raise InputError("Every chosen family is held out. Add another, or set -o held_out=[].")
        count = getattr(options, f"{split}_tasks")
        return [
            self._example(f"{split}-{family}-{index}", family, problem, language)
            for family in (options.families if split == "test" else self.seen)
            for index, problem in enumerate(generate(family, split, count, options.cases, self.seed))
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
        largest = variant.family.n[1]
        bound = f"10^{len(str(largest)) - 1}" if largest >= 10**6 else largest
        question = (
            f"In {LANGUAGES[language].title}, write solve(n) to return {variant.statement}. "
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
            attempt = await self._checker(row["language"]).check(code, row["example"], row["cases"])
            attempts.append(attempt.to_json())
            return attempts[-1]

        return check_solution

    def _checker(self, language: str) -> Checker:
        options = self.options
        return Checker(
            self.context.sandbox(options.sandbox), Limits(options.seconds, options.memory_mb), language
        )
