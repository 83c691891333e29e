"""The README's commands and the docs' examples run as written, on a tiny model."""

import re
import shlex
from pathlib import Path

import pytest

from tunewright import SMALL_MODEL, load_recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "bash|sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tunewright ")]


def test_the_readmes_commands(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tunewright_backends.torch.backend.TorchBackend.default_model", lambda _: tiny_model)
    monkeypatch.setattr("tunewright.host.context.default_backend", lambda: "torch")
    assert "tunewright run quickstart" in (ROOT / "Makefile").read_text()
    small = [f"model={tiny_model}", "options.train_rows=16", "options.test_rows=6", "sft+grpo.steps=1"]
    quickstart = cli("run", "quickstart", *(f"--set={setting}" for setting in small))
    assert quickstart.code == 0, quickstart.err
    assert "Report: runs/quickstart/report.html" in quickstart.out
    rows = "".join(f"{number} {'ab'[number % 2]},{'ab'[number % 2]}\n" for number in range(40))
    Path("my-rows.csv").write_text(f"text,label\n{rows}")
    for command in commands(ROOT / "README.md"):
        outcome = cli(*command)
        assert outcome.code == 0, outcome.err
    assert "adapter_model.safetensors" in outcome.out


@pytest.mark.parametrize("page", ["python-api.md", "should-respond.md"])
def test_python_examples(page, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = blocks(ROOT / "docs" / page, "python")
    assert examples
    for example in examples:
        exec(example.replace(SMALL_MODEL, tiny_model).replace("steps=40", "steps=2"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_flags_and_recipes_exist(page, cli, registry, tmp_path):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r'(?:\]\(|src=")(?!http|#)([\w./-]+)', text):
        assert (page.parent / target).exists(), target
    for command in commands(page):
        shown = cli(*command[: 2 if command[0] == "data" else 1], "--help")
        for flag in (word.partition("=")[0] for word in command if word.startswith("--")):
            assert flag in shown.out, command
    for recipe in blocks(page, "toml"):
        if "[[stages]]" in recipe:
            (tmp_path / "recipe.toml").write_text(recipe)
            for stage in load_recipe(tmp_path / "recipe.toml").stages:
                fields = registry.get("stage", stage.kind).options_model().model_fields
                assert set(stage.options) <= {field.alias or name for name, field in fields.items()}
