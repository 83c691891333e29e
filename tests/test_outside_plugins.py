"""The scaffold and the trader example, installed with pip and used as anyone else's plugins are."""

import ast
import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tunewright import Context, Episode, Job, Registry, Settings
from tunewright.cli import invoke

TRADER = Path(__file__).parents[1] / "examples" / "trader"
GYM = TRADER.with_name("reasoning-gym")


@pytest.fixture(scope="module")
def scaffold(tmp_path_factory):
    root = tmp_path_factory.mktemp("scaffold")
    assert invoke(["new-plugin", "my-sums", "--out", str(root)]) == 0
    return root


@pytest.fixture(scope="module")
def site(scaffold, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", site, scaffold, TRADER, GYM], check=True
    )
    return site


@pytest.fixture
def registry(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    return Registry.discover()


def test_plugins_lists_both(cli):
    found = {(p["kind"], p["name"], p["distribution"]) for p in cli("plugins", "--json").json}
    assert found >= {
        ("task", "my-sums", "tunewright-my-sums"),
        ("reward", "my-sums", "tunewright-my-sums"),
        ("task", "trader", "tunewright-trader"),
    }


def test_the_scaffold_trains_and_evaluates(cli, tiny_model, tmp_path):
    training = ["--model", tiny_model, "--steps", 30, "--lr", 3e-3, "--out", tmp_path / "run"]
    assert cli("train", "--task", "my-sums", *training).code == 0
    result = cli("eval", "--adapter", tmp_path / "run", "--limit", 20, "--json").json
    base, tuned = (model["metrics"] for model in result["models"])
    assert result["metric"] == "accuracy" and tuned["reward"] > base["reward"]


def test_the_trader_recipe_trains_and_evaluates(cli, tiny_model, tmp_path):
    values = ["options.ticks=3", "options.test_games=6", "sft.steps=40", "sft.lr=5e-3", "grpo.steps=1"]
    overrides = [part for value in [f"model={tiny_model}", *values] for part in ("--set", value)]
    result = cli("run", "trader", *overrides, "--out", tmp_path / "run", "--json").json
    base, _, tuned = (model["metrics"] for model in result["models"])
    assert result["metric"] == "profit" and {"risk_adjusted_return", "win_rate"} <= tuned.keys()
    assert tuned["format"] > 0.5 > base["format"]


def test_their_own_tests_need_only_pytest(scaffold):
    for root in (scaffold, TRADER):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--disable-plugin-autoload",
            "-p",
            "no:cacheprovider",
        ]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_the_trader_uses_only_the_public_api():
    nodes = [
        node for path in (TRADER / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in imported if name.startswith("tunewright")} == {
        "tunewright",
        "tunewright_trader.market",
    }


def test_the_first_task_is_short_and_is_the_one_in_the_tutorial(scaffold):
    source = (scaffold / "src/tunewright_my_sums/__init__.py").read_text()
    assert len([line for line in source.splitlines() if line]) <= 25
    assert source in (TRADER.parents[1] / "docs/plugins.md").read_text()


def test_a_bad_name_or_a_used_folder_is_refused(cli, scaffold, tmp_path):
    for name, words in [
        ("My Task", "lower-case"),
        ("../up", "lower-case"),
        ("sales", "taken"),
        ("tasks", "taken"),
    ]:
        outcome = cli("new-plugin", name, "--out", tmp_path / "new")
        assert (outcome.code, words in outcome.err) == (2, True)
    assert not (tmp_path / "new").exists()
    assert "never overwritten" in cli("new-plugin", "other", "--out", scaffold).err
    assert "my-sums" in (scaffold / "pyproject.toml").read_text()


def gym_task(registry, **options):
    context = Context(Settings(task="reasoning-gym", options={"problems": 40, **options}), registry)
    return Job(context).task


def gym_scores(task, *replies):
    example = task.examples("test")[0]
    group = [Episode(example, [{"role": "assistant", "content": reply}]) for reply in replies]
    return [score.value for score in asyncio.run(task.accuracy(group))]


def test_reasoning_gym_gives_no_part_credit_and_shares_no_question(registry):
    task = gym_task(registry, generator="gcd", config={"max_value": 5})
    train, test = ({example.prompt_key() for example in task.examples(split)} for split in ("train", "test"))
    assert train and test and not train & test
    answer = task.examples("test")[0].target
    assert gym_scores(task, f" {answer}\n", f"{answer} or 7") == [1, 0]


def test_reasoning_gym_runs_a_reply_only_in_the_sandbox(registry, tmp_path):
    task, trace = gym_task(registry, generator="countdown"), tmp_path / "trace"
    answer = task.examples("test")[0].target
    assert gym_scores(task, f"({answer})", f"open('{trace}', 'w').write('1')", "print(1)") == [1, 0, 0]
    assert not trace.exists()


def test_reasoning_gym_trains_and_evaluates(cli, tiny_model, tmp_path):
    options = ["-o", "generator=gcd", "-o", "problems=40", "--model", tiny_model, "--steps", 2]
    assert cli("train", "--task", "reasoning-gym", *options, "--out", tmp_path / "run").code == 0
    result = cli("eval", "--adapter", tmp_path / "run", "--max-tokens", 4, "--json").json
    assert (result["metric"], result["models"][-1]["graded"]) == ("accuracy", 4)
