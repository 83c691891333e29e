"""A stage keeps its best, recovers from a divergence, and fails when it did only harm."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tunewright import (
    Example,
    InputError,
    Plugin,
    RunError,
    Score,
    Ungraded,
    evaluate_models,
    load_adapter,
    run_recipe,
    train_adapter,
)
from tunewright.records.run import Recipe
from tunewright.testing import EchoTask
from tunewright.train import grpo
from tunewright.train.selection import best_step, has_collapsed
from tunewright.train.training import Training

SFT = {"kind": "sft", "steps": 60, "lr": 3e-3}


def lines(path):
    return [{k: v for k, v in json.loads(line).items() if k != "seconds"} for line in path.open()]


def accuracy(run, registry):
    return evaluate_models([run], rivals=["none"], registry=registry)["models"][-1]["metrics"]["accuracy"]


@pytest.fixture
def train(tiny_model, registry, tmp_path):
    def run(name="run", **values):
        return train_adapter(
            tmp_path / name, **{"task": "echo", "model": tiny_model} | values, registry=registry
        )

    return run


@pytest.fixture
def blow_up(monkeypatch):
    """From step 60 on, the rate is far too high, until training has gone back once."""
    schedule = Training.adam

    def adam(self, step):
        settings = schedule(self, step)
        return replace(settings, lr=1.0) if step >= 60 and not self.divergences else settings

    monkeypatch.setattr(Training, "adam", adam)


class Unvalidated(EchoTask):
    def examples(self, split):
        return [] if split == "validation" else super().examples(split)


class Mislabelled(EchoTask):
    def examples(self, split):
        swap = {"a": "b", "b": "a"} if split == "train" else {}
        return [replace(e, target=swap.get(e.target, e.target)) for e in super().examples(split)]


def rewards(step, values):
    return {"step": step, "reward": float(np.mean(values)), "rows": {"score": list(values)}}


def losses(step, probabilities):
    rows = {"score": [p - 1 for p in probabilities], "loss": [-np.log(p) for p in probabilities]}
    return {"step": step, "loss": np.mean(rows["loss"]), "rows": rows}


@pytest.mark.parametrize(
    ("validations", "kept"),
    [
        ([rewards(0, [1] * 40), rewards(9, [1] * 40)], 9),
        ([rewards(0, [1] * 40), rewards(9, [0, 0] + [1] * 38)], 9),
        ([rewards(0, [1] * 40), rewards(9, [0.99] * 40)], 9),
        ([rewards(0, [1] * 40), rewards(5, [0] + [1] * 39), rewards(9, [0, 1] * 20)], 5),
        ([rewards(0, [0.01] * 40), rewards(9, [0.005] * 40)], 0),
        ([rewards(0, [1] * 40), rewards(9, [1] * 40) | {"rows": {"score": [None] + [0] * 39}}], 0),
        # Surer of itself and more often right, at a higher loss.
        ([losses(0, [0.7] * 80 + [0.3] * 20), losses(9, [0.99] * 85 + [1e-3] * 15)], 9),
        # Surer of itself, and right by chance.
        ([losses(0, [0.5] * 100), losses(9, [0.99, 0.01] * 50)], 0),
    ],
)
def test_an_earlier_step_is_kept_only_if_it_is_clearly_better(validations, kept):
    assert best_step(validations) == kept


def test_noise_seldom_undoes_a_gain():
    draw = np.random.default_rng(0)
    runs = [[rewards(step, draw.random(32) < 0.7 + step / 100) for step in range(5)] for _ in range(300)]
    assert np.mean([best_step(run) != 4 for run in runs]) < 0.04
    assert np.mean([best_step(run, allow_for_noise=False) != 4 for run in runs]) > 0.4


@pytest.mark.parametrize(("later_reward", "collapsed"), [(0.9, False), (0.4, True)])
def test_a_collapse_must_show_in_the_training_steps_too(later_reward, collapsed):
    history = [{"reward": 0.9}] * 11 + [{"reward": later_reward}] * 9
    assert has_collapsed(rewards(10, [1] * 40), rewards(20, [0, 1] * 20), history) == collapsed


def test_a_healthy_run_validates_and_keeps_the_weights_of_one_that_does_not(train, echo_run):
    assert [line["step"] for line in lines(echo_run / "validation.jsonl")] == [0, 15, 30, 45, 60]
    plain = train(steps=60, lr=3e-3, safeguard=False).folder
    assert not (plain / "validation.jsonl").exists()
    assert load_adapter(echo_run).digest() == load_adapter(plain).digest()
    assert not load_adapter(echo_run).record.selected


@pytest.mark.parametrize("task", ["echo", "unvalidated"])
def test_a_run_goes_back_after_a_divergence(train, registry, blow_up, caplog, task):
    registry.add("task", Plugin("unvalidated", lambda options, context: Unvalidated()))
    run = train(task=task, steps=100, lr=5e-3)
    assert accuracy(run.folder, registry) == 1
    assert f"Going back to step {50 if task == 'echo' else 0}, with lr 0.001" in caplog.text
    assert [line["step"] for line in lines(run.folder / "metrics.jsonl")] == list(range(1, 101))
    record = load_adapter(run.folder).record
    assert run.record["stages"][0]["lr"] == record.train["lr"] == 1e-3 and record.selected == (task == "echo")


@pytest.mark.parametrize("stop_at", [(0, 70), (1, 50), (1, 80)])
def test_a_run_that_stops_around_a_divergence_resumes_to_the_same_end(train, blow_up, monkeypatch, stop_at):
    def batch(self, step):
        if (len(self.divergences), step) == stop_at:
            raise KeyboardInterrupt
        return take(self, step)

    values, take = {"steps": 100, "lr": 5e-3, "batch_size": 4}, Training.batch
    unbroken = train("unbroken", **values).folder
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Training, "batch", batch)
        train(**values)
    resumed = train(resume=True, **values).folder
    assert load_adapter(resumed).digest() == load_adapter(unbroken).digest()
    for name in ("metrics.jsonl", "validation.jsonl"):
        assert lines(resumed / name) == lines(unbroken / name)


@pytest.mark.parametrize(
    "flags",
    [
        ["--lr", 0.5, "--steps", 12],
        ["--lr", 0.5, "--steps", 1],
        ["--lr", 0.5, "--steps", 6, "--method", "grpo", "--temperature", 3],
        ["--lr", 3e-3, "--steps", 30, "--task", "mislabelled"],
    ],
)
def test_a_run_that_did_only_harm_fails_and_ships_nothing(cli, registry, echo_run, tmp_path, flags):
    registry.add("task", Plugin("mislabelled", lambda options, context: Mislabelled()))
    outcome = cli("train", "--from", echo_run, "--out", tmp_path, *flags)
    assert outcome.code == 1 and "did only harm" in outcome.err
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"
    assert not (tmp_path / "adapter").exists()


def test_five_validation_rows_are_enough_to_notice_a_collapse(cli, label_run, tmp_path):
    flags = ["--lr", 0.1, "--steps", 20, "-o", "train.validation_limit=5"]
    outcome = cli("train", "--from", label_run, "--out", tmp_path, *flags)
    assert outcome.code == 1 and "did only harm" in outcome.err


def test_an_adapter_that_is_as_right_and_a_little_less_sure_is_no_failure(cli, label_run, tmp_path):
    assert cli("train", "--from", label_run, "--lr", 0.01, "--steps", 20, "--out", tmp_path).code == 0


def test_a_short_trial_that_gains_nothing_is_no_failure(cli, echo_run, tmp_path):
    assert cli("train", "--from", echo_run, "--steps", 2, "--out", tmp_path).code == 0
    assert load_adapter(tmp_path).digest() != load_adapter(echo_run).digest()


def test_a_short_trial_that_unsettles_an_adapter_keeps_its_start(cli, label_run, tmp_path):
    outcome = cli("train", "--from", label_run, "--steps", 1, "--lr", 3e-3, "--seed", 1, "--out", tmp_path)
    assert outcome.code == 0 and "its start still does best" in outcome.err
    assert load_adapter(tmp_path).digest() == load_adapter(label_run).digest()


@pytest.mark.parametrize(
    ("second", "status"), [({"steps": 3, "lr": 0.5}, "worse"), ({"from": "base", "steps": 2}, "done")]
)
def test_a_recipe_ships_its_best_stage(tiny_model, registry, tmp_path, second, status):
    stages = [SFT, {"kind": "sft", "name": "second", **second}, {"kind": "eval", "rivals": ["none"]}]
    run = run_recipe(Recipe(task="echo", model=tiny_model, stages=stages), tmp_path, registry=registry)
    assert [stage["status"] for stage in run.record["stages"]] == ["done", status, "done"]
    assert load_adapter(tmp_path).digest() == load_adapter(tmp_path / "stages/sft/adapter").digest()
    assert run.evaluation["models"][-1]["name"] == "sft"


def test_a_stage_without_signal_does_not_fail_a_recipe_that_learned(tiny_model, registry, tmp_path):
    stages = [SFT, {"kind": "grpo", "steps": 1, "temperature": 0.01}]
    run = run_recipe(Recipe(task="echo", model=tiny_model, stages=stages), tmp_path, registry=registry)
    assert [stage["status"] for stage in run.record["stages"]] == ["done", "no_signal"]


def test_a_ranking_reward_validates_against_the_start(train, registry):
    class Longer:
        async def __call__(self, group):
            return [Score(len(episode.completion)) for episode in group]

        async def compare(self, baseline, candidate):
            return Score(0.25)

    registry.add("reward", Plugin("longer", lambda options, context: Longer()))
    with pytest.raises(RunError, match="did only harm"):
        train(method="grpo", rewards=["longer"], steps=1)


@pytest.mark.parametrize(("error", "sign"), [(ValueError, -1), (ConnectionError, None), (Ungraded, None)])
def test_a_reply_that_breaks_the_reward_is_penalised_and_an_outage_is_not(train, monkeypatch, error, sign):
    def parses(episode):
        if episode.sample == 1:
            raise error("not a number")
        return float(episode.sample == 2 and sign is None)

    def advantages(rewards, **how):
        given.append(honest(rewards, **how))
        return given[-1]

    given, honest = [], grpo.advantages
    monkeypatch.setattr(grpo, "advantages", advantages)
    run = train(method="grpo", rewards=[parses], steps=1, batch_size=1, group_size=4, max_ungraded=0.5)
    assert list(np.sign(given[0])) == ([1, -1, 1, 1] if sign else [-1, 1, -1])
    assert lines(run.folder / "metrics.jsonl")[0]["ungraded"] == 0.25


def task_of(registry, rows):
    class Rows(EchoTask):
        def examples(self, split):
            return [Example(str(n), [{"role": "user", "content": p}], t) for n, (p, t) in enumerate(rows)]

    registry.add("task", Plugin("rows", lambda options, context: Rows()))
    return "rows"


def test_no_cut_answer_is_trained_on(train, registry, caplog):
    task = task_of(registry, [("one", "a"), ("two", "bb"), ("six", "c" * 200)])
    run = train(task=task, max_tokens=60, epochs=1)
    assert [line["tokens"] for line in lines(run.folder / "metrics.jsonl")] == [2 + 3]
    assert "1 of 3 examples are dropped" in caplog.text


@pytest.mark.parametrize(
    ("long", "values", "message"),
    [(2, {"max_tokens": 60}, "all of the label 'rare'"), (2, {}, "all of the label"), (9, {}, "9 of 49")],
)
def test_a_length_limit_may_take_neither_a_label_nor_many_rows(train, registry, long, values, message):
    rows = [(str(n), "ab"[n % 2]) for n in range(40)] + [(f"{n} " * 5000, "rare") for n in range(long)]
    with pytest.raises(InputError, match=message):
        train(task=task_of(registry, rows), **values)


def test_a_row_that_the_model_cannot_read_counts_as_wrong(echo_run, registry):
    rows = [(f"{n} {'ab'[n % 2]}", "ab"[n % 2]) for n in range(300, 319)] + [("1 " * 5000 + "a", "a")]
    result = evaluate_models([echo_run], task=task_of(registry, rows), rivals=["none"], registry=registry)
    assert (result["models"][-1]["graded"], result["models"][-1]["metrics"]["accuracy"]) == (20, 0.95)


def test_a_constraint_that_rules_out_targets_is_refused(train):
    with pytest.raises(InputError, match="rules out 32 of 64"):
        train(constraint="choices:a,c", steps=1)
