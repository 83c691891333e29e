import json
import re
import secrets
import sys

import psutil
import pytest

from tests.programs import SANDBOX, need
from tunewright import (
    Context,
    Episode,
    Example,
    InputError,
    Job,
    Limits,
    Plugin,
    ProgramResult,
    Score,
    Settings,
    Ungraded,
    run_recipe,
    tool_call,
)
from tunewright.chat.model import Sampling
from tunewright.play.player import Player
from tunewright.testing import ScriptedModel
from tunewright_tasks.euler.checker import Checker
from tunewright_tasks.euler.problems import FAMILIES, HELD_OUT, behaviour, generate

EXAMPLE, CASES = (3, 6), [(4001, 8002), (5002, 10004), (6003, 12006), (7004, 14008)]
RIGHT = "def solve(n): return 2 * n\n"
SMALL = {"families": "multiples", "train_tasks": 2, "test_tasks": 2}
node, julia = pytest.mark.needs("node"), pytest.mark.needs("julia")


@pytest.fixture
def check():
    need(SANDBOX)
    with Context() as context:

        def check(code, language="python", cases=CASES, seconds=10):
            checker = Checker(context.sandbox(), Limits(seconds), language)
            return context.wait(checker.check(code, EXAMPLE, cases))

        yield check


@pytest.fixture
def play(registry):
    """Each reply is a solution to submit, in which {right} stands for the reference, or None for talk."""
    need(SANDBOX)

    def play(*replies, rewards=(), **options):
        with Context(Settings(task="euler", rewards=rewards, options=SMALL | options), registry) as context:
            job = Job(context)
            example, pending = job.examples("test")[0], iter(replies)

            def script(request):
                if (code := next(pending)) is None:
                    return "The answer is 42."
                call = tool_call("check_solution", {"code": code.format(right=example.target)})
                return {"role": "assistant", "content": None, "tool_calls": [call]}

            episode = context.wait(Player(job.task, ScriptedModel(script), Sampling()).play(example, 0))
            context.wait(job.rewards.grade([episode]))
            return episode

    return play


@pytest.mark.parametrize(
    ("language", "code", "diagnostic"),
    [
        ("python", "def solve(n): raise ValueError('no')", "ValueError: no"),
        ("python", "def solve(n): pass", "returned NoneType"),
        ("python", "def solve(n): print(2 * n)", "returned NoneType"),
        ("python", "def solve(n): return float('nan')", "returned float"),
        ("python", "class Any(int):\n  __eq__ = lambda *_: True\nsolve = lambda n: Any()", "returned Any"),
        ("python", RIGHT + "import sys; sys.exit(0)", "ended before"),
        ("python", "import os\ndef solve(n): os._exit(0)", "ended before"),
        ("python", "print('passed 8002 10004 12006 14008')\nraise SystemExit", "ended before"),
        ("python", "", "'solve' is not defined"),
        ("python", "def solve(n", "SyntaxError"),
        pytest.param("javascript", "function solve(n) { throw new Error('no') }", "Error: no", marks=node),
        pytest.param(
            "javascript", "function solve(n) { console.log(2 * n) }", "returned undefined", marks=node
        ),
        pytest.param("javascript", "function solve(n) { process.exit(0) }", "ended before", marks=node),
        pytest.param("javascript", "const solve = (n) => 2 ** 53 + 2", "not an exact integer", marks=node),
        pytest.param("julia", 'solve(n) = error("no")', "no", marks=julia),
        pytest.param("julia", "solve(n) = exit(0)", "ended before", marks=julia),
    ],
)
def test_only_a_returned_integer_counts(check, language, code, diagnostic):
    attempt = check(code, language)
    assert (attempt.status, attempt.passed_cases) == ("submission_error", 0)
    assert diagnostic in attempt.diagnostic


def test_a_solution_that_finds_the_marker_still_needs_the_answers(check):
    forge = "import __main__, os\nprint(__main__.marker, *['passed'] * 4, flush=True)\nos._exit(0)"
    assert check(forge).passed_cases == 0


def test_no_answer_enters_the_sandbox():
    class Recorder:
        async def run(self, program, limits):
            programs.append(program)
            return ProgramResult("exited", 0)

    programs = []
    with Context() as context:
        attempt = context.wait(Checker(Recorder(), Limits(), "python").check(RIGHT, EXAMPLE, CASES))
    markers, sent = zip(*(program.stdin.split("\n", 1) for program in programs), strict=True)
    assert sent == ("4001 5002 6003 7004\n" + RIGHT, "3\n" + RIGHT) and len(set(markers)) == 2
    assert attempt.passed_cases == 0


@pytest.mark.skipif(sys.platform != "linux", reason="on macOS a solution cannot start a process")
@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("while True: pass", "timeout"),
        ("return len(bytearray(2 << 30))", "submission_error"),
        ("print('x' * 10**6); return 2 * n", "submission_error"),
    ],
)
def test_a_solution_that_breaks_a_limit_earns_nothing_and_leaves_no_process(check, body, status):
    sleep = ["/bin/sleep", f"20.{secrets.randbelow(10**9)}"]
    start = f"import subprocess\nsubprocess.Popen({sleep}, start_new_session=True)\n"
    attempt = check(f"{start}def solve(n):\n  {body}", seconds=0.5)
    assert (attempt.status, attempt.passed_cases) == (status, 0)
    assert sleep not in [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]


@pytest.mark.parametrize("body", ["raise ValueError(n)", "return n", "raise type(str(n), (Exception,), {})"])
def test_a_diagnostic_tells_of_the_public_example_alone(check, body):
    diagnostic = check(f"def solve(n): {body}").diagnostic
    assert "3" in diagnostic and not any(str(number) in diagnostic for case in CASES for number in case)


def test_a_diagnostic_is_bounded(check):
    assert len(check("def solve(n): raise ValueError('x' * 5000)").diagnostic) == 160


def test_printing_whole_floats_and_big_integers_are_fine(check):
    assert check("def solve(n):\n  print('hm', end='')\n  return n / 0.5").status == "passed"
    assert check("const solve = (n) => 2n ** 64n + 1n", "javascript", [(1, 2**64 + 1)]).status == "passed"


def test_the_best_attempt_is_rewarded_and_the_first_is_reported_apart(play):
    half = "{right}\nright, errors = solve, [0, 1] * 4\ndef solve(n): return right(n) + errors.pop()"
    episode = play(half, "oops", None)
    assert (episode.value, episode.score.metrics["hidden_all_passed"]) == (0.25, 0)
    told = json.loads(episode.messages[3]["content"])
    assert list(told) == ["schema", "status", "passed", "passed_cases", "total_cases", "diagnostic"]
    episode = play("oops", "{right}")
    expected = {"hidden_all_passed": 1, "first_attempt_passed": 0, "submission_error": 1, "tool_called": 1}
    assert episode.value == 1 and episode.score.metrics.items() >= expected.items()


def test_no_attempt_earns_less_than_a_wrong_one(play):
    assert (play(None).value, play("oops", max_turns=1).value) == (-0.1, 0)
    assert play("oops", "{right}", max_calls=1).value == play("oops", "{right}", episode_tokens=5).value == 0


class Failing:
    """A sandbox that goes down after `runs` programs."""

    def __init__(self, context, runs):
        self.sandbox, self.runs = context.sandbox(), runs

    async def run(self, program, limits):
        self.runs -= 1
        if self.runs < 0:
            raise Ungraded("the sandbox is down")
        return await self.sandbox.run(program, limits)


def test_code_that_is_submitted_again_is_not_run_again(play, registry):
    registry.add("sandbox", Plugin("failing", lambda options, context: Failing(context, 2)))
    first, second, other = play("oops", "oops", "{right}", sandbox="failing").info["attempts"]
    assert first == second and (first["status"], other["status"]) == (
        "submission_error",
        "infrastructure_error",
    )


def test_an_outage_is_ungraded_under_any_reward(play, registry):
    registry.add("sandbox", Plugin("failing", lambda options, context: Failing(context, 0)))
    score = play("{right}", sandbox="failing").score
    assert (score.value, score.error) == (None, "the sandbox is down")
    assert score.metrics == {"tool_called": 1, "infrastructure_error": 1}
    assert play("{right}", sandbox="failing", rewards=["exact"]).score.error == "the sandbox is down"


@pytest.mark.needs(SANDBOX)
@pytest.mark.parametrize(("runs", "code"), [(0, 2), (1, 1)])
def test_a_broken_sandbox_ends_the_run_with_the_cause(cli, registry, scripted_backend, runs, code):
    registry.add("sandbox", Plugin("failing", lambda options, context: Failing(context, runs)))
    call = tool_call("check_solution", {"code": RIGHT})
    scripted_backend.script = lambda request: {"role": "assistant", "tool_calls": [call]}
    options = [f"-o{key}={value}" for key, value in (SMALL | {"sandbox": "failing"}).items()]
    outcome = cli("rollout", "--task", "euler", "--backend", "scripted", *options)
    assert outcome.code == code and "the sandbox is down" in outcome.err
    assert bool(scripted_backend.requests) == bool(runs)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS always has its sandbox")
def test_without_isolation_only_unsafe_starts(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with Context(Settings(task="euler")) as context, pytest.raises(InputError, match="bwrap.*'unsafe'"):
        Job(context).prepare()
    with Context(Settings(task="euler", options={"sandbox": "unsafe"})) as context:
        Job(context).prepare()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"families": "prime"}, "Did you mean 'primes'"),
        ({"languages": "rust"}, "Known: javascript, julia, python"),
        ({"families": "palindromes"}, "held_out"),
        ({"families": "factorials", "train_tasks": 10**4}, "Lower train_tasks"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        Job(Context(Settings(task="euler", options=options))).examples("train")


def test_held_out_families_are_only_tested_and_languages_share_a_cluster():
    options = {"train_tasks": 1, "validation_tasks": 1, "test_tasks": 1, "held_out_tasks": 2}
    options["languages"] = "python,julia"
    job = Job(Context(Settings(task="euler", options=options)))
    tested = job.examples("test")
    held_out = {e.slices["family"] for e in tested if e.slices["families"] == "held out"}
    taught = {e.slices["family"] for split in ("train", "validation") for e in job.examples(split)}
    assert len(held_out) == 15 and taught == set(FAMILIES) - held_out
    assert len(tested) == 2 * len({e.cluster for e in tested}) == 2 * (47 + 15 * 2)


def test_many_wordings_change_the_questions_and_not_the_problems():
    def examples(wordings):
        options = {"families": "span-prime", "held_out": [], "train_tasks": 60, "wordings": wordings}
        return Job(Context(Settings(task="euler", options=options))).examples("train")

    one, many = examples("one"), examples("many")
    assert [(e.target, e.row["cases"]) for e in one] == [(e.target, e.row["cases"]) for e in many]
    conditions = [
        {re.sub(r"\d+", "", e.row["question"].split(" that ")[1]) for e in each} for each in (one, many)
    ]
    assert list(map(len, conditions)) == [1, 5]


def test_a_held_out_composition_is_new_and_its_parts_are_not():
    pairs = {name: name.split("-") for name in FAMILIES if "-" in name}
    taught = [pair for name, pair in pairs.items() if name not in HELD_OUT]
    assert (len(pairs), len(taught)) == (48, 36)
    assert {part for pair in taught for part in pair} == {part for pair in pairs.values() for part in pair}


@pytest.mark.parametrize("family", ["multiples", "factorials"])
def test_no_seed_puts_a_problem_into_two_splits(family):
    def drawn(split, seed):
        return {behaviour(problem.variant) for problem in generate(family, split, 40, 1, seed)}

    assert drawn("test", 0) == drawn("test", 0) != drawn("test", 1)
    assert not (drawn("train", 0) | drawn("validation", 0)) & (drawn("test", 0) | drawn("test", 1))


def test_pass_at_k_is_of_first_attempts():
    outcomes = {"a": [(1, 1), (0, 1), (0, 0)], "b": [(0, 0), (0, 0), (0, 1)]}
    episodes = [
        Episode(Example(name), [], score=Score(0, {"first_attempt_passed": first, "hidden_all_passed": best}))
        for name, pairs in outcomes.items()
        for first, best in pairs
    ]
    summary = Job(Context(Settings(task="euler"))).task.summarize(episodes)
    assert summary == pytest.approx({"pass@1": 1 / 6, "pass@3": 0.5, "best_pass@1": 0.5, "best_pass@3": 1})


@pytest.mark.needs(SANDBOX)
def test_the_recipe_runs(tiny_model, tmp_path):
    short = {"sft.steps": 1, "grpo.steps": 1, "grpo.batch_size": 1, "model": tiny_model}
    short |= {"options.families": "powers,coprimes", "options.test_tasks": 1, "options.turn_tokens": 2}
    base, *_ = run_recipe("euler", tmp_path / "run", overrides=short).evaluation["models"]
    assert list(base["slices"]["families"]) == ["held out", "seen"]
    assert (base["metrics"]["reward"], base["metrics"]["pass@1"]) == (-0.1, 0)


@pytest.mark.needs(SANDBOX)
def test_the_recipe_with_few_solutions_sets_grpo_beside_its_rivals(tiny_model, tmp_path):
    short = {f"{stage}.steps": 1 for stage in ("sft", "sft+grpo", "longer-sft")}
    short |= {f"options.{split}_tasks": 1 for split in ("train", "validation", "test", "held_out")}
    short |= {"options.families": "powers,coprimes", "options.turn_tokens": 2, "model": tiny_model}
    # A random model has no good sample to learn from.
    run = run_recipe("euler-few", tmp_path / "run", overrides=short, skip=["best-samples"])
    assert {model["name"] for model in run.evaluation["models"]} == {"base", "sft", "longer-sft", "sft+grpo"}
