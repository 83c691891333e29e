import json
from dataclasses import replace

import pytest

from tests.label_files import write_csv, write_jsonl
from tunewright import Context, Example, InputError, Job, Settings, convert_data
from tunewright.base.earlier_split import EarlierSplit, row_key
from tunewright.base.related import find_groups, is_related, related_keys, related_rows

ENDINGS = ("", ".", "!", "?", "...", "!!", " :)", "?!", " ~", "。")
SIDES = ("train", "validation", "test")


def chat(*turns, system=None, target="x", **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    return Example("row", [{"role": "system", "content": system}] * bool(system) + messages, target, **fields)


def turns(name, opening=()):
    """A chat, as a log has it: one row for each turn."""
    said = [*opening, f"about {name}", "go on", "more", "yes", "thanks"]
    return [chat(*said[:end]) for end in range(1, len(said) + 1, 2)]


def count(examples):
    return len(find_groups(examples).members)


def splits(path, more=(), earlier=None, **options):
    settings = Settings(data=str(path), more_data=list(map(str, more)), options=options)
    return Job(Context(settings.model_copy(update={"earlier_split": earlier}))).task._splits


def crossing(parts, name):
    """The names that rows on two sides have."""
    train, validation, test = ({name(example.row) for example in parts[side]} for side in SIDES)
    assert train and validation and test
    return train & test | train & validation | validation & test


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Where is my card?", "where is my card"),
        ("I don't have an e-mail", "I dont have an email!"),
        ("“Hello”, she said", "Hello she said"),
        ("我的卡丢了。", "我的卡丢了！"),
        ("Orders, 1, 2 and 3", "Orders 1 2 and 3"),
        ("Order 5, please", "Order 5 please."),
    ],
)
def test_punctuation_makes_no_other_row(first, second):
    assert count([chat(first), chat(second)]) == 1 and is_related(chat(first), related_keys([chat(second)]))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2-3", "2*3"),
        ("1.5 kg", "15 kg"),
        ("sort 1 23", "sort 12 3"),
        ("👍", "👎"),
        ("कम", "काम"),
        ("a", "a b"),
    ],
)
def test_marks_that_carry_the_meaning_do(first, second):
    assert count([chat(first), chat(second)]) == 2
    assert not is_related(chat(first), related_keys([chat(second)]))


def test_rows_that_ask_about_their_punctuation_stay_apart():
    brackets = [f"{n:06b}".replace("0", "(").replace("1", ")") for n in range(64)]
    assert count([chat(f"Balanced? {each}", target=each.count("(") == 3) for each in brackets]) == 64


def test_the_turns_of_a_chat_are_one_group_and_a_greeting_joins_none():
    assert count([row for n in range(50) for row in turns(n)]) == 50
    greeted = [row for n in range(50) for row in turns(n, ["Hi", "Hello"])]
    assert count(greeted) == 50 + 1
    assert not is_related(turns("new", ["Hi", "Hello"])[-1], related_keys(greeted))


def test_a_chat_that_is_written_as_one_text_has_turns_too():
    texts = [f"User: on {n}" + "\nAgent: yes\nUser: more" * turn for n in range(20) for turn in range(3)]
    assert count(list(map(chat, texts))) == 20


def test_shared_examples_before_the_question_relate_nothing():
    assert count([chat("2+2", "4", f"{n}+1") for n in range(5)]) == 5


@pytest.mark.parametrize("trained", range(3))
def test_any_turn_of_a_trained_chat_is_known_in_another_file(trained):
    keys = related_keys([turns(n)[trained] for n in range(30)])
    assert all(is_related(row, keys) for row in turns(7))
    assert not any(is_related(row, keys) for row in turns(99))


def test_an_id_is_known_in_another_file_unless_it_only_numbers_the_rows():
    def row(n, column, id):
        return chat(f"text {n}", group_ids={column: id})

    keys = related_keys([row(n, "customer_id", f"c{n // 3}") for n in range(30)])
    assert is_related(row(50, "customerid", "c4"), keys) and not is_related(
        row(50, "customer_id", "c40"), keys
    )
    numbered = related_keys([row(n, "ticket_id", f"t-{n}") for n in range(30)])
    assert not is_related(row(50, "ticket_id", "t-4"), numbered)


def test_an_older_adapter_that_has_seen_one_row_has_seen_its_group():
    rows = [chat("one"), chat("one!"), chat("two")]
    assert related_rows(rows, {row_key(rows[0])}) == [True, True, False]


@pytest.fixture
def endings(tmp_path):
    rows = [{"text": f"text {n}{end}", "label": "ab"[n % 2], "n": n} for n in range(60) for end in ENDINGS]
    return write_csv(tmp_path / "endings.csv", rows)


def test_the_split_keeps_relatives_together_and_says_so(endings, caplog):
    caplog.set_level("INFO")
    assert not crossing(splits(endings), lambda row: row["n"])
    assert "600 rows form 60 groups, by the same prompt but for case, spacing or punctuation" in caplog.text
    assert crossing(splits(endings, group="none"), lambda row: row["n"])


@pytest.mark.parametrize(
    "column", ["conversation_id", "threadId", "scenario_id", "Ticket No.", "customer", "metadata"]
)
def test_a_column_of_ids_is_found(tmp_path, column, caplog):
    def id(n):
        return {"user_id": n} if column == "metadata" else f"c{n}"

    rows = [{"text": f"text {n}", "label": "ab"[n % 2], column: id(n // 5)} for n in range(300)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert not crossing(splits(path), lambda row: json.dumps(row[column]))
    assert "does not see" not in caplog.text
    assert crossing(splits(path, group="none"), lambda row: json.dumps(row[column]))
    converted = write_jsonl(tmp_path / "converted.jsonl", convert_data(path))
    assert not crossing(splits(converted), lambda row: int(row["messages"][0]["content"][5:]) // 5)


def test_a_converted_record_keeps_its_audit_out_of_training(tmp_path):
    rows = [
        {"text": f"text {n}", "label": "ab"[n % 2], "label_source": "model-labelled"}
        | {"metadata": {"audit": n < 30}}
        for n in range(100)
    ]
    converted = write_jsonl(tmp_path / "b.jsonl", convert_data(write_jsonl(tmp_path / "a.jsonl", rows)))
    kept = [example.row for side in splits(converted).values() for example in side]
    assert [row["label_source"] for row in kept] == ["model-labelled"] * 70


def test_any_column_can_be_named(tmp_path):
    rows = [{"text": f"text {n}", "label": "ab"[n % 2], "shop": n // 5} for n in range(300)]
    path = write_csv(tmp_path / "a.csv", rows)
    assert crossing(splits(path), lambda row: row["shop"])
    assert not crossing(splits(path, group="shop"), lambda row: row["shop"])
    with pytest.raises(InputError, match="no column 'shpo'"):
        splits(path, group="shpo")


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        ("account_id", ["7"]),
        ("age_group", ["18-25", "26-40"]),
        ("user_id", ["", "anonymous", "NULL"]),
        ("customer", ["new", "old"]),
    ],
)
def test_what_is_no_id_groups_nothing(tmp_path, column, ids):
    rows = [{"text": f"text {n}", "label": "ab"[n % 2], column: ids[n % len(ids)]} for n in range(200)]
    assert [len(part) for part in splits(write_csv(tmp_path / "a.csv", rows)).values()] == [170, 10, 20]


def test_a_system_prompt_that_holds_the_input_tells_rows_apart(tmp_path):
    rows = [
        {"system": f"Account {n}", "prompt": f"Ask {n % 3}", "completion": f"It is {n}"} for n in range(300)
    ]
    parts = splits(path := write_csv(tmp_path / "a.csv", rows))
    assert [len(parts[side]) for side in SIDES] == [255, 15, 30]
    assert not any(related_rows(parts["test"], related_keys(parts["train"])))
    recorded = {key: side for side in SIDES[::-1] for e in parts[side] for key in (e.exact_key(), row_key(e))}
    assert splits(path, earlier=EarlierSplit("run", recorded)) == parts


def test_a_system_prompt_that_changes_no_answer_does_not():
    assert count([chat(f"text {n % 5}", system=f"It is {n} o'clock", target=n % 5) for n in range(300)]) == 5


def test_a_stored_split_keeps_its_training_rows_and_loses_their_relatives(tmp_path, caplog):
    rows = [{"text": f"text {n}{end}", "label": "ab"[n % 2], "n": n} for n in range(150) for end in ("", "!")]
    old = splits(path := write_csv(tmp_path / "a.csv", rows), group="none")
    stored = EarlierSplit("run", {row_key(example): side for side in SIDES for example in old[side]})
    for earlier in (stored, EarlierSplit("run")):  # the first release recorded no split
        parts = splits(path, earlier=earlier)
        assert [e.id for e in parts["train"]] == [e.id for e in old["train"]]
        assert not {e.row["n"] for e in parts["test"]} & {e.row["n"] for e in parts["train"]}
        assert "of the stored split's 30 test rows are left out" in caplog.text
    anew = splits(path, earlier=replace(stored, grows=True, learned=False))
    assert not crossing(anew, lambda row: row["n"]) and len(anew["test"]) >= 26
    continued = splits(path, earlier=replace(stored, grows=True))
    assert {e.id for e in old["train"]} <= {e.id for e in continued["train"]}


def test_a_label_that_only_an_added_file_has_gets_test_rows(tmp_path):
    first = write_csv(tmp_path / "a.csv", [{"text": f"a {n}", "label": "ab"[n % 2]} for n in range(100)])
    labels = ["a"] * 30 + ["c"] * 40 + ["d"] * 4
    more = write_csv(tmp_path / "b.csv", [{"text": f"b {n}", "label": each} for n, each in enumerate(labels)])
    parts = splits(first, [more])
    assert sorted(e.target for e in parts["test"] if e.id.startswith("b.csv")) == ["c"] * 4 + ["d"]
    assert {e.target for e in parts["train"]} == set("abcd")
    stored = EarlierSplit("run", {row_key(example): side for side in SIDES for example in parts[side]})
    assert splits(first, [more], stored) == parts


def test_data_check_counts_groups_and_relatives_in_another_file(cli, endings, tmp_path):
    other = write_csv(tmp_path / "b.csv", [{"text": f"Text {n};", "label": "a"} for n in (1, 2, 99)])
    report = cli("data", "check", endings, "--against", other, "--json").json
    assert (report["groups"]["groups"], report["overlap"]) == (60, 2)
    assert "60 in 600 rows, by the same prompt" in cli("data", "check", endings).out


def test_a_scenario_groups_the_rows_of_a_task_with_its_own_reader(cli, tmp_path):
    def row(n):
        history = [{"speaker": "Bo", "text": f"line {n}"}]
        return {"agent": "Liz", "history": history, "action": "IGNORE", "scenario_id": n // 4}

    path = write_jsonl(tmp_path / "a.jsonl", [row(n) for n in range(12)])
    assert cli("data", "check", path, "--task", "should-respond", "--json").json["groups"]["groups"] == 3
