"""Which rows and which rivals a comparison has."""

import json
import shutil

import pytest

from tests.label_files import label_rows, write_csv, write_jsonl
from tunewright import InputError, calibrate_adapter, evaluate_models, train_adapter
from tunewright.evaluate import conclusion_sentence, display

ALONE = {"rivals": ["none"]}


@pytest.fixture(scope="module")
def label_run(label_run, tmp_path_factory):
    """A copy, since an evaluation is kept in its adapter's run."""
    folder = tmp_path_factory.mktemp("fair")
    shutil.copy(label_run.parent / "rows.csv", folder)
    return shutil.copytree(label_run, folder / label_run.name)


def asked(folder, model):
    lines = map(json.loads, (folder / "episodes.jsonl").read_text().splitlines())
    return [line["example"] for line in lines if line["model"] == model]


def test_rows_that_were_trained_on_are_left_out_and_counted(label_run, cli, tmp_path):
    outcome = cli(
        "eval", "--adapter", label_run, "--data", label_run.parent / "rows.csv", "--rival", "none", "--json"
    )
    tuned = outcome.json["models"][-1]
    assert outcome.json["left_out"]["trained_on"] == 170 and "170 of the 200 rows are left out" in outcome.err
    assert (tuned["n"], tuned["trained_on"]) == (200 - sum(outcome.json["left_out"].values()), 0)


def test_rows_that_chose_the_checkpoint_are_left_out(label_run, tiny_model, tmp_path):
    data = label_run.parent / "rows.csv"
    run = train_adapter(tmp_path / "run", data=data, model=tiny_model, steps=2, validate_every=1).folder
    assert evaluate_models([run], data=data, limit=2, **ALONE)["left_out"]["chose_checkpoint"] == 10
    assert evaluate_models([run], split="validation", **ALONE)["models"][0]["n"] == 10


def test_with_only_seen_rows_or_their_relatives_it_stops(label_run, tmp_path):
    evaluate_models([label_run], data=label_run.parent / "rows.csv", out=tmp_path / "all", **ALONE)
    unseen = {example["row"]["text"] for example in asked(tmp_path / "all", "base")}
    seen = [row for row in label_rows(range(100, 110)) if row["text"] not in unseen]
    data = write_csv(tmp_path / "seen.csv", [row | {"text": f"{row['text'].upper()}!"} for row in seen])
    with pytest.raises(InputError, match="has seen each of the"):
        evaluate_models([label_run], data=data, **ALONE)


def test_the_limit_counts_the_rows_that_are_kept(label_run):
    result = evaluate_models([label_run], data=label_run.parent / "rows.csv", limit=12, **ALONE)
    assert result["models"][0]["n"] == 12


def test_an_adapter_from_elsewhere_has_seen_the_rows_named_as_its_training_data(label_run, tmp_path):
    (tmp_path / "theirs").mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(label_run / "adapter" / name, tmp_path / "theirs")
    data = write_csv(tmp_path / "test.csv", label_rows(range(290, 306)))
    result = evaluate_models(
        [tmp_path / "theirs"], data=data, train_data=label_run.parent / "rows.csv", **ALONE
    )
    assert (result["left_out"], result["models"][0]["n"]) == ({"trained_on": 10}, 6)


def test_an_adapter_that_lists_no_rows_has_no_verdict_on_a_file(label_run, tiny_model, cli, tmp_path):
    assert cli("export", label_run, "--format", "peft", "--out", tmp_path / "peft").code == 0
    command = [
        "eval",
        "--adapter",
        tmp_path / "peft",
        "--model",
        tiny_model,
        "--rival",
        "none",
        "--limit",
        30,
    ]
    command += ["--data", label_run.parent / "rows.csv", "--require", "better"]
    outcome = cli(*command)
    assert outcome.code == 1 and "no verdict holds" in outcome.err and "--train-data" in outcome.err
    assert cli(*command, "--train-data", "none").code == 0


def test_training_from_an_export_does_not_make_its_rows_known(label_run, tiny_model, cli, tmp_path):
    assert cli("export", label_run, "--format", "peft", "--out", start := tmp_path / "peft").code == 0
    data, old = write_csv(tmp_path / "new.csv", label_rows(range(400, 440))), label_run.parent / "rows.csv"
    for out in (tmp_path / "second", tmp_path / "third"):
        start = train_adapter(out, start=start, data=data, model=tiny_model, steps=1, lr=1e-5).folder
        assert "--train-data" in evaluate_models([start], data=old, limit=2, **ALONE)["withheld"][0]
    with pytest.raises(InputError, match="--train-data"):
        calibrate_adapter(start, data=old)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_the_live_adapter_is_a_rival_on_whichever_base_model(
    label_run, tiny_models, cli, tmp_path, architecture
):
    wrong = write_csv(
        tmp_path / "wrong.csv", [row | {"label": row["text"][-1]} for row in label_rows(range(20))]
    )
    model = tiny_models() if architecture == "llama" else tiny_models(architecture)
    new = train_adapter(tmp_path / "new", data=wrong, model=model, steps=1).folder
    data = write_csv(tmp_path / "test.csv", label_rows(range(300, 340)))
    adapters = ["--adapter", f"live={label_run}", "--adapter", f"new={new}"]
    outcome = cli("eval", *adapters, "--data", data, "--rival", "none", "--require", "better", "--json")
    result = json.loads(outcome.out)
    found, (_, live, _) = result["conclusion"], result["models"]
    assert (outcome.code, found["rival"], found["verdict"]) == (1, "live", "worse")
    assert live["model"] == tiny_models() and live["metrics"]["accuracy"] > 0.9


@pytest.fixture(scope="module")
def forgetful(label_run, tmp_path_factory):
    """The sorter, trained on a file that has only new labels."""
    folder = tmp_path_factory.mktemp("forgetful")
    data = write_csv(
        folder / "rows.csv",
        [{"text": f"{n} c", "label": "third"} for n in range(400, 480)] + [{"text": "d", "label": "fourth"}],
    )
    return train_adapter(folder / "new", start=label_run, data=data, steps=20, lr=3e-3).folder


def test_a_comparison_covers_the_test_rows_of_every_adapter(label_run, forgetful, cli):
    adapters = ["--adapter", f"old={label_run}", "--adapter", forgetful, "--rival", "none"]
    outcome = cli("eval", *adapters, "--require", "better", "--against", "old", "--json")
    result = json.loads(outcome.out)
    _, old, new = result["models"]
    assert (outcome.code, result["withheld"], new["n"]) == (1, [], 28)
    assert (
        old["confusion"]["first"] == {"first": 10} and new["metrics"]["accuracy"] < old["metrics"]["accuracy"]
    )


def test_without_the_other_adapters_test_rows_there_is_no_verdict(label_run, forgetful, tmp_path):
    shutil.copytree(label_run / "adapter", tmp_path / "old")
    record = json.loads((tmp_path / "old/tunewright.json").read_text())
    record["settings"]["data"], record["data_hashes"] = str(tmp_path / "gone.csv"), {}
    (tmp_path / "old/tunewright.json").write_text(json.dumps(record))
    result = evaluate_models([tmp_path / "old", forgetful], **ALONE)
    assert (
        result["conclusion"]["verdict"] == "unclear"
        and "rows of 'old' were not found" in result["withheld"][0]
    )
    data = write_csv(tmp_path / "test.csv", label_rows(range(300, 304)))
    named = evaluate_models([tmp_path / "old", forgetful], data=data, **ALONE)
    assert (named["withheld"], named["models"][0]["n"]) == ([], 4)


def test_each_adapter_reads_its_own_columns_or_there_is_no_verdict(tiny_model, tmp_path):
    rows = [{"title": f"t{n}", "body": f"b{n}", "label": "ab"[n % 2]} for n in range(20)]
    runs = []
    for column in ("title", "body"):
        data = write_csv(tmp_path / f"{column}.csv", [row | {column: f"{row[column]}x"} for row in rows])
        values = {"data": data, "model": tiny_model, "steps": 1, "options": {"input": column}}
        runs.append(train_adapter(tmp_path / column, **values).folder)
    assert not evaluate_models(runs, out=tmp_path / "both", **ALONE)["withheld"]
    assert {example["messages"][0]["content"][0] for example in asked(tmp_path / "both", "title")} == {"t"}
    data = write_csv(tmp_path / "test.csv", [{"body": f"new {label}", "label": label} for label in "ab"])
    assert "other task options" in evaluate_models(runs, data=data, **ALONE)["withheld"][0]


@pytest.mark.parametrize(
    "source", [{"judged_by": {"judge": "big:one"}}, {"metadata": {"labelled_by": "big:one"}}]
)
def test_a_score_on_a_models_labels_is_agreement_with_that_model(label_run, tmp_path, source):
    rows = label_rows(range(300, 310))
    marked = [row | {"label_source": "model-labelled", **source} for row in rows]
    values = {"options": {"input": "text", "target": "label"}, **ALONE}
    result = evaluate_models(
        [label_run], data=write_jsonl(tmp_path / "all.jsonl", marked), out=tmp_path / "out", **values
    )
    assert "agreement with big:one 1.000" in conclusion_sentence(
        result
    ) and "accuracy" not in display.subject(result)
    assert "<h2>Agreement with big:one</h2>" in (tmp_path / "out/report.html").read_text()
    mixed = evaluate_models(
        [label_run], data=write_jsonl(tmp_path / "some.jsonl", marked[:3] + rows[3:]), **values
    )
    assert display.metric_name(mixed) == "accuracy (in part agreement with big:one)"


def test_a_bar_on_the_headline_is_a_gate(label_run, cli):
    command = ["eval", "--adapter", label_run, "--rival", "none", "--limit", 4]
    assert cli(*command, "--at-least", 1).code == 0
    failed = cli(*command, "--at-least", 1.01)
    assert failed.code == 1 and "does not meet --at-least 1.01: its accuracy is 1" in failed.err
    assert cli(*command, "--at-most", 1).code == 2


def test_a_judge_that_trained_the_adapter_measures_agreement_with_itself(
    label_run, judge, registry, tmp_path
):
    judge.script = lambda question: '{"reasoning": "Fine.", "score": 1}'
    shutil.copytree(label_run / "adapter", tmp_path / "judged")
    record = json.loads((tmp_path / "judged/tunewright.json").read_text())
    record["settings"] |= {"judge": "scripted:m", "rewards": ["judge"]}
    (tmp_path / "judged/tunewright.json").write_text(json.dumps(record))
    values = {"rewards": ["judge"], "limit": 2, "registry": registry, **ALONE}
    same, other = (evaluate_models([tmp_path / "judged"], judge=f"scripted:{m}", **values) for m in "mn")
    assert (display.metric_name(same), display.metric_name(other)) == ("agreement with scripted:m", "reward")
