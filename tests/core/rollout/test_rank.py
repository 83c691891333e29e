import json
import re
import subprocess
import sys
import threading
from collections import Counter

import pytest

from tests.judge_server import judge_server
from tunewright import Episode, Example, JudgeUnavailable, Score


def trajectory(number, **fields):
    step = {"stepNumber": 0, "action": {"actionType": "REPLY", "parameters": {"text": f"reply {number} é"}}}
    return {"trajectoryId": f"t{number}", "metadata": {"task": "Help me."}, "steps": [step], **fields}


def numbers(question):
    return [int(number) for number in re.findall(r"reply (\d+)", question)]


def by_number(question):
    return {"score": numbers(question)[0] % 10 / 10, "reasoning": "Because."}


@pytest.fixture
def rank(cli, judge, jsonl, tmp_path):
    judge.script = by_number

    def rank(rows, *flags, out="out.jsonl"):
        flags = "--judge", "scripted:m", "-o", "judge.cache=false", "--out", tmp_path / out, *flags
        return cli("rank", jsonl("in.jsonl", rows), *flags)

    return rank


def test_trajectories_keep_every_field_and_their_order(rank, jsonl, judge):
    rows = [trajectory(n, extra={"big": 2**70, "none": None}) for n in (3, 1, 3)]
    assert rank(rows, "--rubric", "trader", "--json").json["scored"] == 3
    for row, ranked, score in zip(rows, jsonl("out.jsonl"), (0.3, 0.1, 0.3), strict=True):
        assert ranked.pop("judged_by")["rubric"] == "trader"
        assert ranked == {**row, "score": score, "reasoning": "Because.", "isScored": True}
    assert "Help me." in judge.questions[0]


def test_episodes_and_chats_are_ranked_too(rank, jsonl, judge):
    asked = [{"role": "user", "content": "Help me."}]
    said = [*asked, {"role": "assistant", "content": "reply 4"}]
    played = Episode(Example("a", asked, "the target"), said, score=Score(0.123)).to_json()
    broken = Episode(Example("b", asked), asked, error="no sandbox").to_json()
    rows = [played, broken, {"messages": said}, {"prompt": "Help me.", "completion": "reply 6"}]
    assert rank(rows, "--max-ungraded", "0.3").code == 0
    ranked = jsonl("out.jsonl")
    assert [row["score"] for row in ranked] == [0.4, None, 0.4, 0.6]
    assert ranked[0]["previous_score"] == played["score"] and "no sandbox" in ranked[1]["score_error"]
    assert Episode.from_json(ranked[0]).value == 0.4
    assert "the target" in judge.questions[0] and "0.123" not in judge.questions[0]


@pytest.mark.parametrize(
    "row",
    [
        lambda n: trajectory(n, scenarioId=f"s{n % 2}"),
        lambda n: {"prompt": f"Help {'me' * n}", "completion": f"reply {n}", "scenario_id": n % 2},
    ],
    ids=["trajectories", "plain rows"],
)
def test_group_mode_ranks_each_scenario_in_one_call(rank, jsonl, judge, row):
    def script(question):
        return {"scores": [{"id": i, "score": n / 10} for i, n in zip("ABC", numbers(question), strict=True)]}

    judge.script = script
    assert rank(map(row, range(6)), "--mode", "group").code == 0
    assert [row["score"] for row in jsonl("out.jsonl")] == [n / 10 for n in range(6)]
    assert sorted(sorted(numbers(question)) for question in judge.questions) == [[0, 2, 4], [1, 3, 5]]


def as_stored(row):
    """As a row of elizaOS's database."""
    packed = {f"{key}Json": json.dumps(row[key]) for key in ("steps", "metadata", "metrics")}
    return {key: value for key, value in row.items() if f"{key}Json" not in packed} | packed


def in_snake_case(row):
    return {re.sub(r"[A-Z]", lambda c: f"_{c[0].lower()}", key): value for key, value in row.items()}


@pytest.mark.parametrize(
    "spell",
    [as_stored, in_snake_case, lambda row: in_snake_case(as_stored(row))],
    ids=["database", "export", "SQL dump"],
)
def test_stored_trajectories_are_ranked_and_trained_on_as_plain_ones(spell, rank, jsonl, judge, cli):
    judge.script = lambda question: {
        "scores": [{"id": i, "score": n / 10} for i, n in zip("AB", numbers(question), strict=True)]
    }
    rows = [trajectory(n, scenarioId=f"s{n % 2}", metrics={"finalPnL": 12}) for n in (1, 2, 7, 8)]
    assert rank(rows, "--mode", "group", out="plain.jsonl").code == 0
    assert rank(map(spell, rows), "--mode", "group").code == 0
    assert judge.questions[:2] == judge.questions[2:] and "finalPnL" in judge.questions[2]
    ranked = jsonl("out.jsonl")
    assert all(spell(row).items() <= kept.items() for row, kept in zip(rows, ranked, strict=True))
    chats = map(json.loads, cli("data", "convert", jsonl("best.jsonl", ranked)).out.splitlines())
    assert [[m["content"] for m in chat["messages"]] for chat in chats] == [
        ["Help me.", "reply 7 é"],
        ["Help me.", "reply 8 é"],
    ]


def test_damaged_stored_steps_are_named(rank):
    outcome = rank([{"trajectoryId": "t", "stepsJson": '[{"action": '}])
    assert outcome.code == 2 and "stepsJson" in outcome.err


def test_known_scores_give_the_judges_agreement(rank, jsonl):
    rows = [trajectory(n, score=known) for n, known in [(1, 0), (2, 1), (7, 0), (8, 1), (9, 1)]]
    agreement = rank([*rows, trajectory(5)], "--json").json["agreement"]
    expected = {"n": 5, "auc": 5 / 6, "accuracy": 0.6, "majority": 0.6, "mean_error": 0.38}
    assert {key: agreement[key] for key in expected} == pytest.approx(expected)
    assert [row.get("previous_score") for row in jsonl("out.jsonl")] == [0, 1, 0, 1, 1, None]
    assert "AUC               0.83" in rank([*rows, trajectory(5)]).out


def test_known_scores_may_have_a_decimal_comma_and_are_never_dropped_in_silence(rank):
    rows = [trajectory(5, score="0,5"), trajectory(1, score="0,125")]
    assert rank(rows, "--json").json["agreement"]["mean_error"] == pytest.approx(0.0125)
    outcome = rank([trajectory(5, score="high")], out="other.jsonl")
    assert outcome.code == 2 and "'high' is not a number" in outcome.err


def test_failed_rows_stay_unscored_and_only_they_are_tried_again(rank, jsonl, judge):
    def script(question):
        if numbers(question)[0] < 3:
            raise JudgeUnavailable("HTTP 500")
        return by_number(question)

    judge.script, rows = script, [trajectory(n) for n in range(10)]
    outcome = rank(rows)
    assert outcome.code == 1 and "3 of 10 rows" in outcome.err and "HTTP 500" in outcome.err
    assert [(row["score"], row["isScored"]) for row in jsonl("out.jsonl")[2:4]] == [
        (None, False),
        (0.3, True),
    ]
    assert rank(rows, "--max-ungraded", "0.3", "--json").json["mean_score"] == pytest.approx(0.6)

    judge.script, judge.questions = by_number, []
    assert rank(rows, "--json").json["resumed"] == 7
    assert len(judge.questions) == 3 and not any("score_error" in row for row in jsonl("out.jsonl"))


def test_the_cap_on_calls_keeps_what_was_paid_for(rank, judge):
    rows = [trajectory(n) for n in range(30)]
    outcome = rank(rows, "-o", "judge.max_calls=12")
    assert outcome.code == 1 and "12 judged rows are kept" in outcome.err
    assert rank(rows).code == 0 and len(judge.questions) == 30


def test_no_earlier_file_is_destroyed(rank, tmp_path):
    rows = [trajectory(n) for n in range(3)]
    assert rank(rows).code == 0
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in (tmp_path / "out.jsonl", tmp_path / "notes.txt")}
    refused = [rank(rows, "--rubric", "safety"), rank(rows[:2]), rank(rows, out="notes.txt")]
    for outcome in [*refused, rank(rows, out="in.jsonl")]:
        assert outcome.code == 2 and "never overwritten" in outcome.err
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_bad_row_is_named_before_any_call(rank, judge):
    outcome = rank([trajectory(1), {"trajectoryId": "x", "steps": []}])
    assert outcome.code == 2 and re.search(r"in\.jsonl.*2.*steps", outcome.err, re.S)
    assert judge.questions == []


def test_a_killed_pass_loses_nothing_and_repeats_only_the_calls_in_flight(jsonl, tmp_path, cli):
    source, out = jsonl("in.jsonl", [trajectory(n) for n in range(1000)]), tmp_path / "out.jsonl"
    half_way = threading.Event()
    with judge_server() as server:

        def script(body):
            if len(server.requests) >= 500:
                half_way.set()
            return f'{{"score": {numbers(body["messages"][-1]["content"])[0] / 1000}}}'

        server.script = script
        arguments = [
            "rank",
            source,
            "--out",
            out,
            "--judge",
            "openai-compatible:m",
            "--judge-url",
            server.url,
        ]
        arguments += ["-o", "judge.cache=false", "-o", "judge.concurrency=8"]
        with subprocess.Popen([sys.executable, "-m", "tunewright", *arguments]) as process:
            reached = half_way.wait(120)
            process.kill()
        assert reached and not out.exists()
        with (tmp_path / "out.jsonl.partial").open("a") as file:
            file.write('{"trajectoryId": "cut sh')
        assert 490 <= cli(*arguments, "--json").json["resumed"] < 1000

    assert [(r["trajectoryId"], r["score"]) for r in jsonl("out.jsonl")] == [
        (f"t{n}", n / 1000) for n in range(1000)
    ]
    asked = Counter(numbers(request["body"]["messages"][-1]["content"])[0] for request in server.requests)
    assert len(asked) == 1000 and asked.total() <= 1008
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
