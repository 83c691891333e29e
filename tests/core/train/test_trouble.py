"""What an RL run shows of itself."""

import json

import pytest

from tunewright import Episode, Example, RunError, tool_call, train_adapter
from tunewright.base.episodes import replies_in_brief
from tunewright.evaluate.curves import read_samples
from tunewright.train.trouble import new_troubles

HEALTHY = {"reward": 0.4, "best_reward": 1, "tied": 0.25, "truncated": 0.1, "same_reply": 0.2}
ROWS = [{"prompt": f"Say {n}"} for n in range(30)]


def warnings_of(changes):
    history = [HEALTHY | change for change in changes]
    return [(step, said) for step in range(1, len(history) + 1) for said in new_troubles(history[:step])]


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        ([{}] * 2 + [{"tied": 1, "reward": -0.2, "best_reward": -0.2}] * 6, 5, "collapsed"),
        (
            [{"reward": -0.4, "best_reward": -0.2}] + [{"tied": 1, "reward": -0.1, "best_reward": -0.1}] * 6,
            4,
            "collapsed",
        ),
        ([{}] * 2 + [{"tied": 1, "reward": 1, "success": 0}] * 6, 5, "collapsed"),
        ([{}] * 2 + [{"same_reply": 0.95}] * 6, 5, "collapsed"),
        (([{}] * 2 + [{"same_reply": 0.95}] * 3) * 4, 5, "collapsed"),
        ([{"tied": 1, "reward": 0, "best_reward": 0}] * 6, 3, "All groups are tied"),
        ([{"truncated": 1}] * 6, 3, "cut off"),
    ],
)
def test_a_trouble_is_named_once_when_it_starts(changes, step, words):
    [(when, said)] = warnings_of(changes)
    assert when == step and words in said


@pytest.mark.parametrize(
    "changes",
    [
        [{}] * 9,
        [{}] * 3 + [{"tied": 1, "reward": 1, "same_reply": 1}] * 6,
        [{}] * 3 + [{"tied": 1, "reward": 0.94}] * 6,
        [{"reward": -5, "best_reward": -1}]
        + [{"tied": 1, "reward": -1, "best_reward": -1, "success": 1}] * 6,
    ],
)
def test_a_healthy_or_finished_run_gets_no_warning(changes):
    assert warnings_of(changes) == []


def test_a_run_without_signal_stops(tmp_path, tiny_model, caplog):
    values = {"method": "grpo", "steps": 50, "batch_size": 2, "group_size": 2, "max_tokens": 2, "patience": 4}
    with pytest.raises(RunError, match="No learning signal"):
        train_adapter(tmp_path, data=ROWS, rewards=[lambda completion: 0], model=tiny_model, **values)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 4
    assert "All groups are tied" in caplog.text and "stops after step 4" in caplog.text


def test_each_step_keeps_its_figures_and_two_episodes(tmp_path, tiny_model):
    def letters(completion):
        return sum(map(str.isalpha, completion))

    values = {"method": "grpo", "steps": 3, "batch_size": 2, "max_tokens": 4}
    train_adapter(tmp_path, data=ROWS, rewards=[letters], model=tiny_model, **values)
    metrics, samples = (
        [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "samples.jsonl")
    )
    assert all(
        3 < line["entropy"] < 6.5 and 3 < line["reply_tokens"] <= 4 for line in metrics
    )  # ln 260 is 5.6
    assert all(line["best"]["score"]["value"] > line["worst"]["score"]["value"] for line in samples)
    assert [row[0] for row in read_samples(tmp_path)] == ["grpo 1", "grpo 2", "grpo 3"]


def test_the_terminal_shows_every_turn_of_a_sample(tmp_path, tiny_model, caplog):
    caplog.set_level("INFO")
    values = {"method": "grpo", "steps": 1, "batch_size": 1, "options": {"fixed_lines": True}}
    train_adapter(tmp_path, task="sales", model=tiny_model, **values)
    worst = json.loads((tmp_path / "samples.jsonl").read_text())["worst"]["messages"]
    first, second, *_ = (each["content"].splitlines()[0] for each in worst if each["role"] == "assistant")
    assert f"): {first} / {second}" in caplog.text


def test_a_reply_that_only_calls_a_tool_is_shown_by_its_call():
    reply = {"role": "assistant", "content": None, "tool_calls": [tool_call("check", {"code": "x = 1\ny"})]}
    once, twice = (replies_in_brief(Episode(Example("one"), [reply] * count)) for count in (1, 2))
    assert once == r'check({"code": "x = 1\ny"})'
    assert twice == f"{once} / {once}"
