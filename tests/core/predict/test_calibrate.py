import json
import shutil

import httpx2
import pytest

import tunewright
from tests.label_files import LABELS, label_rows, read_jsonl, write_csv, write_jsonl
from tunewright import calibrate_adapter, evaluate_models, load_adapter, run_recipe, train_adapter
from tunewright.tuned.calibration import read_calibration
from tunewright_publish import export_adapter, serve_adapters

FRESH = label_rows(range(400, 500))


@pytest.fixture
def run(label_run, tmp_path):
    return shutil.copytree(label_run, tmp_path / "sorter")


def test_the_threshold_is_stored_and_used(cli, run, tmp_path):
    result = cli(
        "calibrate", run, "--max-error", 0.05, "--data", write_csv(tmp_path / "new.csv", FRESH), "--json"
    ).json
    assert (result["coverage"], result["max_error"], result["rows"]) == (1, 0.05, 100)
    with tunewright.load(run) as model:
        answers = model.predict([row["text"] for row in FRESH])
        assert model.threshold == result["threshold"] == pytest.approx(min(a.confidence for a in answers))
    assert sum(answer.accepted for answer in answers) >= 99
    page = (run / "calibration.html").read_text()
    assert "Error against coverage" in page and "drawn like the calibration rows" in page


def test_without_data_it_uses_the_test_rows_and_says_how_many_it_needs(cli, run):
    outcome = cli("calibrate", run, "--max-error", 0.05, "--json")
    assert outcome.code == 1 and "test rows are used" in outcome.err and "at least 59 rows" in outcome.err
    assert (json.loads(outcome.out)["threshold"], json.loads(outcome.out)["rows"]) == (None, 20)
    assert read_calibration(load_adapter(run)) is None
    outcome = cli("calibrate", run, "--max-error", 0.2)
    assert "With 95% confidence, under 20% of accepted" in outcome.out.splitlines()[-1]


def test_rows_that_taught_or_chose_the_adapter_are_left_out(tiny_model, tmp_path):
    rows = label_rows(range(100, 300))
    train_adapter(tmp_path / "run", data=rows, model=tiny_model, steps=2, validate_every=1)
    result = calibrate_adapter(tmp_path / "run", data=rows + FRESH[:5] + FRESH[:2])
    assert result["rows"] == 20 + 5 + 2
    assert result["left_out"] == {"trained_on": 170, "chose_checkpoint": 10, "not_audited": 0}
    related = [row | {"text": row["text"].upper() + "!"} for row in rows]
    assert calibrate_adapter(tmp_path / "run", data=related)["left_out"] == result["left_out"]


def test_an_export_is_not_certified_on_rows_that_it_may_have_seen(cli, label_run, tiny_model, tmp_path):
    export_adapter(label_run, tmp_path / "peft", format="peft")
    data = write_csv(tmp_path / "mixed.csv", label_rows(range(290, 330)))
    command = ["calibrate", tmp_path / "peft", "--model", tiny_model, "--data", data, "--max-error", 0.2]
    for flags in ([], ["--train-data", tmp_path / "misspelt.csv"]):
        assert cli(*command, *flags).code == 2
    assert not load_adapter(tmp_path / "peft").record.calibration
    assert cli(*command, "--json", "--train-data", label_run.parent / "rows.csv").json["rows"] == 30
    assert cli(*command, "--json", "--train-data", "none").json["rows"] == 40


def test_an_adapter_runs_in_the_precision_of_its_threshold(cli, run, tmp_path):
    calibrate_adapter(run, data=FRESH[:30], max_error=0.2, options={"backend.dtype": "float16"})
    file = write_csv(tmp_path / "new.csv", FRESH[:5])
    assert None not in {row["accepted"] for row in read_jsonl(cli("predict", run, file).out)}
    other = cli("predict", run, file, "-o", "backend.dtype=float32")
    assert {row["accepted"] for row in read_jsonl(other.out)} == {None} and "in float16" in other.err
    with serve_adapters([run], port=0) as server:
        request = {"model": "sorter", "messages": [{"role": "user", "content": "401 b"}]}
        assert httpx2.post(f"{server.url}/chat/completions", json=request).json()["accepted"] is not None


def test_rows_that_fit_no_label_are_errors_when_accepted(run, tmp_path):
    unfit = [{"text": row["text"], "label": "other"} for row in label_rows(range(500, 530))]
    inputs = write_jsonl(tmp_path / "unfit.jsonl", [{"text": row["text"]} for row in unfit])
    for given in ({"data": FRESH + unfit}, {"data": FRESH, "out_of_scope": inputs}):
        result = calibrate_adapter(run, max_error=0.5, **given)
        assert (result["coverage"], result["out_of_scope"], result["error"]) == (1, 30, 30 / 130)


def drifted(rows):
    return [row | {"label": LABELS[row["label"] == "first"]} for row in rows]


@pytest.mark.parametrize("max_error", [0.05, 0.01])
def test_rows_that_refute_the_threshold_withdraw_it(cli, run, tmp_path, max_error):
    calibrate_adapter(run, data=FRESH)
    file = write_csv(tmp_path / "drifted.csv", drifted(label_rows(range(500, 650))))
    outcome = cli("calibrate", run, "--data", file, "--max-error", max_error, "--json")
    assert outcome.code == 1 and "threshold is withdrawn" in outcome.err
    assert json.loads(outcome.out)["withdrawn"] and "withdrawn" in (run / "calibration.html").read_text()
    assert {row["accepted"] for row in read_jsonl(cli("predict", run, file).out)} == {None}


def test_rows_that_neither_show_nor_refute_a_bound_leave_the_threshold(run):
    earlier, more = calibrate_adapter(run, data=FRESH)["threshold"], label_rows(range(500, 560))
    for rows in (drifted(more[:10]), drifted(more[:4]) + more[4:]):
        result = calibrate_adapter(run, data=rows)
        assert (result["threshold"], result["withdrawn"]) == (None, False)
    assert read_calibration(load_adapter(run)).threshold == earlier


def test_every_repeat_of_a_wrong_row_counts(run):
    with tunewright.load(run) as model:
        _, surest = max(zip([a.confidence for a in model.predict(FRESH)], range(100), strict=True))
    rows = label_rows(range(500, 700)) + drifted([FRESH[surest]]) * 100
    result = calibrate_adapter(run, data=rows)
    assert (result["rows"], result["threshold"]) == (300, None)


def test_related_rows_count_as_one_and_audited_repeats_as_many(run):
    tickets = [row | {"conversation_id": f"c{n // 10}"} for n, row in enumerate(FRESH)]
    assert "100, which count as 10 " in calibrate_adapter(run, data=tickets)["problem"]
    assert "100, which count as 10 " in calibrate_adapter(run, data=FRESH[:10] * 10)["problem"]
    audited = [row | {"label_source": "model", "metadata": {"audit": True}} for row in FRESH[:10] * 10]
    result = calibrate_adapter(run, data=audited)
    assert (result["coverage"], result["rows"], result["groups"]) == (1, 100, 100)


def test_tries_that_share_rows_divide_the_risk(label_run, run, tmp_path):
    rows = label_rows(range(400, 470))
    first = calibrate_adapter(run, data=rows[:65])
    assert calibrate_adapter(run, data=rows[:65])["threshold"] == first["threshold"] > 0
    assert "after the earlier tries" in calibrate_adapter(run, data=rows)["problem"]
    assert calibrate_adapter(shutil.copytree(label_run, tmp_path / "untried"), data=rows)["threshold"]
    assert calibrate_adapter(run, data=label_rows(range(400, 520)))["threshold"]
    assert calibrate_adapter(run, data=label_rows(range(600, 659)), max_error=0.05).get("curve")


def test_further_training_drops_the_threshold(run, tmp_path):
    calibrate_adapter(run, data=FRESH)
    more = train_adapter(tmp_path / "more", start=run, steps=1, lr=1e-5)
    assert not load_adapter(more.folder).record.calibration


def test_reports_and_the_card_show_it_and_it_travels(cli, label_run, tmp_path):
    stages = {"stages": [{"kind": "sft", "from": str(label_run), "steps": 1}, {"kind": "eval"}]}
    run = run_recipe(label_run, tmp_path / "run", overrides=stages).folder
    for max_error in (0.1, 0.05):
        result = calibrate_adapter(run, data=FRESH, max_error=max_error)
    evaluate_models([run], out=tmp_path / "eval", rivals=["none"])
    for page in (run / "report.html", tmp_path / "eval/report.html"):
        assert page.read_text().count("Error against coverage") == 1 and "under 5% of" in page.read_text()

    assert cli("publish", run, tmp_path / "release", "--publisher", "folder", "--allow-unproven").code == 0
    card = (tmp_path / "release/README.md").read_text()
    assert "| 100% | 0.0% |" in card and "If the inputs drift" in card
    for format in ("peft", "mlx", "merged"):
        export_adapter(run, tmp_path / format, format=format)
    for folder in ("release", "peft", "mlx"):
        assert read_calibration(load_adapter(tmp_path / folder)).threshold == result["threshold"]
    assert not (tmp_path / "merged/calibration.json").exists()  # it was not measured on that model


def test_a_job_without_right_answers_is_refused(cli, tiny_model, tmp_path):
    train_adapter(tmp_path / "run", task="sales", model=tiny_model, steps=1, limit=1)
    outcome = cli("calibrate", tmp_path / "run")
    assert outcome.code == 2 and "answered in one reply" in outcome.err
