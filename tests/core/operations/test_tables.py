"""Every function takes a table where it takes a file, and a run's result where it takes an adapter."""

import json

import pandas as pd
import pytest

import tunewright
from tests.label_files import label_rows, read_jsonl, write_jsonl
from tunewright import JudgeOptions, Plugin, Reply, RunResult

ROWS = label_rows(range(2000, 2020))


@pytest.fixture(params=[pd.DataFrame, list])
def table(request):
    return request.param


def test_a_table_is_checked_and_converted_as_its_file_is(table, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    report = tunewright.check_data(table(ROWS), against=table(ROWS[:3]))
    assert (report["rows"], report["labels"]) == (20, tunewright.check_data(file)["labels"])
    assert list(tunewright.convert_data(table(ROWS))) == list(tunewright.convert_data(file))


def test_a_table_is_saved_beside_the_recipe_that_is_drafted_for_it(table, tiny_model, tmp_path):
    text = tunewright.draft_recipe(table(ROWS), folder=tmp_path, model=tiny_model)
    [saved] = tmp_path.rglob("*.jsonl")
    assert read_jsonl(saved.read_text()) == ROWS and f'"{saved.relative_to(tmp_path)}"' in text


def test_a_table_is_labelled_rolled_out_and_ranked(table, registry, label_run, tmp_path):
    class Judge:
        async def complete(self, messages):
            return Reply(json.dumps({"reasoning": "It fits.", "score": 1, "label": "first"}))

    registry.add("judge", Plugin("fake", lambda options, context: Judge(), JudgeOptions))
    judged = {"judge": "fake:model", "registry": registry}
    texts = table([{"text": row["text"]} for row in ROWS])
    assert (
        tunewright.label_file(texts, tmp_path / "a.jsonl", labels=["first", "second"], **judged)["rows"] == 20
    )
    assert (
        tunewright.roll_out(tmp_path / "b.jsonl", data=table(ROWS), adapter=label_run, limit=2)["episodes"]
        == 2
    )
    episodes = table(read_jsonl((tmp_path / "b.jsonl").read_text()))
    assert tunewright.rank_file(episodes, tmp_path / "c.jsonl", **judged)["scored"] == 2


def test_a_result_is_loaded_evaluated_and_predicted_with(table, label_run, tmp_path):
    result = RunResult(label_run, {}, None)
    with tunewright.load(result) as model:
        assert [each.text for each in model.predict(table(ROWS[:2]))] == ["first", "second"]
    now = table([{"text": row["text"], "prediction": "first"} for row in ROWS])
    keywords = {"data": table(ROWS), "predictions": {"now": now}, "rivals": ["none"]}
    rivals = tunewright.evaluate_models(result, out=tmp_path / "eval", **keywords)["baselines"]
    assert {rival["name"]: rival["metrics"]["accuracy"] for rival in rivals}["now"] == 0.5
    assert tunewright.predict_file(result, table(ROWS), tmp_path / "answers.csv")["rows"] == 20
