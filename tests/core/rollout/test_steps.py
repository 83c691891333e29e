"""`rollout --format steps`, and the way from there through `rank` to training."""

import json
from datetime import datetime

import pytest

from tunewright import Plugin, Ungraded, train_adapter
from tunewright.testing import EchoTask

ROW = {"id", "trajectoryId", "agentId", "startTime", "endTime", "durationMs", "steps", "metadata"}
STEP = {
    "stepId",
    "stepNumber",
    "timestamp",
    "environmentState",
    "observation",
    "providerAccesses",
    "llmCalls",
}
ACTION = {"attemptId", "timestamp", "actionType", "actionName", "parameters", "success"}


class AskTwice(EchoTask):
    async def play(self, example, chat):
        await chat.reply()
        chat.user("Sure?")
        await chat.reply()


@pytest.fixture
def rollout(cli, model, registry, tmp_path):
    registry.add("task", Plugin("twice", lambda options, context: AskTwice()))
    flags = "--backend", "scripted", "--format", "steps", "--out", tmp_path / "steps.jsonl"
    return lambda task, *more: cli("rollout", "--task", task, *flags, *more)


def test_each_reply_is_a_step_in_the_layout_of_elizaos(rollout, model, jsonl):
    model.script = lambda request: "a" if len(request.messages) > 1 else "Hm."
    assert rollout("twice", "--samples", 2).code == 0
    row, twin, other, *_ = rows = jsonl("steps.jsonl")
    assert row.keys() >= ROW and row["isTrainingData"] and len({r["trajectoryId"] for r in rows}) == 128
    assert row["scenarioId"] == twin["scenarioId"] != other["scenarioId"]
    assert all(step.keys() >= STEP and step["action"].keys() == ACTION for step in row["steps"])
    assert [
        (s["stepNumber"], s["observation"]["userMessage"], s["action"]["parameters"], s["reward"], s["done"])
        for s in row["steps"]
    ] == [(1, "100 a", {"text": "Hm."}, 0, False), (2, "Sure?", {"text": "a"}, 2, True)]
    assert (row["metadata"]["task"], row["score"], row["isScored"]) == ("100 a", 2, True)
    lasted = datetime.fromisoformat(row["endTime"]) - datetime.fromisoformat(row["startTime"])
    assert lasted.total_seconds() * 1000 == pytest.approx(row["durationMs"], abs=2)


def test_a_resumed_rollout_keeps_its_times_and_leaves_out_what_was_not_played(rollout, model, jsonl):
    def failing_from(number):
        def script(request):
            if int(request.messages[0]["content"][:3]) >= number:
                raise Ungraded("the server is down")
            return "a"

        return script

    model.script = failing_from(140)
    assert rollout("echo", "--no-grade").code == 1  # grading would let the failures overtake the others
    model.script = failing_from(162)
    assert "2 ungraded" in rollout("echo", "--no-grade", "--resume").out
    starts = [row["startTime"] for row in jsonl("steps.jsonl")]
    assert len(starts) == 62 and max(starts[:40]) < min(starts[40:])


def test_ranking_and_training_see_the_whole_conversation(
    rollout, cli, judge, jsonl, tmp_path, registry, tiny_model
):
    (tmp_path / "prompt.txt").write_text("Echo it.")
    assert rollout("twice", "--no-grade", "--system-prompt-file", tmp_path / "prompt.txt").code == 0
    assert "score" not in jsonl("steps.jsonl")[0]
    judge.script = lambda question: {"score": int("<reference>\na" in question)}
    ranked = tmp_path / "ranked.jsonl"
    assert cli("rank", tmp_path / "steps.jsonl", "--judge", "scripted:m", "--out", ranked).code == 0
    assert "Echo it." in judge.questions[0] and jsonl("ranked.jsonl")[0].keys() >= ROW

    chats = [json.loads(line)["messages"] for line in cli("data", "convert", ranked).out.splitlines()]
    assert len(chats) == 32 and [m["content"] for m in chats[0]] == ["Echo it.", "100 a", "a", "Sure?", "a"]
    run = train_adapter(tmp_path / "run", data=ranked, model=tiny_model, steps=1, registry=registry)
    assert (run.adapter / "adapter_model.safetensors").exists()
