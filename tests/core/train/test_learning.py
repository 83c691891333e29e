"""SFT and GRPO learn what they should, and say so when they cannot."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tunewright import (
    TRAINABLE,
    Context,
    Example,
    Plugin,
    Row,
    Settings,
    evaluate_models,
    load_adapter,
    train_adapter,
)
from tunewright.adapters.adapter import new_adapter
from tunewright.compute.policy import Adam, Request, State
from tunewright.testing import EchoTask
from tunewright.train import grpo
from tunewright.train.losses import CrossEntropy


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("sign", "verdict"), [(1, "better"), (-1, "worse")])
def test_grpo_alone_raises_held_out_reward_unless_the_sign_is_flipped(
    tiny_model, registry, tmp_path, monkeypatch, sign, verdict
):
    class ByReward(EchoTask):
        metric = "reward"

    registry.add("task", Plugin("letters", lambda options, context: ByReward()))
    honest = grpo.advantages
    monkeypatch.setattr(grpo, "advantages", lambda *args, **named: [sign * a for a in honest(*args, **named)])
    run = tmp_path / "run"
    values = {"method": "grpo", "steps": 25, "lr": 3e-3, "safeguard": sign > 0}
    train_adapter(run, task="letters", model=tiny_model, registry=registry, **values)
    [comparison] = evaluate_models([run], samples=4, registry=registry)["comparisons"]
    assert (comparison["metric"], comparison["verdict"]) == ("reward", verdict)


def test_an_overfitted_model_ends_on_the_end_of_turn_token(echo_run, registry):
    """The tiny model's turns end with another token than its EOS, which is also its padding."""
    base, tuned = evaluate_models([echo_run], registry=registry)["models"]
    assert (base["truncated_rate"], tuned["truncated_rate"]) == (pytest.approx(1, abs=0.1), 0)


def test_rewards_that_tie_within_every_group_are_no_signal(cli, tiny_model, tmp_path):
    (tmp_path / "reward.py").write_text("def by_prompt(target): return float(target == 'a')")
    (tmp_path / "r.toml").write_text(
        f"task = 'echo'\nmodel = '{tiny_model}'\nrewards = ['reward.py:by_prompt']\n"
        "[[stages]]\nkind = 'grpo'\nsteps = 2\n[[stages]]\nkind = 'eval'\n"
    )
    for resume in ([], ["--resume"]):
        outcome = cli("run", tmp_path / "r.toml", "--out", tmp_path / "run", *resume)
        assert outcome.code == 1 and "No learning signal" in outcome.err
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert [record["status"], *(stage["status"] for stage in record["stages"])] == [
        "failed",
        "no_signal",
        "pending",
    ]
    assert all(line["tied"] == 1 and 0 < line["reward"] < 1 for line in metrics(tmp_path / "run"))


def test_kl_is_measured_against_the_starting_adapter(echo_run, registry, tmp_path):
    settings = {"steps": 3, "beta": 0.1, "temperature": 2, "lr": 3e-3, "registry": registry}
    train_adapter(tmp_path / "run", method="grpo", start=echo_run, **settings)
    first, *_, last = (line["kl"] for line in metrics(tmp_path / "run"))
    assert abs(first) < 1e-6 and last > 1e-4


def test_rows_that_truncation_empties_are_reported_and_the_rest_train(tiny_model, registry, tmp_path, caplog):
    class Uneven(EchoTask):
        def examples(self, split):
            return [Example(str(n), [{"role": "user", "content": "x" * 10 * n}], "y") for n in range(1, 6)]

    registry.add("task", Plugin("uneven", lambda options, context: Uneven()))
    run = train_adapter(
        tmp_path / "run", task="uneven", model=tiny_model, max_tokens=55, epochs=1, registry=registry
    )
    assert "2 of 5 examples are dropped" in caplog.text
    [line] = metrics(run.folder)
    assert line["tokens"] == 3 * 2 and line["loss"] > 1


def test_micro_batches_change_nothing_and_the_remainder_is_trained(tiny_model, registry, tmp_path):
    class Uneven(EchoTask):
        def examples(self, split):
            return [
                Example(str(n), [{"role": "user", "content": str(n)}], "y" * (1 + n * n)) for n in range(11)
            ]

    registry.add("task", Plugin("uneven", lambda options, context: Uneven()))
    runs = [
        train_adapter(
            tmp_path / str(size),
            task="uneven",
            model=tiny_model,
            token_budget=size,
            epochs=1,
            registry=registry,
        )
        for size in (4096, 120)
    ]
    whole, cut = (metrics(run.folder) for run in runs)
    assert sum(line["tokens"] for line in cut) == sum(2 + n * n for n in range(11))
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in cut] == pytest.approx([line[key] for line in whole], rel=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_sampler_and_trainer_agree_at_a_temperature(echo_run, tiny_model, fast):
    policy = Context(Settings(backend="torch", options={"backend.fast": fast})).backend().load(tiny_model)
    policy.set_state(State(load_adapter(echo_run)))
    prompt = list(range(20, 40))
    policy.submit(Request(prompt, 12, temperature=0.7, adapter=TRAINABLE))
    events = [event for _ in range(12) for event in policy.step()]
    group = [Row(prompt + [event.token for event in events], range(20, 32))]
    [trained], [untempered] = (policy.logprobs([group], TRAINABLE, temperature) for temperature in (0.7, 1))
    np.testing.assert_allclose([event.logprob for event in events], trained, atol=1e-4)
    assert np.abs(trained - untempered).max() > 0.05


def test_a_non_finite_gradient_never_reaches_the_weights(tiny_model):
    policy = Context(Settings(backend="torch")).backend().load(tiny_model)
    start = new_adapter(policy.linear_shapes(), 4, 8, seed=0)
    policy.set_state(State(start))
    policy.forward_backward([[replace(Row(range(9), [8]), weight=float("nan"))]], CrossEntropy())
    assert np.isnan(policy.optim_step(Adam(1e-3))["grad_norm"])
    assert policy.get_state().adapter.digest() == start.digest()
