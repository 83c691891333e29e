import json
import shutil

import pytest

from tests.label_files import label_rows, write_csv, write_jsonl
from tunewright import evaluate_models, list_runs, load_adapter, train_adapter


def split_of(run):
    return json.loads((run / "split.json").read_text())


def test_further_files_join_the_training_rows_and_move_no_test_row(cli, tiny_model, tmp_path):
    rows = [{"ticket": row["text"], "queue": row["label"]} for row in label_rows(range(100, 200))]
    columns = "-o", "input=ticket", "-o", "target=queue"
    train = (
        "train",
        "--model",
        tiny_model,
        "--steps",
        1,
        *columns,
        "--data",
        write_csv(tmp_path / "rows.csv", rows),
    )
    recorded = [
        {
            "messages": [
                {"role": "user", "content": row["text"]},
                {"role": "assistant", "content": row["label"]},
            ],
            "score": 1,
            "label_source": "model-labelled",
        }
        for row in label_rows(range(100, 230))
    ]
    more = "--data", write_jsonl(tmp_path / "recorded.jsonl", recorded)
    outcome = cli(*train, *more, "--out", tmp_path / "a/both")
    assert outcome.code == 0 and "15 rows of" in outcome.err, outcome.err
    shutil.move(tmp_path / "a", tmp_path / "apart")
    assert cli(*train, "--out", tmp_path / "b/first").code == 0
    both, first = split_of(tmp_path / "apart/both"), split_of(tmp_path / "b/first")
    assert (both["test"], both["validation"]) == (first["test"], first["validation"])
    assert len(load_adapter(tmp_path / "apart/both").trained_rows) == 85 + 30
    result = evaluate_models([tmp_path / "apart/both"], rivals=["none", "tfidf"])
    assert (result["models"][-1]["n"], result["models"][-1]["trained_on"], result["rival_rows"]) == (
        10,
        0,
        200,
    )
    assert "takes one --data" in cli("eval", "--adapter", tmp_path / "b/first", *more, *more).err


def test_runs_are_listed_with_state_conclusion_and_differences(cli, label_run, tiny_model, tmp_path):
    data = label_run.parent / "rows.csv"
    train_adapter(tmp_path / "slow", data=data, model=tiny_model, steps=1, lr=1e-5)
    train_adapter(tmp_path / "fast", data=data, model=tiny_model, steps=1, lr=1e-3)
    evaluate_models([tmp_path / "slow"], out=tmp_path / "evals/slow")
    record = json.loads((tmp_path / "fast/run.json").read_text())
    (tmp_path / "fast/run.json").write_text(json.dumps(record | {"status": "running"}))
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/run.json").write_text("{")
    runs = {run["name"]: run for run in list_runs(tmp_path)}
    states = {"broken": "damaged", "slow": "done", "fast": "killed", "evals/slow": "done"}
    assert {name: run["state"] for name, run in runs.items()} == states
    assert [runs[name]["settings"] for name in ("slow", "fast")] == [{"sft.lr": 1e-5}, {"sft.lr": 1e-3}]
    assert runs["slow"]["conclusion"]["rival"] == "tfidf" and runs["fast"]["conclusion"] is None
    assert runs["slow"]["data"] == [str(data)]
    assert "sft.lr=0.001" in cli("runs", tmp_path).out
    assert cli("runs", tmp_path / "absent").code == 2


def test_a_learning_curve_scores_the_adapter_and_tfidf_on_growing_samples(
    cli, label_run, tiny_model, tmp_path
):
    data = "--data", label_run.parent / "rows.csv", "--model", tiny_model, "-o", "train.lr=0.003"
    command = "learning-curve", *data, "--points", 3, "--out", tmp_path / "curve"
    curve = cli(*command, "--json").json
    assert [(point["rows"], point["tfidf"]) for point in curve["points"]] == [(42, 1), (85, 1), (170, 1)]
    evaluated = json.loads((tmp_path / "curve/eval.json").read_text())["models"][1:]
    scores = [model["metrics"]["accuracy"] for model in evaluated]
    assert [point["adapter"] for point in curve["points"]] == scores
    assert curve["last_step"]["adapter"]["delta"] == pytest.approx(scores[2] - scores[1])
    assert "from 85 to 170 rows" in cli(*command, "--resume").out.splitlines()[-1]
    assert "from 85 to 170 rows" in (tmp_path / "curve/learning-curve.html").read_text()
