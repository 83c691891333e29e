"""Evaluations of adapters that were trained on a user's file, against the built-in rivals."""

import csv
import json
import random
import shutil

import pytest

from tunewright import (
    Choices,
    Plugin,
    evaluate_models,
    generate_replies,
    load_adapter,
    roll_out,
    train_adapter,
)
from tunewright.chat.constraints import read_constraint

WORDS = {"billing": ["invoice", "refund"], "bug": ["crash", "freeze"], "other": ["hello", "thanks"]}


def write(path, rows, header=("text", "label")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def tickets(count, start=0):
    labels = [list(WORDS)[n % 3] for n in range(count)]
    return [(f"{WORDS[label][n % 2]} {start + n}", label) for n, label in enumerate(labels)]


@pytest.fixture(scope="module")
def weak(tiny_model, tmp_path_factory):
    """Three steps on 60 of 120 rows, one of which has a wrong label."""
    folder = tmp_path_factory.mktemp("weak")
    data = write(folder / "train.csv", [*tickets(120), *[(f"refund invoice {n}", "bug") for n in "ab"]])
    write(folder / "test.csv", [*tickets(30, 500), ("<b>lawsuit</b>", "legal")])
    return train_adapter(folder / "run", data=data, model=tiny_model, steps=3, limit=90).folder


def test_three_steps_are_worse_than_tfidf_and_every_output_says_so(weak, cli, tmp_path):
    test, out = weak.parent / "test.csv", tmp_path / "eval"
    outcome = cli("eval", "--adapter", weak, "--data", test, "--out", out, "--require", "better")
    result, page = json.loads((out / "eval.json").read_text()), (out / "report.html").read_text()
    last = outcome.out.splitlines()[-1]
    assert outcome.code == 1 and "does not meet --require better against 'tfidf'" in outcome.err
    assert (
        last.startswith("run is worse than tfidf, its strongest rival") and f"<title>{last}</title>" in page
    )
    assert [entry["name"] for entry in result["baselines"]] == ["majority class", "tfidf", "prompted"]
    assert result["rival_rows"] == 90 and result["unseen_labels"] == {"legal": 1}
    assert "tfidf is ahead" in outcome.out and "training never saw: 'legal'" in outcome.out

    # The base model gets the adapter's constraint, and the adapter is also scored without it.
    replies = {json.loads(line)["messages"][-1]["content"] for line in (out / "episodes.jsonl").open()}
    assert replies <= set(WORDS) and result["models"][1]["unconstrained"]["metrics"]["accuracy"] == 0
    wrong = round(31 * (1 - result["models"][1]["metrics"]["accuracy"]))
    assert wrong > 8 and page.count('<tr class="t') == wrong and "<b>lawsuit" not in page
    assert "expected: legal (1)" in page and "refund invoice" in page.partition("may be mislabelled")[2]

    publish = ["publish", weak, tmp_path / "release", "--publisher", "folder", "--evidence", out, "--dry-run"]
    card = cli(*publish, "--allow-unproven").out
    assert "**This adapter is worse than `tfidf`" in card.partition("\n## ")[0]
    assert (
        "`billing`, `bug`, `other`" in card
        and "weakest on these labels" in card
        and "under the constraint" in card
    )
    assert not any(word in card for words in WORDS.values() for word in words)
    assert any(
        word in cli(*publish, "--allow-unproven", "--examples", 3).out for word in sum(WORDS.values(), [])
    )


def test_without_its_training_rows_nothing_is_better_until_they_are_named(weak, tmp_path):
    shutil.copytree(weak / "adapter", tmp_path / "adapter")
    record = json.loads((tmp_path / "adapter/tunewright.json").read_text())
    record["settings"]["data"], record["data_hashes"] = str(tmp_path / "gone.csv"), {}
    (tmp_path / "adapter/tunewright.json").write_text(json.dumps(record))
    values = {"data": weak.parent / "test.csv", "limit": 12}
    lost = evaluate_models([tmp_path / "adapter"], **values)
    assert "--train-data" in lost["failed_rivals"]["tfidf"]
    found = evaluate_models([tmp_path / "adapter"], train_data=weak.parent / "train.csv", **values)
    assert (found["failed_rivals"], found["rival_rows"]) == ({}, 90)


def test_a_plugins_rival_that_raises_is_reported(weak, registry):
    class Broken:
        def fit(self, training):
            raise ValueError(f"{len(training.examples)} rows, {len(training.labels)} labels")

    registry.add("rival", Plugin("broken", lambda options, context: Broken()))
    result = evaluate_models([weak], rivals=["none", "broken"], registry=registry)
    assert result["failed_rivals"] == {"broken": "ValueError: 90 rows, 3 labels"}
    assert [entry["name"] for entry in result["baselines"]] == ["majority class"]


@pytest.mark.parametrize("form", ["input", "beside the label", "in order", "id"])
def test_another_systems_answers_are_a_rival(weak, tmp_path, form):
    rows = [
        (text, label, label.upper() if n % 3 else "bug") for n, (text, label) in enumerate(tickets(30, 500))
    ]
    test = write(tmp_path / "test.csv", [row[:2] for row in rows])
    header, lines = {
        "input": (("Message", "answer"), [(text.upper(), said) for text, _, said in reversed(rows)]),
        "beside the label": (("text", "label", "prediction"), rows[::-1]),
        "in order": (("prediction",), [row[2:] for row in rows]),
        "id": (("id", "pred"), [(f"test.csv:{n + 1}", row[2]) for n, row in enumerate(rows)][::-1]),
    }[form]
    theirs = write(tmp_path / "theirs.csv", lines, header)
    result = evaluate_models([weak], data=test, rivals=["none"], predictions={"now": theirs})
    assert result["baselines"][-1]["metrics"]["accuracy"] == pytest.approx(2 / 3)


def test_answers_to_other_rows_are_refused(weak, cli, tmp_path):
    for rows, words in ((tickets(5, 500), "no answer to 26 of the 31"), (tickets(31, 900), "matches")):
        theirs = write(tmp_path / "theirs.csv", rows, ("text", "prediction"))
        outcome = cli(
            "eval", "--adapter", weak, "--data", weak.parent / "test.csv", "--predictions", f"now={theirs}"
        )
        assert outcome.code == 2 and words in outcome.err


def test_random_labels_are_not_better(tiny_model, tmp_path):
    draw = random.Random(0)
    data = write(
        tmp_path / "noise.csv", [(f"row {n}", draw.choices(["yes", "no"], [7, 3])[0]) for n in range(300)]
    )
    run = train_adapter(tmp_path / "run", data=data, model=tiny_model, steps=15, lr=3e-3)
    assert evaluate_models([run.folder])["conclusion"]["verdict"] != "better"


def test_each_adapter_keeps_the_system_prompt_and_the_columns_that_it_learned(tiny_model, tmp_path):
    rows = [(f"t{n}", f"b{n}", "ab"[n % 2]) for n in range(20)]
    plain, runs = write(tmp_path / "plain.csv", rows, ("title", "body", "label")), {}
    for name in ("title", "body"):
        data = write(
            tmp_path / f"{name}.csv",
            [(*r, f"Read the {name}.") for r in rows],
            ("title", "body", "label", "system"),
        )
        values = {"data": data, "model": tiny_model, "steps": 1, "options": {"input": name}}
        runs[name] = train_adapter(tmp_path / name, **values).folder

    def prompts(path):
        lines = [json.loads(line) for line in path.open()]
        return {
            (line.get("model"), line["messages"][0]["content"], line["messages"][1]["content"][0])
            for line in lines
        }

    for order in (["title", "body"], ["body", "title"]):
        for data in (plain, tmp_path / "body.csv"):
            out = tmp_path / f"{order[0]}-{data.stem}"
            evaluate_models([runs[name] for name in order], data=data, limit=2, rivals=["none"], out=out)
            assert prompts(out / "episodes.jsonl") >= {
                ("title", "Read the title.", "t"),
                ("body", "Read the body.", "b"),
            }
    roll_out(tmp_path / "out.jsonl", adapter=runs["title"], data=plain, limit=2)
    assert prompts(tmp_path / "out.jsonl") == {(None, "Read the title.", "t")}
    answered = generate_replies("t1", [runs["title"]])
    assert answered["messages"][0]["content"] == "Read the title." and answered["replies"][0]["text"] in "ab"

    more = write(
        tmp_path / "more.csv", [(f"t{n}", "", "ac"[n % 2]) for n in range(20)], ("title", "body", "label")
    )
    record = load_adapter(
        train_adapter(tmp_path / "on", start=runs["title"], data=more, steps=1).folder
    ).record
    assert record.system_prompt == "Read the title."
    assert read_constraint(record.constraint) == Choices(["a", "b", "c"])


def test_a_constraint_can_be_given_or_dropped_and_is_never_dropped_in_silence(
    weak, cli, scripted_backend, tmp_path
):
    command = ["eval", "--adapter", weak, "--rival", "none", "--limit", 3, "--json"]
    assert "one of 3 labels" in cli(*command).err
    given = cli(*command, "--constraint", "choices:bug,other")
    assert (
        given.json["models"][0]["constraint"] == {"choices": ["bug", "other"]} and "--constraint" in given.err
    )
    assert "unconstrained" not in cli(*command, "--constraint", "none").json["models"][1]

    remote = [
        "eval",
        "--backend",
        "scripted",
        "--task",
        "should-respond",
        "--limit",
        3,
        "--rival",
        "none",
        "--json",
    ]
    dropped = cli(*remote)
    assert dropped.json["sampling"]["constraint"] == "none" and "cannot obey" in dropped.err
    assert cli(*remote, "--constraint", "regex:a+").code == 2


def test_json_targets_are_graded_by_value_under_their_shape(tiny_model, tmp_path):
    rows = [
        {"text": f"row {n}", "output": {"kind": "ab"[n % 2], **dict.fromkeys(["xy", "yx", "x"][n % 3], n)}}
        for n in range(90)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = train_adapter(tmp_path / "run", data=tmp_path / "rows.jsonl", model=tiny_model, steps=40, lr=3e-3)
    rows = [row | {"text": f"new {row['text']}"} for row in rows]
    theirs = [{"text": row["text"], "prediction": {"x": float(n), "kind": "a"}} for n, row in enumerate(rows)]
    (tmp_path / "theirs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in theirs))
    values = {
        "data": tmp_path / "rows.jsonl",
        "predictions": {"now": tmp_path / "theirs.jsonl"},
        "rivals": ["none"],
    }
    (tmp_path / "six.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:6]))
    result = evaluate_models([run.folder], **values | {"data": tmp_path / "six.jsonl"})
    now, tuned = result["baselines"][0]["metrics"], result["models"][1]
    assert result["metric"] == "accuracy" and {"f1", "exact_match"} <= now.keys()
    assert (now["accuracy"], now["valid_json"], now["field_f1"]) == pytest.approx(
        (1 / 6, 1, 2 * 9 / (16 + 12))
    )
    assert tuned["metrics"]["valid_json"] == 1 - tuned["truncated_rate"] > 0
    assert {name: field["n"] for name, field in tuned["fields"].items()} == {"kind": 6, "x": 6, "y": 4}


@pytest.mark.manual
def test_the_embeddings_rival(weak):
    result = evaluate_models([weak], rivals=["none", "embeddings"])
    assert (
        result["baselines"][-1]["name"] == "embeddings"
        and result["baselines"][-1]["metrics"]["accuracy"] > 0.8
    )
