import csv
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas
import pytest

import tunewright
from tests.label_files import LABELS, label_rows, read_jsonl, with_threshold, write_csv, write_jsonl
from tunewright import Context, Job, Settings, evaluate_models, train_adapter
from tunewright.chat.local import LocalModel
from tunewright.tuned.model import TunedModel
from tunewright_tasks.should_respond import build_messages

CASES = Path(__file__).parents[1] / "data/cases"


@pytest.fixture(scope="module")
def model(label_run):
    with tunewright.load(label_run) as model:
        yield model


@pytest.fixture
def asked(monkeypatch):
    """The requests that reach the model."""
    requests, complete = [], LocalModel.complete
    monkeypatch.setattr(LocalModel, "complete", lambda self, r: requests.append(r) or complete(self, r))
    return requests


def test_every_row_comes_back_in_order_with_its_own_columns(cli, label_run, tmp_path):
    texts = ["501 b", "502 a", "501 b", "", "x" * 20_000, "504 a"]
    rows = [{"Ticket No": str(n), "Text": text, "prediction": "old"} for n, text in enumerate(texts)]
    outcome = cli("predict", label_run, write_csv(tmp_path / "new.csv", rows))
    answers = read_jsonl(outcome.out)
    assert [(row["Ticket No"], row["Text"]) for row in answers] == [(r["Ticket No"], r["Text"]) for r in rows]
    assert [row["prediction"] for row in answers] == ["second", "first", "second", None, None, "first"]
    assert {(row["previous_prediction"], row["accepted"]) for row in answers} == {("old", None)}
    assert 0.5 < answers[0]["confidence"] <= 1 and "error" not in answers[0]
    assert "empty" in answers[3]["error"] and "longer than" in answers[4]["error"]
    assert outcome.code == 0 and "2 of 6 rows have an error" in outcome.err


def test_a_line_that_cannot_be_read_keeps_its_place(cli, label_run, tmp_path):
    (tmp_path / "new.jsonl").write_text('{"text": "1 b"}\n{"text": oops}\n{"text": "2 a"}\n')
    answers = read_jsonl(cli("predict", label_run, tmp_path / "new.jsonl").out)
    assert [row["prediction"] for row in answers] == ["second", None, "first"]
    assert "line 2" in answers[1]["error"] and answers[1]["raw_row"] == '{"text": oops}'


def test_malformed_and_empty_rows_come_back_in_their_place_with_their_cells(cli, label_run, tmp_path):
    lines = ["Id,Text", "1,501 b", ",", "3,too,wide", "4", "", '5,"unclosed', "6,502 a", ",", "", ""]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    answers = read_jsonl(cli("predict", label_run, tmp_path / "new.csv").out)
    assert [(row["Id"], row["Text"], row["prediction"]) for row in answers] == [
        ("1", "501 b", "second"),
        ("", "", None),
        ("3", "too", None),
        ("4", "", None),
        ("5", '"unclosed', None),
        ("6", "502 a", "first"),
        ("", "", None),
    ]
    assert answers[2]["column_3"] == "wide" and all(row["error"] for row in answers if not row["prediction"])


@pytest.mark.parametrize(("name", "header"), [("new.csv", "text\n"), ("new.txt", "")])
def test_a_blank_line_between_the_texts_of_one_column_is_a_row(cli, label_run, tmp_path, name, header):
    (tmp_path / name).write_text(f"{header}501 b\n\n\n502 a\n\n")
    answers = read_jsonl(cli("predict", label_run, tmp_path / name).out)
    assert [row["text"] for row in answers] == ["501 b", "", "", "502 a"]


def test_it_answers_as_the_evaluation_did(model, label_run, tmp_path):
    evaluate_models([label_run], out=tmp_path, rivals=["none"])
    episodes = [e for e in read_jsonl((tmp_path / "episodes.jsonl").read_text()) if e["model"] == "sorter"]
    answers = model.predict(episode["messages"][0]["content"] for episode in episodes)
    assert [answer.text for answer in answers] == [episode["messages"][-1]["content"] for episode in episodes]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "501 b\n502 a\n"),
        ("other-name.csv", "Ticket\n501 b\n502 a\n"),
        ("usual-name.csv", "id,message,agent\n1,501 b,Ann\n2,502 a,Bo\n"),
        ("labelled.tsv", "text\tlabel\n501 b\t\n502 a\twrong\n"),
        (
            "chats.jsonl",
            '{"messages": [{"role": "user", "content": "501 b"}, {"role": "assistant", "content": "x"}]}\n'
            '{"messages": [{"role": "user", "content": "502 a"}]}\n',
        ),
    ],
)
def test_the_input_is_found_in_files_of_other_layouts(cli, label_run, tmp_path, asked, name, content):
    (tmp_path / name).write_text(content)
    assert cli("predict", label_run, tmp_path / name).code == 0
    assert [list(r.messages) for r in asked] == [[{"role": "user", "content": t}] for t in ("501 b", "502 a")]


def test_a_file_of_nothing_but_ids_is_not_answered(cli, label_run, tmp_path):
    outcome = cli("predict", label_run, write_csv(tmp_path / "new.csv", [{"id": "501"}, {"id": "502"}]))
    assert outcome.code == 2 and "-o input=COLUMN" in outcome.err


def test_an_unclear_input_is_asked_for(cli, label_run, tmp_path):
    file = write_csv(tmp_path / "new.csv", [{"left": "501 b", "right": "502 a"}])
    outcome = cli("predict", label_run, file)
    assert outcome.code == 2 and "-o input=COLUMN" in outcome.err
    assert json.loads(cli("predict", label_run, file, "-o", "input=right").out)["prediction"] == "first"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("multiple-choice.csv", {}),
        ("title-body-label.csv", {"input": "title,body"}),
        ("system-col.csv", {}),
        ("chatml-prompt-pairs.jsonl", {}),
        ("gemini-contents.jsonl", {}),
        ("xlam.jsonl", {}),
        ("reviews.xlsx", {}),
    ],
)
def test_a_row_gets_the_prompt_that_it_had_in_training(cli, tiny_model, tmp_path, asked, name, options):
    copy = Path(shutil.copy(CASES / name, tmp_path))
    train_adapter(tmp_path / "run", data=copy, model=tiny_model, steps=1, options=options)
    with Context(Settings(data=str(copy), options=options)) as context:
        trained = list(Job(context).task.open_file(str(copy)).read())
    copy.unlink()
    cli("predict", tmp_path / "run", CASES / name, "--max-tokens", 1)
    assert [(list(r.messages), r.tools) for r in asked] == [(list(e.messages), e.tools) for e in trained]


def test_standard_input_is_read(cli, label_run, monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, b'{"text": "501 b"}\n{"text": "502 a"}\n')
    os.close(writing)
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        lines = cli("predict", label_run, "-", "--format", "csv").out.splitlines()
    assert [line.split(",")[:2] for line in lines] == [
        ["text", "prediction"],
        ["501 b", "second"],
        ["502 a", "first"],
    ]


def test_a_cell_stays_text_in_a_spreadsheet(cli, label_run, tmp_path):
    cells = ["=1+1", "@home", "+49 30 1", "-2+3", "-1.5", 'Zoë, "hi"\nthere']
    file = write_jsonl(
        tmp_path / "new.jsonl", [{"text": text} for text in cells] + [{"text": "a", "=late": [1]}]
    )
    assert cli("predict", label_run, file, "--out", tmp_path / "out.csv").code == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as written:
        header, *rows = csv.reader(written)
    assert header == ["text", "'=late", "prediction", "confidence", "accepted"]
    assert [row[0] for row in rows[:6]] == ["'=1+1", "'@home", "'+49 30 1", "'-2+3", *cells[4:]]
    assert rows[6][1] == "[1]"


def test_an_interrupted_file_is_finished_by_the_same_command(cli, label_run, tmp_path, monkeypatch, asked):
    rows, out = label_rows(range(400, 700)), tmp_path / "out.jsonl"
    command, answer = (
        ["predict", label_run, write_csv(tmp_path / "new.csv", rows), "--out", out],
        TunedModel.answer,
    )

    def interrupted(self, *given):
        if asked:
            raise KeyboardInterrupt
        return answer(self, *given)

    with monkeypatch.context() as patch:
        patch.setattr(TunedModel, "answer", interrupted)
        assert cli(*command).code == 130 and not out.exists()
    with (tmp_path / "out.jsonl.partial").open("a") as partial:
        partial.write('{"input": "cut sh')
    assert "other settings" in cli(*command, "--constraint", "none").err
    write_csv(tmp_path / "new.csv", rows[1:])
    assert "Row 1 of" in cli(*command).err
    write_csv(tmp_path / "new.csv", rows)
    assert cli(*command).code == 0 and len(asked) == 300
    assert [(row["text"], row["prediction"]) for row in read_jsonl(out.read_text())] == [
        tuple(r.values()) for r in rows
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", "out.jsonl"]
    assert "never overwritten" in cli(*command).err


def test_the_threshold_decides_unless_the_interface_is_overridden(cli, label_run, tmp_path):
    file = write_csv(tmp_path / "new.csv", label_rows([501]))
    confidence = json.loads(cli("predict", label_run, file).out)["confidence"]
    for threshold, accepted in ((confidence - 1e-6, True), (confidence + 1e-6, False)):
        adapter = with_threshold(label_run, tmp_path / "adapter", threshold)
        assert json.loads(cli("predict", adapter, file).out)["accepted"] is accepted
    outcome = cli("predict", adapter, file, "--constraint", "choices:x,y")
    assert json.loads(outcome.out)["accepted"] is None and "it is not used" in outcome.err


def test_a_reply_that_was_cut_off_is_never_accepted(label_run, tmp_path):
    with tunewright.load(with_threshold(label_run, tmp_path / "adapter", 1e-9), max_tokens=2) as model:
        [answer] = model.predict("501 b")
    assert (answer.text, answer.accepted) == ("se", False) and "cut off" in answer.error


def test_threads_get_their_own_answers(model):
    lots = [label_rows(range(start, start + 20)) for start in range(400, 480, 11)]
    with ThreadPoolExecutor(len(lots)) as pool:
        answers = list(pool.map(lambda rows: model.predict([row["text"] for row in rows]), lots))
    assert [[a.value for a in lot] for lot in answers] == [[row["label"] for row in rows] for rows in lots]


def test_python_takes_texts_chats_rows_and_tables(model):
    items = ["502 a", [{"role": "user", "content": "501 b"}], {"text": "502 a", "id": 1}, None, "\ud800"]
    answers = model.predict(items)
    assert [answer.text for answer in answers] == [*LABELS, "first", None, None]
    assert [bool(answer.error) for answer in answers] == [False] * 3 + [True] * 2
    table = pandas.DataFrame(label_rows([502, 501]))
    assert [[a.text for a in model.predict(given)] for given in (table, table["text"])] == [list(LABELS)] * 2


def test_the_value_of_a_json_reply_is_parsed(label_run, tmp_path):
    schema = {
        "type": "object",
        "properties": {"ok": {"const": True}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    with tunewright.load(label_run, constraint=tunewright.JsonSchema(schema)) as model:
        assert model.predict("hi")[0].value == {"ok": True}


def test_a_task_poses_its_own_rows_and_reads_its_own_replies(tiny_model, tmp_path, asked):
    train_adapter(
        tmp_path / "run", task="should-respond", model=tiny_model, steps=1, options={"train_rows": 8}
    )
    history = [{"speaker": "Ann", "text": "Vega, hello"}]
    with tunewright.load(tmp_path / "run") as model:
        [answer] = model.predict([{"agent": "Vega", "history": history}])
    assert list(asked[0].messages) == build_messages("Vega", history)
    assert answer.text == f"<response><action>{answer.value}</action></response>"


def test_mlx_gives_the_same_answers_from_any_thread(model, label_run):
    pytest.importorskip("mlx_lm")
    with tunewright.load(label_run, backend="mlx") as other, ThreadPoolExecutor(2) as pool:
        [one], [two] = pool.map(other.predict, ["501 b", "502 a"])
    expected = model.predict(["501 b", "502 a"])
    assert [one.confidence, two.confidence] == pytest.approx([a.confidence for a in expected], abs=1e-4)
