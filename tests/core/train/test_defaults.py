import pytest

from tunewright import Example, load_adapter, train_adapter
from tunewright.train.defaults import fitting_options


@pytest.mark.parametrize(
    ("rows", "labels", "expected"),
    [(3000, 77, (4, 16, 32)), (8500, 77, (2, 16, 32)), (5000, 2, (1, 8, 16)), (2000, 2000, (2, 8, 16))],
)
def test_the_fewer_rows_a_label_has_the_more_passes_it_gets(rows, labels, expected):
    assert (
        tuple(fitting_options([Example(str(n), target=str(n % labels)) for n in range(rows)]).values())
        == expected
    )


def test_json_targets_get_more_passes_than_text():
    examples = [Example(str(n), target=f'{{"n": {n}}}') for n in range(2000)]
    assert fitting_options(examples) == {"epochs": 4, "batch_size": 16, "rank": 32}


@pytest.mark.parametrize(
    ("given", "steps"), [({}, 4), ({"epochs": 1}, 1), ({"batch_size": 4}, 8), ({"steps": 3}, 3)]
)
def test_options_that_are_given_keep_their_meaning(tiny_model, registry, tmp_path, given, steps):
    run = train_adapter(tmp_path / "run", task="echo", model=tiny_model, limit=8, registry=registry, **given)
    assert run.record["stages"][0]["steps"] == steps and load_adapter(run.folder).rank == 16
