import math
import re
import threading

import datasets
import pandas
import pytest

from tests.label_files import LABELS, label_rows, write_csv
from tunewright import InputError, Settings, evaluate_models, load_adapter, train_adapter
from tunewright.operations.function_source import Unstorable, module_source
from tunewright.train.loop import Loop

ROWS = label_rows(range(100, 160))
BONUS, VOWELS, WORD = 2, {"a", "e"}, re.compile("[a-z]")


def count_letters(text):
    return len(WORD.findall(text))


def lettered(completion: str, bonus=BONUS) -> float:
    return count_letters(completion) + bonus * sum(letter in VOWELS for letter in completion) + math.sin(0)


def as_dataset(rows):
    return datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=list(LABELS)))


@pytest.fixture
def train(tiny_model, tmp_path):
    return lambda name="run", **values: train_adapter(
        tmp_path / name, **{"model": tiny_model, "steps": 2} | values
    )


@pytest.mark.parametrize("table", [list, pandas.DataFrame, as_dataset])
def test_a_table_trains_as_its_file_does_and_is_stored(train, tmp_path, table):
    from_file = train("file", data=write_csv(tmp_path / "rows.csv", ROWS))
    run = train(data=table(ROWS))
    assert load_adapter(run.folder).digest() == load_adapter(from_file.folder).digest()
    moved = run.folder.rename(tmp_path / "moved")
    assert evaluate_models([moved], rivals=["none"])["models"][-1]["n"] == 6
    assert evaluate_models([moved], data=table(label_rows(range(9))), rivals=["none"])["models"][-1]["n"] == 9


def test_what_is_no_table_is_refused(train):
    assert Settings.model_fields["data"].annotation == str | None
    for data in ([], pandas.DataFrame(), datasets.DatasetDict(train=as_dataset(ROWS))):
        with pytest.raises(InputError, match="a list of dicts"):
            train(data=data)
    with pytest.raises(InputError, match="'label': it is empty"):
        train(data=pandas.DataFrame([*ROWS, {"text": "no label"}]))


def test_a_run_with_a_function_resumes_and_is_evaluated_without_it(train, tmp_path, monkeypatch):
    given = {"data": ROWS, "method": "grpo", "max_tokens": 4, "group_size": 2, "batch_size": 2}
    given["rewards"] = [lettered, (lambda completion: len(completion), 0.5)]
    unbroken, step = train("unbroken", **given), Loop._step

    def interrupted(loop, number):
        if number:
            raise KeyboardInterrupt
        return step(loop, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_step", interrupted)
        train(**given)
    with pytest.raises(InputError, match="would not be the same run"):
        train(**given | {"data": ROWS[1:]}, resume=True)
    resumed = train_adapter(tmp_path / "run", resume=True)
    assert load_adapter(resumed.folder).digest() == load_adapter(unbroken.folder).digest()
    metrics = evaluate_models([resumed.folder], rivals=["none"], max_tokens=4)["models"][-1]["metrics"]
    assert metrics["reward"] == pytest.approx(metrics["reward_lettered"] + metrics["reward_reward"] / 2)


def test_a_function_that_cannot_be_stored_still_runs_and_says_so(train, caplog):
    lock = threading.Lock()

    def guarded(completion):
        with lock:
            return len(completion)

    run = train(
        data=ROWS, method="grpo", rewards=[guarded], safeguard=False, max_tokens=2, group_size=2, batch_size=1
    )
    assert "'lock' is a lock" in caplog.text
    with pytest.raises(InputError, match="Pass it as `rewards=` again"):
        evaluate_models([run.folder])
    assert (
        evaluate_models([run.folder], rewards=[guarded], rivals=["none"], max_tokens=2)["metric"] == "reward"
    )


def test_stored_source_computes_what_the_function_does():
    def scaled(factor):
        return lambda completion: factor * lettered(completion)

    pair = [lambda completion: 1, lambda completion: 2]
    for function in (lettered, scaled(3), *pair):
        exec(module_source(function, "reward"), names := {})
        assert names["reward"]("Hello there") == function("Hello there")
    exec("def typed(completion): return 1", names)
    with pytest.raises(Unstorable, match="source of 'typed'"):
        module_source(names["typed"], "typed")


def test_overwrite_replaces_a_run_and_nothing_else(train, tmp_path):
    first = load_adapter(train(data=ROWS).folder).digest()
    with pytest.raises(InputError, match="never overwritten"):
        train(data=ROWS, seed=1)
    with pytest.raises(InputError, match="no such file"):
        train(data="absent.csv", overwrite=True)
    assert load_adapter(tmp_path / "run").digest() == first
    assert load_adapter(train(data=ROWS, seed=1, overwrite=True).folder).digest() != first
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    with pytest.raises(InputError, match="not empty"):
        train("mine", data=ROWS, overwrite=True)
