import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tunewright import load_adapter, run_recipe, save_adapter
from tunewright.chat.template import load_template
from tunewright.run.recipe import load_recipe
from tunewright.testing import echo_registry
from tunewright.tuned.model import TunedModel
from tunewright_publish.privacy import scrub

REPO = "ann/echo"
RECIPE = """
task = "echo"
model = "{model}"

[[stages]]
kind = "sft"
{training}

[[stages]]
kind = "eval"
"""
FILES = {
    *("README.md", "adapter_config.json", "adapter_model.safetensors", "tunewright.json"),
    *("mlx/adapter_config.json", "mlx/adapters.safetensors", "eval.json", "chart.png", "recipe.toml"),
}


@pytest.fixture(scope="module")
def base(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    shutil.copytree(tiny_model, folder)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return folder


@pytest.fixture(scope="module")
def proven(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proven")
    (folder / "echo.toml").write_text(RECIPE.format(model=base, training="steps = 60\nlr = 3e-3"))
    return run_recipe(folder / "echo.toml", folder / "run", registry=echo_registry()).folder


@pytest.fixture
def run(proven, tmp_path):
    return shutil.copytree(proven, tmp_path / "run")


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def logits(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base)
    if adapter is not None:
        model = PeftModel.from_pretrained(model, str(adapter), strict_adapter_check="error")
    with torch.no_grad():
        return model(torch.arange(4, 40)[None]).logits


def test_published_and_pulled_back_it_gives_the_same_logits(cli, hub, run, base):
    result = cli("publish", run, REPO, "--json").json
    repo = hub.repos[REPO]
    assert (result["url"], result["evidence"]) == (f"{hub.url}/{REPO}", "unclear")
    assert (repo.private, repo.commits, set(repo.files)) == (True, 1, FILES)

    pulled = logits(base, REPO)
    assert torch.equal(pulled, logits(base, run / "adapter"))
    assert not torch.allclose(pulled, logits(base, None), atol=0.1)
    again = cli("eval", "--adapter", REPO, "--model", base, "--json").json
    assert again["models"][-1]["adapter_hash"] == result["adapter_hash"]
    assert again["models"][-1]["metrics"] == json.loads(repo.files["eval.json"])["models"][-1]["metrics"]


def test_the_card_has_valid_metadata_the_verdict_and_the_prompt(cli, hub, run):
    assert cli("publish", run, REPO, "--base-model", "acme/tiny", "--public").code == 0
    assert not hub.repos[REPO].private
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    evaluation = json.loads((run / "eval.json").read_text())
    assert (card.data.base_model, card.data.license) == ("acme/tiny", "apache-2.0")
    results = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert results["accuracy"] == evaluation["models"][-1]["metrics"]["accuracy"]
    low, high = evaluation["comparisons"][0]["ci95"]
    for words in (
        "**This adapter cannot be told apart from `tfidf`, its strongest rival",
        "On 40 paired test examples",
        f"{low:+.3f} to {high:+.3f}",
        "vllm serve acme/tiny",
    ):
        assert words in card.text
    assert "Unproven" not in card.text


@pytest.mark.parametrize(("model", "warns"), [("Qwen/Qwen3.5-0.8B", True), ("Qwen/Qwen3-0.6B", False)])
def test_the_card_warns_where_vllm_would_ignore_the_adapter(cli, run, model, warns):
    outcome = cli("publish", run, REPO, "--base-model", model, "--license", "mit", "--dry-run", "--json")
    assert ("Serve a merged copy there" in outcome.json["card"]) is warns


def test_the_vllm_command_drops_the_base_models_sampling_and_parses_tool_calls(cli, run):
    def command():
        card = cli("publish", run, REPO, "--base-model", "Qwen/Qwen2.5-0.5B", *flags).json["card"]
        return re.search("vllm serve .*", card)[0]

    flags = "--license", "mit", "--dry-run", "--json"
    assert "--generation-config vllm" in command() and "tool" not in command()
    edit_json(run / "adapter/tunewright.json", lambda record: record["settings"].update(task="euler"))
    assert command().endswith("--enable-auto-tool-choice --tool-call-parser hermes")


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (None, ("custom", "Examples of the task echo", None, "test")),
        ("/home/ann/tickets.csv", ("custom", "tickets.csv", None, "test")),
        ("acme/tickets/en:held_out", ("acme/tickets", "acme/tickets", "en", "held_out")),
    ],
)
def test_the_model_index_names_the_data_set(cli, run, data, named):
    edit_json(run / "run.json", lambda described: described["config"].update(test_data=data))
    result = ModelCard(cli("publish", run, REPO, "--dry-run", "--json").json["card"]).data.eval_results[0]
    assert (result.dataset_type, result.dataset_name, result.dataset_config, result.dataset_split) == named


@pytest.mark.parametrize("library", ["peft", "mlx_lm"])
def test_the_code_on_the_card_runs(cli, hub, run, base, capsys, library):
    pytest.importorskip(library)
    hub.add("acme/tiny", False, {path.name: path.read_bytes() for path in base.iterdir()})
    card = cli("publish", run, REPO, "--base-model", "acme/tiny", "--json").json["card"]
    [code] = [block for block in re.findall(r"```python\n(.*?)```", card, re.DOTALL) if library in block]
    exec(code.replace("…", "301 b").replace("256", "1").replace("prompt))", "prompt, max_tokens=1))"), {})
    assert capsys.readouterr().out == "b\n"


def test_nothing_local_or_private_is_published(cli, base, tmp_path):
    agents = ["Vega", "Juno", "Otto", "Iris", "Nova"]
    rows = [
        {
            "agent": agents[n % 5],
            "history": [{"speaker": "Ann", "text": f"confidential{n} " + "xyz"[n % 3] * n}],
            "action": ["RESPOND", "IGNORE"][n % 2],
        }
        for n in range(80)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "mine.py").write_text("def short(completion):\n    return -len(completion)\n")
    given = ["--task", "should-respond", "--data", tmp_path / "rows.jsonl", "--model", base]
    given += ["--reward", f"{tmp_path / 'mine.py'}:short", "--judge-url", "http://127.0.0.1:9/v1?key=hunter2"]
    assert cli("train", *given, "--steps", 1, "--batch-size", 2, "--out", tmp_path / "run").code == 0
    evidence = ["--limit", 2, "--max-tokens", 2, "--out", tmp_path / "eval"]
    assert cli("eval", "--adapter", tmp_path / "run", *evidence).code == 0

    out = tmp_path / "release"
    outcome = cli("publish", tmp_path / "run", out, "--publisher", "folder", "--evidence", tmp_path / "eval")
    assert outcome.code == 0, outcome.err
    assert "no Hub id" in outcome.err
    published = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    trained_row = next(iter(load_adapter(tmp_path / "run").trained_rows))
    for private in (str(tmp_path.parent), "confidential", "hunter2", trained_row):
        assert private.encode() not in published
    card = ModelCard((out / "README.md").read_text())
    assert card.data.base_model is None
    assert "Judge the last message." in card.text and "Last message:\nA: …" in card.text
    recipe = load_recipe(out / "recipe.toml")
    assert (recipe.data, recipe.rewards, recipe.model) == ("rows.jsonl", ["mine.py:short"], "tiny")


def test_the_published_recipe_runs_again(cli, run, base, tmp_path):
    assert cli("publish", run, tmp_path / "out", "--publisher", "folder").code == 0
    assert load_adapter(tmp_path / "out" / "mlx").digest() == load_adapter(run).digest()
    recipe = tmp_path / "out" / "recipe.toml"
    again = cli("run", recipe, "--set", f"model={base}", "--out", tmp_path / "again", "--json").json
    assert again["comparisons"][0]["verdict"] == "better"


def test_a_secret_in_the_prompt_stops_it(cli, hub, run, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "correct-horse-battery")
    edit_json(run / "adapter/tunewright.json", lambda r: r.update(system_prompt="Use correct-horse-battery"))
    outcome = cli("publish", run, REPO)
    assert (outcome.code, hub.repos) == (2, {})
    assert "SHOP_API_KEY" in outcome.err and "horse" not in outcome.err


def test_a_prompt_stays_text_on_the_card(cli, run):
    prompt = "```\n<script>{{ 1 }}</script>\n---\n'''"
    edit_json(run / "adapter/tunewright.json", lambda record: record.update(system_prompt=prompt))
    card = cli("publish", run, REPO, "--dry-run", "--json").json["card"]
    assert f"````text\n{prompt}\n````" in card and repr(prompt) in card


def test_a_dry_run_lists_the_files_and_needs_no_account(cli, hub, run, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    outcome = cli("publish", run, REPO, "--dry-run")
    assert (outcome.code, hub.routes) == (0, [])
    assert {line.split()[1] for line in outcome.out.splitlines()[-2 - len(FILES) : -2]} == FILES
    assert f"# `{REPO}`" in outcome.out


def remove_evaluation(run):
    (run / "eval.json").unlink()


def change_weights(run):
    adapter = load_adapter(run)
    save_adapter(
        replace(adapter, weights={key: 2 * value for key, value in adapter.weights.items()}), run / "adapter"
    )


def make_it_worse(run):
    edit_json(run / "eval.json", lambda result: result["comparisons"][0].update(verdict="worse", delta=-0.5))


def lose_to_a_rival(run):
    edit_json(run / "eval.json", lambda result: result["conclusion"].update(verdict="worse", delta=-0.5))


def conclude_about_another(run):
    other = {"name": "new", "adapter_hash": "0"}
    edit_json(run / "eval.json", lambda result: result["models"].append(result["models"][-1] | other))


def train_on_the_test_rows(run):
    edit_json(run / "eval.json", lambda result: result["models"][-1].update(trained_on=34))


def withhold_the_verdict(run):
    edit_json(run / "eval.json", lambda result: result.update(withheld=["/home/ann/secret"]))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (remove_evaluation, "has not been evaluated"),
        (change_weights, "measured other weights"),
        (make_it_worse, "scored worse"),
        (lose_to_a_rival, "scored worse"),
        (conclude_about_another, "about another model"),
        (train_on_the_test_rows, "rows that it was trained on"),
        (withhold_the_verdict, "not fair"),
    ],
)
def test_an_unproven_adapter_needs_a_flag_and_its_card_says_so(cli, hub, run, spoil, words):
    assert cli("publish", run, REPO).code == 0
    spoil(run)
    refused = cli("publish", run, REPO)
    assert (refused.code, hub.repos[REPO].commits) == (2, 1)
    assert words in refused.err and "--allow-unproven" in refused.err

    assert cli("publish", run, REPO, "--allow-unproven").code == 0
    files = hub.repos[REPO].files
    card = ModelCard(files["README.md"].decode())
    assert "**Unproven:**" in card.text and words in card.text and "**better**" not in card.text
    assert ("eval.json" in files) == ("chart.png" in files) == (words in ("scored worse", "not fair"))
    assert b"secret" not in b"".join(files.values())


def test_the_card_leads_with_the_score_of_its_own_code(cli, run):
    alone = {"metrics": {"accuracy": 0.125}}
    edit_json(run / "eval.json", lambda result: result["models"][-1].update(unconstrained=alone))
    card = ModelCard(cli("publish", run, REPO, "--dry-run", "--json").json["card"])
    assert re.search(r"\d\.\d+", card.text)[0] == "0.125"
    assert [(r.metric_type, r.metric_value) for r in card.data.eval_results] == [("accuracy", 0.125)]


def test_an_adapter_that_needs_its_constraint_is_published_and_exported_as_that(cli, run, tmp_path):
    alone = {"metrics": {"accuracy": 1.0}, "worst_case": 0.1}  # the reward failed on most replies
    edit_json(run / "eval.json", lambda result: result["models"][-1].update(unconstrained=alone))
    published = cli("publish", run, REPO, "--dry-run", "--json")
    assert re.search(r"\d\.\d+", ModelCard(published.json["card"]).text)[0] == "0.100"
    for outcome in (published, cli("export", run, "--format", "peft", "--out", tmp_path / "out")):
        assert "it has accuracy 0.100. Under it, it has 1.000" in " ".join(outcome.err.split())


@pytest.mark.parametrize("weaker", [["--rival", "none"], ["--limit", 20], ["--split", "validation"]])
def test_a_weaker_later_evaluation_does_not_replace_the_test(cli, run, weaker):
    edit_json(run / "eval.json", lambda result: result["comparisons"][0].update(verdict="worse"))
    assert cli("eval", "--adapter", run, *weaker).code == 0
    assert "scored worse" in cli("publish", run, REPO, "--dry-run").err


def test_the_cards_code_shows_the_model_its_tools(cli, run, base):
    parameters = {"type": "object", "properties": {"password": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "log_in", "parameters": parameters}}]
    edit_json(run / "adapter/tunewright.json", lambda record: record.update(tools=tools))
    card = cli("publish", run, run.parent / "out", "--publisher", "folder", "--json").json["card"]
    code = re.search(r"```python\n(.*?)inputs = tokenizer.(.*?), return_tensors", card, re.DOTALL)
    names = {"tokenizer": (template := load_template(str(base))).tokenizer}
    exec(code[1][code[1].index("messages = ") :] + f"text = tokenizer.{code[2]}, tokenize=False)", names)
    with TunedModel.open(run, registry=echo_registry()) as tuned:
        assert names["text"] == template.dialect.render(tuned.messages(tuned.pose("…")), tools)
    assert load_adapter(run.parent / "out").record.tools == tools


@pytest.mark.parametrize(("judge", "words"), [(False, "labelled 40"), (True, "graded 40")])
def test_a_score_against_a_models_labels_is_called_agreement(cli, run, judge, words):
    agreement = {"with": "local:/home/ann/big", "rows": 40, "judge": judge}
    edit_json(run / "eval.json", lambda result: result.update(agreement=agreement))
    card = ModelCard(cli("publish", run, REPO, "--dry-run", "--json").json["card"])
    assert "| Model | agreement with `local:big` |" in card.text and words in card.text
    assert "accuracy" not in card.text and "agreement with local:big" in card.data.eval_results[0].metric_name


@pytest.mark.parametrize(
    ("token", "words"),
    [(None, "no Hugging Face token"), ("revoked", "not accept"), ("reader", "no permission")],
)
def test_a_missing_or_weak_token_is_explained(cli, hub, run, monkeypatch, token, words):
    monkeypatch.delenv("HF_TOKEN")
    if token:
        monkeypatch.setenv("HF_TOKEN", getattr(hub, token, token))
    outcome = cli("publish", run, REPO)
    assert (outcome.code, hub.repos) == (2, {})
    assert words in outcome.err and "hf auth login" in outcome.err


@pytest.mark.parametrize("route", ["store", "commit"])
def test_a_failure_in_mid_upload_leaves_the_last_release_whole(cli, hub, run, route):
    assert cli("publish", run, REPO).code == 0
    before = dict(hub.repos[REPO].files)
    change_weights(run)
    hub.failing = route
    outcome = cli("publish", run, REPO, "--allow-unproven")
    assert (outcome.code, hub.repos[REPO].files) == (1, before)
    assert "Run the command again" in outcome.err
    hub.failing = None
    assert cli("publish", run, REPO, "--allow-unproven").code == 0
    assert load_adapter(REPO).digest() == load_adapter(run).digest()


def test_a_repeat_with_no_change_makes_no_commit(cli, hub, run):
    assert cli("publish", run, REPO).code == 0
    outcome = cli("publish", run, REPO)
    assert (outcome.code, hub.repos[REPO].commits) == (0, 1)
    assert "no commit was made" in outcome.err


@pytest.mark.parametrize(("private", "flags"), [(False, []), (True, ["--public"])])
def test_a_repository_of_the_other_visibility_gets_nothing(cli, hub, run, private, flags):
    hub.add(REPO, private)
    outcome = cli("publish", run, REPO, *flags)
    assert (outcome.code, hub.routes) == (2, ["info", "may_write"])
    assert "nothing was uploaded" in outcome.err


def test_a_new_repository_that_came_out_public_gets_nothing(cli, hub, run):
    hub.forces_public = True
    assert (cli("publish", run, REPO).code, hub.repos[REPO].files, hub.blobs) == (2, {}, {})


def test_the_folder_publisher_replaces_only_its_own_files(cli, run, tmp_path):
    out = tmp_path / "out"
    for _ in range(2):
        assert cli("publish", run, out, "--publisher", "folder").code == 0
    (out / "notes.txt").write_text("mine")
    assert cli("publish", run, out, "--publisher", "folder").code == 2
    assert (out / "notes.txt").read_text() == "mine"
    assert cli("publish", run, run, "--publisher", "folder").code == 2


def test_the_release_of_another_adapter_is_replaced_only_when_asked(cli, run, tmp_path):
    adapter = load_adapter(run)
    save_adapter(other := replace(adapter, alpha=adapter.alpha + 1), tmp_path / "other")
    to_folder = (out := tmp_path / "out", "--publisher", "folder", "--allow-unproven")
    assert cli("publish", run, *to_folder).code == 0
    refused = cli("publish", tmp_path / "other", *to_folder)
    assert refused.code == 2 and "publisher.replace=true" in refused.err
    assert load_adapter(out).digest() == adapter.digest()
    assert cli("publish", tmp_path / "other", *to_folder, "-o", "publisher.replace=true").code == 0
    assert load_adapter(out).digest() == other.digest()


def test_bad_input_is_named(cli, run, tmp_path):
    assert "USER/NAME" in cli("publish", run, "echo", "--dry-run").err
    assert "licence id" in cli("publish", run, REPO, "--dry-run", "--license", "My Terms").err
    assert "no evaluation at" in cli("publish", run, REPO, "--evidence", tmp_path / "none").err
    (run / "eval.json").write_text("[]")
    assert "is not an evaluation" in cli("publish", run, REPO, "--dry-run").err


def test_a_recipe_publishes_and_checks_the_hub_before_it_trains(cli, hub, base, tmp_path):
    recipe = tmp_path / "echo.toml"
    stage = f'[[stages]]\nkind = "publish"\nrepo = "{REPO}"\n'
    recipe.write_text(RECIPE.format(model=base, training="steps = 60\nlr = 3e-3") + stage)
    assert "Nothing evaluates" in cli("run", recipe, "--out", tmp_path / "run", "--skip", "eval").err
    hub.add(REPO, private=False)
    assert cli("run", recipe, "--out", tmp_path / "run").code == 2
    assert not (tmp_path / "run").exists()

    hub.repos.clear()
    assert cli("run", recipe, "--out", tmp_path / "run").code == 0
    assert load_adapter(REPO).digest() == load_adapter(tmp_path / "run").digest()
    assert json.loads((tmp_path / "run/run.json").read_text())["stages"][-1]["url"] == f"{hub.url}/{REPO}"
    assert b"publish" not in hub.repos[REPO].files["recipe.toml"]


def test_scrubbing_keeps_settings_and_drops_what_is_private():
    snapshot = Path("/cache/models--acme--tiny/snapshots/abc123")
    given = {"model": str(snapshot), "judge": "local:/models/big", "data": "C:\\data\\rows.csv"}
    given["options"] = {"judge.api_key": "x", "url": "http://host", "reward_key": "solved", "max_tokens": 5}
    assert scrub(given) == {
        "model": "acme/tiny",
        "judge": "local:big",
        "data": "rows.csv",
        "options": {"reward_key": "solved", "max_tokens": 5},
    }
