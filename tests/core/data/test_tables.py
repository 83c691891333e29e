"""Ordinary tables with several targets, their own splits, no header or repeated names."""

import csv
import json
import re
import shlex

import pytest

from tests.data_files import FROZE, LOCKED, PAID, SEVERAL, TICKETS, write
from tunewright import Context, InputError, Job, Settings, check_data, convert_data

ROWS = [(f"{text} since day {day}", label) for day in range(4) for text, label in TICKETS]


def table(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [*filter(None, [header]), *rows])


def suggested(read):
    """The options of each reading that the error offers."""
    with pytest.raises(InputError) as asked:
        read()
    readings = re.findall(r"(?:-o \w+=[\w.,]*\w ?)+", str(asked.value))
    return [dict(word.split("=") for word in shlex.split(flags)[1::2]) for flags in readings]


QUESTIONS = [(text, label.replace("billing", "question")) for text, label in ROWS]
DESKS = ("billing", "bug", "access")
ONE_HOT = [(n, text, *(int(desk in labels) for desk in DESKS)) for n, (text, labels) in enumerate(SEVERAL)]
JIRA = table(
    ["Summary", "Issue key", "Issue Type", "Status", "Labels", "Labels", "Created", "Comment", "Comment"],
    [
        (text, f"OPS-{n}", label, "Done", "web", "x" * (n % 2), "1/Mar/26", "", "")
        for n, (text, label) in enumerate(ROWS)
    ],
)
ASKED = {
    "v1-v2.csv": (table(["v1", "v2", "", ""], [(label, text, "", "") for text, label in ROWS]), ROWS),
    "no-header.tsv": (table(None, [row[::-1] for row in ROWS], "\t"), ROWS),
    "no-header.csv": (table(None, ROWS), ROWS),
    "a label like a name.csv": (table(None, QUESTIONS), QUESTIONS),
    "one-hot.csv": (table(["id", "comment_text", *DESKS], ONE_HOT), SEVERAL),
    "jira.csv": (JIRA, ROWS),
    "bookkeeping.csv": (
        table(
            ["body_text", "desk", "annotator", "day", "shop"],
            [(*row, "ab"[n % 2], f"2026-03-0{n % 2 + 1}", "Oslo") for n, row in enumerate(ROWS)],
        ),
        ROWS,
    ),
}


@pytest.mark.parametrize("name", ASKED)
def test_the_suggested_flags_learn_the_label_from_the_text(learned, name):
    content, expected = ASKED[name]
    [options] = suggested(lambda: learned(name, content))
    assert learned(name, content, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        (
            "a.csv",
            table(["text", "category", "Priority"], [(PAID, "billing", "high"), (FROZE, "bug", "")]),
            {"target": "category,priority"},
            [
                (PAID, {"category": "billing", "Priority": "high"}),
                (FROZE, {"category": "bug", "Priority": None}),
            ],
        ),
        (
            "a.csv",
            table(["text", "A b", "C"], [(PAID, "TRUE", 1.0), (FROZE, "FALSE", "")]),
            {"target": "A b, C"},
            [(PAID, ["A b", "C"]), (FROZE, [])],
        ),
        (
            "a.jsonl",
            [{"text": PAID, "labels": [1, 1, 0]}, {"text": FROZE, "labels": [0.0, 0.0, 1.0]}],
            {},
            [(PAID, ["0", "1"]), (FROZE, ["2"])],
        ),
        (
            "a.jsonl",
            [{"text": PAID, "labels": [0, 1]}, {"text": FROZE, "labels": [1]}],
            {},
            [(PAID, [0, 1]), (FROZE, [1])],
        ),
        ("a.csv", [{"text": text, "labels": str(labels)} for text, labels in SEVERAL], {}, SEVERAL),
        ("a.csv", [{"input": PAID, "output": {"role": "assistant", "content": "billing"}}], {}, TICKETS[:1]),
        ("a.csv", JIRA, {"input": "Summary", "target": "Issue Type"}, ROWS),
        (
            "a.csv",
            JIRA,
            {"input": "Summary", "target": "Labels"},
            [(text, ["web", "x"][: n % 2 + 1]) for n, (text, _) in enumerate(ROWS)],
        ),
    ],
    ids=["two", "ticks", "vectors", "class ids", "pandas", "a message", "jira", "jira's labels"],
)
def test_a_target_is_made_of_its_cells(learned, name, content, options, expected):
    assert learned(name, content, **options) == expected


def test_one_odd_cell_is_a_bad_row_and_changes_no_other(learned):
    rows = [{"text": text, "a": 1, "b": 0, "labels": [1, 0]} for text, _ in ROWS]
    rows.append({"text": PAID, "a": "n/a", "b": 0, "labels": [None, 0]})
    for target in ("a,b", "labels"):
        with pytest.raises(InputError, match="line 13: .*0 or 1"):
            learned("a.jsonl", rows, input="text", target=target)


def test_a_repeated_name_is_never_picked_from_in_silence(learned):
    content = table(["question", "Question", "answer"], [(PAID, FROZE, "a")])
    with pytest.raises(InputError, match="2 of them are called 'question'"):
        learned("a.csv", content)
    with pytest.raises(InputError, match="Write 'question#1' or 'question#2'"):
        learned("a.csv", content, input="question", target="answer")
    assert learned("a.csv", content, input="question#2", target="answer") == [(FROZE, "a")]


def test_predict_keeps_columns_that_share_a_name(cli, label_run, tmp_path):
    path = write(tmp_path / "a.csv", "text,Labels,Labels\n101 a,web,app\n")
    [row] = csv.DictReader(cli("predict", label_run, path, "--format", "csv").out.splitlines())
    assert [row["Labels#1"], row["Labels#2"], row["prediction"]] == ["web", "app", "first"]


def test_predict_does_not_take_the_first_text_for_a_header(cli, label_run, tmp_path):
    path = write(tmp_path / "a.csv", f"{PAID}\n{FROZE}\n{LOCKED}\n")
    asked = cli("predict", label_run, path)
    assert asked.code == 2 and "-o header=false" in asked.err
    assert len(cli("predict", label_run, path, "-o", "header=false").out.splitlines()) == 3
    assert len(cli("predict", label_run, path, "-o", "header=true").out.splitlines()) == 2


@pytest.fixture
def sides(registry, tmp_path):
    """What the rows of each side are marked as."""

    def split(marks, more=(), **options):
        def file(name, marks):
            rows = [{"text": f"{name} {n}", "label": "ab"[n % 2], "Split": m} for n, m in enumerate(marks)]
            return str(write(tmp_path / name, rows))

        data = {"data": file("a.csv", marks), "more_data": [file("b.csv", more)] if more else []}
        with Context(Settings(**data, options=options), registry) as context:
            found = map(Job(context).examples, ("train", "validation", "test"))
            return [sorted(example.row["split"] for example in side) for side in found]

    return split


def test_a_column_gives_each_row_its_split(sides):
    marked = [["train"] * 42, ["Dev"] * 6, ["test"] * 12]
    every = [mark for side in marked for mark in side]
    assert sides(every) == marked
    assert list(map(len, sides(every, split_column="none"))) == [51, 3, 6]
    assert sides(every, more=["train", "test"]) == [["train"] * 43, *marked[1:]]
    assert sides(["train"] * 40 + ["test"] * 5) == [["train"] * 38, ["train"] * 2, ["test"] * 5]
    with pytest.raises(InputError, match="line 62.*'tset' is not a split"):
        sides([*every, "tset"])


def test_marked_rows_that_another_file_replaces_are_counted(registry, tmp_path, caplog):
    rows = [(*row, "test" if n < 3 else "train") for n, row in enumerate(ROWS)]
    data = write(tmp_path / "a.csv", table(["text", "label", "split"], rows))
    test = write(tmp_path / "b.csv", table(["text", "label"], [("Where is my refund", "billing")]))
    with Context(Settings(data=str(data), test_data=str(test)), registry) as context:
        assert len(Job(context).examples("test")) == 1
    assert "3 test rows of" in caplog.text


def test_a_converted_file_keeps_each_rows_side(registry, tmp_path):
    path = write(
        tmp_path / "a.csv", table(["text", "label", "set"], [(PAID, "a", "train"), (FROZE, "b", "test")])
    )
    assert [row["split"] for row in convert_data(path, registry=registry)] == ["train", "test"]


@pytest.mark.parametrize(
    ("shape", "cells", "options"),
    [
        ("labels", lambda n: {"labels": [n % 2, 1 - n % 2, int(n % 3 == 0)]}, {}),
        ("labels", lambda n: {"label": ["billing#bug", "bug", "access"][n % 3]}, {}),
        ("labels", lambda n: {"bug": n % 2, "access": n // 2 % 2}, {"target": "bug,access"}),
        ("json", lambda n: {"desk": "ab"[n % 2], "urgency": "xyz"[n % 3]}, {"target": "desk,urgency"}),
        ("entities", lambda n: {"label": [[0, 3, "WORD"]] * (n % 3 == 1)}, {}),
    ],
)
def test_the_shape_of_a_made_target_is_found(registry, tmp_path, shape, cells, options):
    path = write(tmp_path / "a.csv", [{"text": text} | cells(n) for n, (text, _) in enumerate(ROWS)])
    assert check_data(path, options=options, registry=registry)["shape"] == shape


def test_a_held_out_row_that_is_too_long_is_counted(cli, tiny_models, tmp_path):
    rows = [{"text": f"row {n}", "label": "ab"[n % 2], "split": ["train", "test"][n > 19]} for n in range(24)]
    for row in (*rows[:3], rows[-1]):
        row["text"] += " long" * 600
    data, model = write(tmp_path / "a.csv", rows), tiny_models(max_position_embeddings=512)
    assert cli("train", "--data", data, "--model", model, "--steps", 5, "--out", tmp_path / "run").code == 0
    result = cli("eval", "--adapter", tmp_path / "run", "--rival", "none", "--json").json
    tuned = result["models"][-1]
    assert tuned["n"] == 4 and tuned["metrics"]["accuracy"] <= 0.75


def test_a_run_of_an_earlier_release_reads_its_file_as_it_did(cli, tiny_model, tmp_path):
    data = write(tmp_path / "a.txt", "".join(f"__label__{label} {text}\n" for text, label in ROWS))
    train = ["train", "--data", data, "--model", tiny_model, "--steps", 1, "--out", tmp_path / "run"]
    assert cli(*train, "-o", "layout=none").code == 0
    for path in (tmp_path / "run/run.json", tmp_path / "run/adapter/tunewright.json"):
        record = json.loads(path.read_text())
        del record.get("config", record.get("settings"))["options"]["layout"]
        path.write_text(json.dumps(record | {"format_version": 1}))
    assert cli("eval", "--adapter", tmp_path / "run", "--json").json["metric"] == "logprob"
