import json
import tomllib

import pytest


@pytest.fixture
def tickets(tmp_path):
    rows = [f"ticket {n},{'fee' if n % 4 else 'card'}" for n in range(40)]
    (tmp_path / "tickets.csv").write_text("\n".join(["text,label", *rows, *rows[:3], "TICKET  9,fee"]))
    return tmp_path / "tickets.csv"


def test_check_counts_rows_duplicates_labels_and_overlap(cli, tickets, tmp_path):
    other = tmp_path / "other.jsonl"
    prompts = ["Ticket 1", "ticket 2", "something new"]
    other.write_text("\n".join(json.dumps({"prompt": p, "completion": "Sorry."}) for p in prompts))
    report = cli("data", "check", tickets, "--against", other, "--json").json

    assert (report["format"], report["rows"], report["problems"]) == ("columns", 44, [])
    assert (report["duplicates"], report["near_duplicates"], report["overlap"]) == (3, 1, 2)
    assert report["labels"] == {"fee": 33, "card": 11}
    assert cli("data", "check", other, "--against", tickets, "--json").json["overlap"] == 2
    assert "fee 33 (75.0%)" in cli("data", "check", tickets).out


def test_check_lists_every_bad_row(cli, tickets):
    tickets.write_text("text,label\na,x\nb,\nc,y\nd,y,z\n")
    result = cli("data", "check", tickets, "--json")
    problems = json.loads(result.out)["problems"]
    assert result.code == 2 and "Bad rows: 2 of 4" in result.err
    assert [(p["row"], p["line"], p["field"]) for p in problems] == [(2, 3, "label"), (4, 5, None)]
    assert cli("data", "check", tickets, "--skip-bad-rows", "--json").json["usable"] == 2
    tickets.write_text('{"a"\n{"b"\n')
    assert len(json.loads(cli("data", "check", tickets, "--json").out)["problems"]) == 2


def test_check_shows_the_trained_tokens_and_what_the_limit_cuts(cli, tiny_model, tmp_path):
    rows = [("a", "[red]yes"), ("b", "x" * 30), ("c" * 40, "no")]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in rows))
    command = ["data", "check", tmp_path / "a.jsonl", "--model", tiny_model, "--max-tokens", "40"]
    tokens = cli(*command, "--json").json["tokens"]

    # The template adds 19 tokens to a prompt and one to a reply, and each character is a token.
    assert [tokens[key] for key in ("min", "median", "max")] == [29, 51, 62]
    assert [tokens[key] for key in ("rows_cut", "rows_dropped", "trained_tokens_lost")] == [0, 2, 31 + 3]
    assert "assistant\n⟦[red]yes<|im_end|>⟧" in cli(*command).out


def test_check_finds_the_task_that_reads_a_file(cli, tmp_path):
    assert cli("data", "generate", "--split", "validation", "--out", tmp_path / "a.jsonl").code == 0
    report = cli("data", "check", tmp_path / "a.jsonl", "--json").json
    assert (report["task"], set(report["labels"])) == ("should-respond", {"RESPOND", "IGNORE", "STOP"})


def test_convert_prints_all_or_nothing(cli, tickets, tmp_path):
    tickets.write_text("text,label\na\u2028b,x\nc,\n")
    failed = cli("data", "convert", tickets)
    assert (failed.code, failed.out) == (2, "")
    [line] = cli("data", "convert", tickets, "--skip-bad-rows", "-o", "system_prompt=Sort.").out.splitlines()
    assert [message["content"] for message in json.loads(line)["messages"]] == ["Sort.", "a\u2028b", "x"]
    assert "never overwritten" in cli("data", "convert", tickets, "--out", tickets).err


def test_init_writes_a_recipe_that_runs(cli, tickets, tiny_model, tmp_path):
    tickets.write_text(tickets.read_text().replace("text,label", "body,kind"))
    recipe = tmp_path / "recipes" / "tickets.toml"
    command = [
        "init",
        tickets,
        "--out",
        recipe,
        "--model",
        tiny_model,
        "-o",
        "input=body",
        "-o",
        "target=kind",
    ]
    assert cli(*command).code == 0
    assert tomllib.loads(recipe.read_text())["data"] == "../tickets.csv"
    assert "never overwritten" in cli(*command).err

    result = cli("run", recipe, "--set", "sft.steps=1", "--out", tmp_path / "run", "--json").json
    assert (result["metric"], [model["name"] for model in result["models"]]) == ("accuracy", ["base", "sft"])


@pytest.mark.parametrize(
    ("row", "kinds"),
    [({"prompt": "a", "chosen": "b", "rejected": "c"}, ["sft", "dpo"]), ({"prompt": "a"}, ["grpo"])],
)
def test_init_picks_the_methods_that_fit(cli, tmp_path, row, kinds):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    recipe = tomllib.loads(cli("init", tmp_path / "a.jsonl", "--out", "-").out)
    assert [stage["kind"] for stage in recipe["stages"]] == [*kinds, "eval"]
