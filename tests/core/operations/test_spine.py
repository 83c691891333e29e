import json

RECIPE = """
task = "echo"

[[stages]]
kind = "sft"
steps = 60
lr = 3e-3

[[stages]]
kind = "grpo"
steps = 2
beta = 0.1

[[stages]]
kind = "eval"
"""


def test_a_recipe_trains_and_proves_an_adapter(cli, tiny_model, tmp_path):
    (tmp_path / "echo.toml").write_text(RECIPE)
    out = tmp_path / "run"
    result = cli("run", tmp_path / "echo.toml", "--set", f"model={tiny_model}", "--out", out, "--json").json

    assert [model["name"] for model in result["models"]] == ["base", "sft", "grpo"]
    assert [comparison["verdict"] for comparison in result["comparisons"]] == ["better", "better", "unclear"]
    assert result["models"][-1]["metrics"]["accuracy"] > 0.9
    stages = json.loads((out / "run.json").read_text())["stages"]
    assert all(stage["status"] in ("done", "no_signal") and stage["seconds"] > 0 for stage in stages)
    assert len((out / "metrics.jsonl").read_text().splitlines()) == 62


def test_eval_starts_from_what_the_adapter_recorded(cli, echo_run):
    result = cli("eval", "--adapter", echo_run, "--json").json
    assert (result["task"], result["comparisons"][0]["verdict"]) == ("echo", "better")
