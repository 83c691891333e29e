import json
import re

import pytest

from tunewright import InputError, JudgeUnavailable, Plugin, Reply, Score, Ungraded, per_episode, run_recipe
from tunewright.prompts.rewriter import read_prompt
from tunewright.testing import EchoTask


def obedient(request):
    """Told "Skill N", the model is right on N of every 4 examples. Without a prompt, on 1."""
    system, user = request.messages[0], request.messages[-1]["content"]
    told = re.search(r"Skill (\d)", system["content"]) if system["role"] == "system" else None
    return user[-1] if int(user.split()[0]) % 4 < (int(told[1]) if told else 1) else "x"


@pytest.fixture
def optimize(cli, judge, model, tmp_path):
    """Run the command with a rewriter that gives these answers in turn."""
    model.script = obedient

    def optimize(answers, *flags, task="echo"):
        queue = list(answers)

        def script(question):
            if isinstance(answer := queue.pop(0) if len(queue) > 1 else queue[0], Exception):
                raise answer
            return f"Try this:\n<prompt>\n{answer}\n</prompt>"

        judge.script = judge.script or script
        settings = "--task", task, "--backend", "scripted", "--judge", "scripted:m", "--rounds", len(queue)
        return cli("optimize-prompt", *settings, "-o", "judge.retries=0", "--out", tmp_path / "run", *flags)

    return optimize


@pytest.fixture
def history(tmp_path):
    return lambda: json.loads((tmp_path / "run/prompt-history.json").read_text())


def test_a_better_prompt_is_kept_and_a_worse_one_rejected(optimize, history, tmp_path, judge, model):
    result = optimize(["Skill 0", "Skill 3", "Skill 2", "Skill 3"], "--batch-size", 16, "--json").json
    assert (tmp_path / "run/prompt.txt").read_text() == "Skill 3\n"
    rounds = history()["rounds"]
    assert [entry["outcome"] for entry in rounds] == ["no gain", "validated", "no gain", "repeated"]
    assert [entry["parent"] for entry in rounds] == [0, 0, 2, 2]
    assert (history()["best_round"], rounds[1]["validation"]["accuracy"]) == (2, 0.75)
    [comparison] = result["comparisons"]
    assert (comparison["candidate"], comparison["delta"], comparison["verdict"]) == ("prompt", 0.5, "better")

    shown = [int(number) for question in judge.questions for number in re.findall(r"(\d{3}) [ab]", question)]
    assert shown and max(shown) < 200, "the rewriter sees training examples only"
    assert "<prompt>\nSkill 0\n</prompt>" in judge.questions[1]
    on_test = {r.messages[0]["content"] for r in model.requests if r.messages[-1]["content"] >= "300"}
    assert {prompt for prompt in on_test if "Skill" in prompt} == {"Skill 3"}


@pytest.mark.parametrize("own_prompt", [False, True])
def test_when_nothing_helps_the_verdict_is_unclear(own_prompt, optimize, history, tmp_path):
    (tmp_path / "own.txt").write_text("Skill 2")
    flags = ["--system-prompt-file", tmp_path / "own.txt"] if own_prompt else []
    result = optimize(["Skill 0", "Skill 1, please"], "--json", *flags).json
    [comparison] = result["comparisons"]
    assert (comparison["delta"], comparison["verdict"], history()["best_round"]) == (0, "unclear", 0)
    assert result["models"][1]["metrics"]["accuracy"] == (0.5 if own_prompt else 0.25)
    assert [path.read_text() for path in tmp_path.glob("run/prompt.txt")] == ["Skill 2\n"] * own_prompt


def test_a_prompt_that_gains_on_its_batch_only_does_not_win(optimize, history, model):
    def overfitted(request):
        user = request.messages[-1]["content"]
        return (user[-1] if user < "200" else "x") if len(request.messages) > 1 else obedient(request)

    model.script = overfitted
    assert "No rewrite beat the original" in optimize(["Memorised"]).out
    assert (history()["rounds"][0]["validation"]["accuracy"], history()["best_round"]) == (0, 0)


def test_the_budget_holds_and_all_prompts_meet_the_same_examples(optimize, history, model):
    prompts = [f"Skill {min(n, 4)}, take {n}" for n in range(2, 30)]
    assert optimize(prompts, "--budget", 100, "--validation-limit", 10).code == 0
    played = [(r.messages[0]["content"], r.messages[-1]["content"][:3]) for r in model.requests]
    searched = [pair for pair in played if pair[1] < "300"]
    assert 70 < len(searched) == history()["episodes"] <= 100
    validated = [entry["prompt"] for entry in history()["rounds"] if entry["outcome"] == "validated"]
    assert len(validated) > 1 and len(history()["validation_ids"]) == 10
    for prompt in validated:
        assert {n for p, n in searched if p == prompt and n >= "200"} == set(history()["validation_ids"])


def test_a_budget_too_small_for_one_rewrite_is_refused(optimize, model):
    outcome = optimize(["Skill 4"], "--budget", 20)
    assert outcome.code == 2 and "takes 48" in outcome.err and model.requests == []


@pytest.mark.parametrize(
    ("error", "code", "calls"), [(InputError("a wrong key"), 2, 1), (JudgeUnavailable("HTTP 500"), 1, 3)]
)
def test_a_failing_rewriter_fails_the_command(error, code, calls, optimize, judge, tmp_path, history):
    outcome = optimize([error] * 9)
    assert (outcome.code, len(judge.questions)) == (code, calls) and str(error) in outcome.err
    assert len(history()["rounds"]) == calls and not (tmp_path / "run/eval.json").exists()


@pytest.mark.parametrize(
    ("cut_off", "prompt"),
    [
        ("Here:\n<prompt>\nSkill 4. Be brief. And nev", "Skill 4. Be brief."),
        ("- Skill 4\n- be bri", "- Skill 4"),
        ("<prompt>Skill 4</prompt> It works. For ex", "Skill 4"),
        ("<think>Let me see. Perhaps", None),
        ("and on and on and", None),
    ],
)
def test_the_finished_part_of_a_cut_off_rewrite_is_tried(cut_off, prompt, optimize, judge, history):
    judge.script = lambda question: Reply(cut_off, "length")
    outcome = optimize([cut_off])
    assert (outcome.code, history()["rounds"][0]["prompt"]) == (0 if prompt else 1, prompt)
    assert "judge.max_tokens" in outcome.err


def test_one_failed_rewrite_costs_a_round(optimize, history):
    assert optimize([JudgeUnavailable("HTTP 500"), "Skill 4"]).code == 0
    assert [entry["outcome"] for entry in history()["rounds"]] == ["failed", "validated"]


@pytest.fixture
def flaky(registry):
    """The task `flaky`, whose wrong answers earn -1 and whose grader fails where `fails` says."""

    class Flaky(EchoTask):
        def rewards(self):
            def reward(episode, completion, target):
                if self.fails(episode):
                    raise Ungraded("no sandbox")
                return Score(-(completion != target), {"accuracy": completion == target})

            return [per_episode(reward)]

    task = Flaky()
    registry.add("task", Plugin("flaky", lambda options, context: task))
    return task


def test_an_outage_is_not_a_gain(optimize, flaky, history):
    flaky.fails = lambda episode: len(episode.messages) > 2 and episode.example.id in ("101", "102")
    outcome = optimize(["Skill 1"], "--batch-size", 64, task="flaky")
    assert outcome.code == 0 and "2 of the search's episodes could not be graded" in outcome.err
    assert history()["rounds"][0]["batch_gain"] == 0


def test_too_many_outages_end_the_search(optimize, flaky):
    flaky.fails = lambda episode: episode.example.id < "204"
    outcome = optimize(["Skill 4"], task="flaky")
    assert outcome.code == 1 and "no sandbox" in outcome.err


def test_a_comparing_judge_can_score_the_search_and_never_sees_a_rewrite(optimize, judge, tmp_path):
    def script(question):
        shown = dict(re.findall(r'<candidate id="(\w)">\n<turn role="assistant">\n(.)', question))
        return {"winner": "B" if shown["A"] == "x" else "A"} if shown else "Skill 4"

    judge.script = script
    result = optimize(["Skill 4"], "--reward", "judge-rank", "--json").json
    assert (result["comparisons"][0]["verdict"], result["comparisons"][0]["delta"]) == ("better", 0.375)
    assert not any("Skill" in question for question in judge.questions if "<candidate" in question)


def test_a_recipe_reports_four_arms(judge, registry, tiny_model, tmp_path):
    class Prompted(EchoTask):
        def rewards(self):
            return [per_episode(lambda episode: episode.messages[0]["content"] == "Echo.")]

    registry.add("task", Plugin("prompted", lambda options, context: Prompted()))
    judge.script = lambda question: "Echo."
    stages = '[{kind="optimize-prompt", name="prompt", rounds=1}, {kind="sft", steps=2}, {kind="eval"}]'
    (tmp_path / "four.toml").write_text(f'task = "prompted"\njudge = "scripted:m"\nstages = {stages}')
    run = run_recipe(
        tmp_path / "four.toml", tmp_path / "run", overrides={"model": tiny_model}, registry=registry
    )
    arms = {m["name"]: (bool(m["adapter"]), m["metrics"]["reward"]) for m in run.evaluation["models"]}
    assert arms == {"base": (False, 0), "prompt": (False, 1), "sft": (True, 0), "sft+prompt": (True, 1)}
    assert len(run.evaluation["comparisons"]) == 6


@pytest.mark.parametrize(
    "reply",
    [
        "Be brief.",
        "```text\nBe brief.\n```",
        "<think>Hm.</think>Be brief.",
        "Hm.</think>Be brief.",
        "The old <prompt>Be long.</prompt> becomes <prompt>\nBe brief.\n</prompt> Good luck!",
    ],
)
def test_a_rewrite_is_read_out_of_its_wrapping(reply):
    assert read_prompt(reply) == "Be brief."
