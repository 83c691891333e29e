import json
import re

import pytest

from tunewright import Episode, Example, Score, load_adapter
from tunewright.run.episodes import best_episodes


@pytest.fixture
def rlaif(cli, judge, echo_run, tiny_model, tmp_path):
    """The built-in recipe, from a model that answers "a" or "b". The judge likes "a" alone."""

    def script(question):
        replies = re.findall(r'<turn role="assistant">\n(.*?)\n</turn>', question, re.S)
        if len(replies) == 2:
            return {"winner": "A" if replies[0] == "a" else "B" if replies[1] == "a" else "tie"}
        return {"score": 0.9 if replies == ["a"] else 0.2}

    judge.script = script

    def rlaif(*flags, **more):
        values = {"task": "echo", "model": tiny_model, "judge": "scripted:m", "rollout1.adapter": echo_run}
        values |= {"rollout1.limit": 16, "rollout2.limit": 4, "round1.steps": 30, "round2.steps": 2}
        values |= {"train.lr": 3e-3, **more}
        sets = [word for key, value in values.items() for word in ("--set", f"{key}={value}")]
        return cli("run", "rlaif", "--out", tmp_path / "run", *sets, *flags)

    return rlaif


def test_rlaif_teaches_what_the_judge_likes(rlaif, jsonl, tmp_path):
    result = (outcome := rlaif("--json")).json
    assert outcome.err.count("episodes are trained on") == 2  # once in each round
    assert [model["name"] for model in result["models"]] == ["base", "round1", "round2"]
    assert [comparison["verdict"] for comparison in result["comparisons"][:2]] == ["better", "better"]

    ranked = jsonl("run/stages/rank1/episodes.jsonl")
    liked = [row for row in ranked if row["score"] == 0.9]
    assert 0 < len(liked) == result["run"]["stages"][2]["examples"] < len(ranked)
    trained = load_adapter(tmp_path / "run/stages/round1/adapter").trained_rows
    assert trained == {Episode.from_json(row).example.fingerprint() for row in liked}
    assert result["run"]["stages"][4]["mean_score"] > result["run"]["stages"][1]["mean_score"]


def test_a_minimum_that_nothing_reaches_fails_the_run(rlaif, tmp_path):
    outcome = rlaif(**{"train.min_score": 0.95})
    assert outcome.code == 1 and "the best got 0.90" in outcome.err
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"


def test_a_stage_without_its_episodes_is_refused_before_any_work(rlaif, judge):
    for outcome in (rlaif("--skip", "rank1"), rlaif(**{"round1.episodes": "rank2"})):
        assert outcome.code == 2 and "round1" in outcome.err
    assert judge.questions == []


def test_only_whole_scored_episodes_and_their_own_replies_are_imitated(jsonl):
    shots = [{"role": role, "content": "given"} for role in ("user", "assistant", "user")]

    def episode(reply, score, **fields):
        messages = [*shots, {"role": "assistant", "content": reply}]
        return Episode(Example("x", shots), messages, score=score, **fields).to_json()

    rows = [episode("good", Score(0.7)), episode("low", Score(0.69)), episode("none", Score(error="outage"))]
    [(_, shown)] = best_episodes(jsonl("in.jsonl", [*rows, episode("cut", Score(1), truncated=True)]), 0.7)
    assert [(m["content"], m.get("weight", 1)) for m in shown.messages[1::2]] == [("given", 0), ("good", 1)]


def test_sft_takes_a_minimum_score_on_ranked_trajectories(cli, judge, jsonl, tiny_model, tmp_path):
    def trajectory(n):
        steps = [{"action": {"parameters": {"text": f"reply {n}"}}}]
        return {"trajectoryId": str(n), "metadata": {"task": f"task {n}"}, "steps": steps}

    def script(question):
        n = int(re.search(r"reply (\d+)", question)[1])
        return {"score": n / 20} if n != 19 else "garbage"

    judge.script, ranked = script, tmp_path / "ranked.jsonl"
    source = jsonl("in.jsonl", map(trajectory, range(20)))
    assert cli("rank", source, "--judge", "scripted:m", "--out", ranked).code == 0
    options = "-o", "min_score=0.5", "--steps", 1, "--out", tmp_path / "run"
    outcome = cli("train", "--data", ranked, "--model", tiny_model, *options)
    counts = re.search(r"Rows: (\d+) train, (\d+) validation, (\d+) test", outcome.err)
    assert outcome.code == 0 and sum(map(int, counts.groups())) == len(range(10, 19))
