"""The learning rate that GRPO takes when the user gives none."""

import json

import pytest

from tunewright import run_recipe
from tunewright.records.run import Recipe
from tunewright.run.recipe import load_recipe

STEP = {"kind": "grpo", "steps": 1, "batch_size": 1, "group_size": 2, "max_tokens": 2, "safeguard": False}


def rates(folder, model, stages):
    run_recipe(Recipe(task="should-respond", model=model, stages=stages), folder)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["lr"] for line in lines]


def test_only_a_start_from_the_base_model_takes_the_higher_rate(tmp_path, tiny_model):
    changes = [{}, {}, {"from": "base"}, {"from": "base", "lr": 1e-4}]
    stages = [STEP | change | {"name": f"grpo{n}"} for n, change in enumerate(changes)]
    assert rates(tmp_path, tiny_model, stages) == pytest.approx([3e-4, 1e-4, 3e-4, 1e-4])


def test_a_large_model_keeps_the_lower_rate(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("tunewright.train.grpo.WIDEST_SMALL_MODEL", 8)
    assert rates(tmp_path, tiny_model, [STEP]) == pytest.approx([1e-4])


@pytest.mark.parametrize("key", ["grpo.lr", "train.lr"])
def test_the_plain_rate_can_be_set_on_a_stored_run(tmp_path, tiny_model, key):
    rates(tmp_path / "first", tiny_model, [STEP])
    run_recipe(load_recipe(tmp_path / "first", {key: 1e-4}), tmp_path / "second")
    assert json.loads((tmp_path / "second" / "metrics.jsonl").read_text())["lr"] == pytest.approx(1e-4)
