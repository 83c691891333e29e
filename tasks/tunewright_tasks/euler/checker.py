"""Checking a solution. The answers and the comparison stay outside the sandbox.

Each language has a harness file that runs inside. Its standard input holds a marker, a line of inputs and the
solution. It prints one line: the marker, then for each input the integer that `solve` returned, or `!` with
the reason on standard error.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tunewright import Limits, Program, ProgramResult, Sandbox, Ungraded
from tunewright_tasks.euler.problems import Case

Status = Literal["passed", "wrong_answer", "submission_error", "timeout", "infrastructure_error"]

LANGUAGES = {"python": "Python", "javascript": "JavaScript", "julia": "Julia"}
HARNESSES = {"python": "harness.py.txt", "javascript": "harness.js", "julia": "harness.jl"}
FAILED = "!"
SCHEMA = "euler/1"
LONGEST_DIAGNOSTIC = 160
STOPPED = {
    "timeout": "Out of time.",
    "memory": "Out of memory.",
    "processes": "Too many processes.",
    "output": "Too much output.",
}


@dataclass(frozen=True)
class Attempt:
    status: Status
    passed_cases: int
    total_cases: int
    diagnostic: str = ""

    def to_json(self) -> dict[str, Any]:
        """All that the model is told."""
        return {
            "schema": SCHEMA,
            "status": self.status,
            "passed": self.status == "passed",
            "passed_cases": self.passed_cases,
            "total_cases": self.total_cases,
            "diagnostic": self.diagnostic,
        }


@dataclass(frozen=True)
class Checker:
    sandbox: Sandbox
    limits: Limits
    language: str

    async def check(self, code: str, example: Case, cases: Sequence[Case]) -> Attempt:
        try:
            return await self._check(code, example, cases)
        except Ungraded as error:
            return Attempt("infrastructure_error", 0, len(cases), str(error))

    async def _check(self, code: str, example: Case, cases: Sequence[Case]) -> Attempt:
        result, answers = await self._run(code, [n for n, _ in cases])
        if result.status in STOPPED:
            stopped: Status = "timeout" if result.status == "timeout" else "submission_error"
            return Attempt(stopped, 0, len(cases), STOPPED[result.status])
        passed = sum(answer == str(due) for answer, (_, due) in zip(answers, cases, strict=True))
        if passed == len(cases):
            return Attempt("passed", passed, len(cases))
        status: Status = "submission_error" if FAILED in answers else "wrong_answer"
        return Attempt(status, passed, len(cases), (await self._diagnose(code, example))[:LONGEST_DIAGNOSTIC])

    async def _diagnose(self, code: str, example: Case) -> str:
        """Explain a failure from a separate run on the public example, so that no hidden input can leak."""
        n, due = example
        result, [answer] = await self._run(code, [n])
        if result.status in STOPPED:
            return STOPPED[result.status]
        if answer == FAILED:
            return result.stderr.strip().rpartition("\n")[2] or "The program ended before solve returned."
        return "The example passes." if answer == str(due) else f"solve({n}) should be {due}, not {answer}."

    async def _run(self, code: str, inputs: Sequence[int]) -> tuple[ProgramResult, list[str]]:
        marker = secrets.token_hex(16)
        stdin = "\n".join([marker, " ".join(map(str, inputs)), code])
        harness = Path(__file__).with_name(HARNESSES[self.language]).read_text(encoding="utf-8")
        result = await self.sandbox.run(Program(self.language, harness, stdin), self.limits)
        lines = [line.split()[1:] for line in result.stdout.split("\n") if line.startswith(f"{marker} ")]
        whole = result.ok and len(lines) == 1 and len(lines[0]) == len(inputs)
        return result, lines[0] if whole else [FAILED] * len(inputs)
