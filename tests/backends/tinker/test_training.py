"""Training on the loopback server gives what the torch backend gives, at the tokens that were stated."""

import json
import logging
import re

import numpy as np
import pytest

from tests.backends.runs import assert_same_training, column, train
from tunewright import load_adapter
from tunewright.train import Method


def stated(text, stage):
    return int(re.search(rf"  {stage}: (?:up to )?([\d,]+) tokens", text)[1].replace(",", ""))


def counted(folder):
    return {
        kind: n
        for kind, n in json.loads((folder / "tinker.json").read_text()).items()
        if n and kind != "format_version"
    }


@pytest.mark.parametrize(
    ("method", "values", "passes"),
    [
        ("sft", {"steps": 6}, 6 + 2),
        ("dpo", {}, 6 + 2),
        ("grpo", {"steps": 2, "beta": 0}, 2),
        ("grpo", {"steps": 2, "beta": 0.1, "iterations": 2}, 10),
    ],
)
def test_a_method_trains_as_on_torch(method, values, passes, server, tiny_model, tmp_path, caplog):
    values = values | {"alpha": 32} | ({"temperature": 1, "max_tokens": 4} if method == "grpo" else {})
    expected = train(tmp_path / "torch", tiny_model, method, **values)
    with caplog.at_level(logging.INFO):
        actual = train(tmp_path / "tinker", tiny_model, method, "tinker", token_budget=16, **values)
    assert_same_training(actual, expected)
    assert server.calls["forward_backward"] == passes
    assert counted(actual) == server.tokens
    if method != "grpo":
        assert stated(caplog.text, method) == server.tokens.total()


def test_a_stopped_run_goes_on_with_its_moments(train_echo, server, tiny_model, tmp_path):
    whole = tmp_path / "whole"
    assert train_echo("--out", whole).code == 0
    total, first = server.tokens.total(), server.calls["forward_backward"]
    server.trouble = lambda route, count: (
        "fail" if (route, count) == ("forward_backward", first + 4) else None
    )
    stopped = train_echo()
    assert stopped.code == 1
    assert "Tinker could not train on the batch" in stopped.err and "the worker died" in stopped.err
    assert "saved up to step 2" in stopped.err
    before = server.tokens.total()
    resumed = train_echo("--resume")
    assert resumed.code == 0, resumed.err
    assert stated(resumed.err, "sft") == server.tokens.total() - before < total
    assert column(tmp_path / "run", "loss") == column(whole, "loss")
    assert load_adapter(tmp_path / "run").digest() == load_adapter(whole).digest()


def test_the_best_validated_step_is_the_one_that_tinker_keeps(train_echo, server, tmp_path, monkeypatch):
    validate, losses = Method.validate, iter([4.0, 3.0, 1.0, 2.0, 2.0])
    monkeypatch.setattr(Method, "validate", lambda self: validate(self) and {"loss": next(losses)})
    outcome = train_echo("-o", "train.validate_every=1", "-o", "train.validation_limit=2")
    assert outcome.code == 0, outcome.err
    assert stated(outcome.err, "sft") == server.tokens.total()
    kept = load_adapter(tmp_path / "run" / "checkpoints" / "sft-step-000002").record.hosted["path"]
    assert [path for path, seconds in server.lifetimes.items() if seconds is None] == [kept]


def test_evaluation_there_agrees_with_evaluation_here(train_echo, cli, server, tmp_path):
    assert train_echo("--lr", 0.01).code == 0
    replies = {}
    for backend in ("torch", "tinker"):
        server.tokens.clear()
        outcome = cli(
            "eval",
            "--adapter",
            tmp_path / "run",
            "--backend",
            backend,
            "--limit",
            3,
            "--rival",
            "none",
            "--out",
            tmp_path / backend,
        )
        assert outcome.code == 0, outcome.err
        lines = map(json.loads, (tmp_path / backend / "episodes.jsonl").read_text().splitlines())
        replies[backend] = [(line["model"], line["messages"][-1]["content"]) for line in lines]
    assert replies["tinker"] == replies["torch"]
    base, tuned = ([text for model, text in replies["tinker"] if model == name] for name in ("base", "run"))
    assert len(base) == len(tuned) == 3 and base != tuned
    assert 0.5 < server.tokens.total() / stated(outcome.err, "eval") <= 1


def test_training_from_an_adapter_starts_at_its_weights(train_echo, tmp_path):
    assert train_echo("--lr", 0.01).code == 0
    for backend in ("torch", "tinker"):
        outcome = train_echo("--from", tmp_path / "run", "--backend", backend, "--out", tmp_path / backend)
        assert outcome.code == 0, outcome.err
    np.testing.assert_allclose(
        column(tmp_path / "tinker", "loss"), column(tmp_path / "torch", "loss"), atol=1e-3
    )
    assert load_adapter(tmp_path / "torch").record.hosted is None
