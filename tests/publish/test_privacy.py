"""What stays on this machine when an adapter is published or exported."""

import json
from dataclasses import replace

import pytest

from tunewright import InputError, JsonSchema, evaluate_models, load_adapter, save_adapter, train_adapter
from tunewright.chat.constraints import read_constraint
from tunewright.records.adapter import AdapterRecord, Calibration
from tunewright.tuned.calibration import calibration_fingerprint, read_calibration
from tunewright_publish.privacy import check_clean, shareable
from tunewright_tasks.dataset.schemas import target_schema

FROM_ROWS = ("al@clinic.org", "bo@clinic.org", "lupus", "gout", "Patient file", "zebrawing")
COMMANDS = {
    "publish": lambda run, out: ["publish", run, out, "--publisher", "folder", "--allow-unproven"],
    "peft": lambda run, out: ["export", run, "--format", "peft", "--out", out],
    "mlx": lambda run, out: ["export", run, "--format", "mlx", "--out", out],
}


@pytest.fixture(scope="module")
def clinic(tiny_model, tmp_path_factory):
    """A run on patients' rows with a threshold, and its evaluation."""
    folder = tmp_path_factory.mktemp("clinic")
    answers = [
        {"doctor": "al@clinic.org", "illness": "lupus"},
        {"doctor": "bo@clinic.org", "illness": "gout"},
    ]
    rows = [{"text": f"Patient file {n}", "ward": "zebrawing", "output": answers[n % 2]} for n in range(80)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"input": "text", "target": "output", "slices": "ward"}
    given = {"data": folder / "rows.jsonl", "judge_url": "http://127.0.0.1:9/v1?key=hunter2"}
    train_adapter(folder / "run", model=tiny_model, steps=1, options=options, **given)
    adapter = load_adapter(folder / "run")
    figures = {"threshold": 0.8125, "max_error": 0.1, "coverage": 1, "error": 0, "rows": 50}
    adapter.record.calibration = Calibration(
        **figures,
        curve=[(0.8125, 1, 0)],
        fingerprint=calibration_fingerprint(adapter),
        backend="torch",
        precision="float32",
    )
    adapter.record.write(folder / "run/adapter/tunewright.json")
    evaluate_models(adapters=[folder / "run"], out=folder / "eval", rivals=["none"])
    return folder


def share(cli, command, clinic, out, *flags):
    evidence = ["--evidence", clinic / "eval"] * (command == "publish")
    return cli(*COMMANDS[command](clinic / "run", out), *evidence, *flags)


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("command", COMMANDS)
def test_no_text_of_the_rows_key_path_or_hash_is_shared(cli, clinic, tmp_path, command):
    outcome = share(cli, command, clinic, tmp_path / "out")
    assert outcome.code == 0 and "--include-values" in outcome.err, outcome.err
    assert not list((tmp_path / "out").rglob("split.json"))
    trained, shared = load_adapter(clinic / "run"), contents(tmp_path / "out")
    files = (clinic / "run/adapter").glob("*.txt")
    hashes = [*trained.trained_rows, *(word for file in files for word in file.read_text().split())]
    for private in (*FROM_ROWS, "hunter2", "127.0.0.1", str(clinic.parent), "0.8125", *hashes):
        assert private.encode() not in shared
    schema = read_constraint(load_adapter(tmp_path / "out").record.constraint).schema
    assert schema["properties"] == {"doctor": {"type": "string"}, "illness": {"type": "string"}}


@pytest.mark.parametrize("command", ["publish", "peft"])
def test_values_are_shared_on_request_and_personal_ones_on_a_second(cli, clinic, tmp_path, command):
    refused = share(cli, command, clinic, tmp_path / "out", "--include-values")
    assert (refused.code, list(tmp_path.iterdir())) == (2, [])
    assert "an email address" in refused.err and "al@" not in refused.err.partition("Error")[2]
    assert (
        share(cli, command, clinic, tmp_path / "out", "--include-values", "--allow-personal-data").code == 0
    )
    assert b"lupus" in contents(tmp_path / "out")
    assert (b"zebrawing" in contents(tmp_path / "out")) == (command == "publish")
    assert read_calibration(load_adapter(tmp_path / "out")).threshold == 0.8125


def test_rows_on_the_card_are_checked_too(cli, clinic, tmp_path):
    assert (
        "README.md would hold an email" in share(cli, "publish", clinic, tmp_path / "o", "--examples", 1).err
    )


@pytest.mark.parametrize("format", ["peft", "merged", "gguf"])
def test_personal_data_in_the_system_prompt_stops_an_export(cli, echo_run, tmp_path, format):
    adapter = load_adapter(echo_run)
    save_adapter(
        replace(adapter, record=AdapterRecord(system_prompt="Ring +44 20 7946 0958")), tmp_path / "a"
    )
    export = ["export", tmp_path / "a", "--format", format, "--out", tmp_path / "out"]
    refused = cli(*export)
    assert (refused.code, "a phone number" in refused.err, (tmp_path / "out").exists()) == (2, True, False)
    assert cli(*export, "--allow-personal-data").code == 0


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("Write to\nann.lee+x@mail.acme.co.uk.", "email"),
        ("Call (415) 555-0132", "phone"),
        ("Card 4111 1111 1111 1111", "card"),
        ("Pay to DE89 3704 0044 0532 0130 00", "bank"),
        ("SSN 078-05-1120", "social"),
        ("See https://ann:hunter2@wiki.acme/a", "password"),
        ("See https://wiki.acme/a?api_key=abc", "password"),
        ("Reply as ann@example.com would, at https://acme.org/help?page=2", None),
        ("On 2024-01-15 at 10:30, 1,234,567.89 + 12345678 went to order 4111, card_arrival@2", None),
    ],
)
def test_what_counts_as_personal_data(tmp_path, text, found):
    parts = {"tunewright.json": {"constraint": {"choices": ["other", text]}}}
    if found:
        pytest.raises(InputError, check_clean, parts, tmp_path, False).match(found)
    else:
        check_clean(parts, tmp_path, False)


@pytest.mark.parametrize(
    ("given", "marks", "kept"),
    [("auto", {}, False), ("auto", {"x-from-rows": True}, False), ("schema.json", {}, True)],
)
def test_a_schema_keeps_the_lists_that_its_user_wrote(echo_run, given, marks, kept):
    field = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"enum": ["gout"], **marks}}]}
    schema = JsonSchema({"type": "object", "properties": {"enum": field}})
    record = AdapterRecord(constraint=schema.to_json(), settings={"task": "dataset", "constraint": given})
    shared = shareable(replace(load_adapter(echo_run), record=record), "tiny", False, False).record.constraint
    assert ("gout" in json.dumps(shared)) == kept and "enum" in read_constraint(shared).schema["properties"]


def test_the_card_shows_how_several_columns_make_a_prompt(cli, clinic, tiny_model, tmp_path):
    options = {"input": "text,ward", "target": "output"}
    train_adapter(tmp_path / "run", data=clinic / "rows.jsonl", model=tiny_model, steps=1, options=options)
    card = cli("publish", tmp_path / "run", "ann/a", "--dry-run", "--allow-unproven", "--json").json["card"]
    assert "text: …\n\nward: …" in card and "zebrawing" not in card


def test_a_key_that_one_row_has_is_not_shared(echo_run):
    targets = [json.dumps({"owes": {"Maria Okafor" if n == 0 else "total": n}}) for n in range(20)]
    adapter = load_adapter(echo_run)
    adapter.record.constraint = target_schema(targets).to_json()
    shared = [str(shareable(adapter, None, values, False).record.constraint) for values in (False, True)]
    assert ["Okafor" in schema for schema in shared] == [False, True] and "total" in shared[0]
