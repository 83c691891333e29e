import json
from functools import partial
from itertools import count

import pytest

from tunewright import Episode, Ungraded, run_recipe
from tunewright.records.run import Recipe


@pytest.fixture
def model(scripted_backend):
    return scripted_backend


@pytest.fixture
def rollout(cli, model, tmp_path):
    flags = ["--task", "echo", "--backend", "scripted", "--out", tmp_path / "out.jsonl", "--json"]
    return lambda *more: cli("rollout", *flags, *more)


def read(path):
    return [Episode.from_json(json.loads(line)) for line in path.read_text().splitlines()]


def failing_from(number):
    def script(request):
        if int(request.messages[0]["content"][:3]) >= number:
            raise Ungraded("the server is down")
        return "a"

    return script


def test_episodes_are_written_in_order_and_never_over_a_file(rollout, model, tmp_path):
    summary = rollout("--samples", 2).json
    episodes = read(tmp_path / "out.jsonl")
    assert [(e.example.id, e.sample) for e in episodes] == [
        (str(n), s) for n in range(100, 164) for s in (0, 1)
    ]
    assert (summary["episodes"], summary["reward"], episodes[0].value) == (128, 1.5, 2)
    assert {request.sampling.temperature for request in model.requests} == {1}
    assert rollout().code == 2 and read(tmp_path / "out.jsonl") == episodes
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]


def test_without_out_the_episodes_are_printed(cli, model):
    outcome = cli("rollout", "--task", "echo", "--backend", "scripted", "--limit", 3, "--no-grade")
    assert [json.loads(line)["score"] for line in outcome.out.splitlines()] == [None] * 3


def test_a_few_failures_are_kept_as_ungraded(rollout, model, tmp_path):
    model.script = failing_from(162)
    assert rollout().json["ungraded"] == 2
    assert [e.value for e in read(tmp_path / "out.jsonl")][-3:] == [1, None, None]


def test_an_outage_ends_the_rollout_and_it_resumes(rollout, model, tmp_path):
    rollout = partial(rollout, "--no-grade")
    model.script = failing_from(140)
    outcome = rollout()
    assert outcome.code == 1 and "the server is down" in outcome.err
    with (tmp_path / "out.jsonl.unfinished").open("a") as journal:
        journal.write('[{"cut sh')
    model.script, model.requests = lambda request: "a", []
    assert "--resume" in rollout().err
    assert "other settings (max_tokens)" in rollout("--resume", "--max-tokens", 2).err
    assert rollout("--resume").json["ungraded"] == 0
    assert (len(model.requests), len(read(tmp_path / "out.jsonl"))) == (24, 64)


def test_a_rollout_of_the_first_release_goes_on_with_its_own_examples(cli, model, tmp_path):
    def rollout(out, *more):
        flags = ["--task", "sales", "--backend", "scripted", "--limit", 4, "--no-grade"]
        return cli("rollout", *flags, "--out", tmp_path / out, *more)

    def until_the_third_call(request):
        if next(calls) > 1:
            raise Ungraded("the server is down")
        return "ACTION: CLOSE\nCONTENT: Sign."

    calls, model.script = count(), until_the_third_call
    assert rollout("old", "-o", "wordings=few").code == 1
    assert "other settings (options)" in rollout("old", "--resume").err
    header, *played = map(json.loads, (journal := tmp_path / "old.unfinished").read_text().splitlines())
    del header["student"], header["options"]["wordings"]
    journal.write_text("".join(json.dumps(line) + "\n" for line in [header, *played]))
    model.script = lambda request: "ACTION: CLOSE\nCONTENT: Sign."
    assert played and rollout("old", "--resume").code == rollout("new", "-o", "wordings=few").code == 0
    assert [e.example for e in read(tmp_path / "old")] == [e.example for e in read(tmp_path / "new")]


def test_an_adapter_brings_its_task_and_base(cli, echo_run):
    outcome = cli("rollout", "--adapter", echo_run, "--limit", 4)
    episodes = [Episode.from_json(json.loads(line)) for line in outcome.out.splitlines()]
    assert [e.completion == e.example.target for e in episodes] == [True] * 4


def test_as_a_stage_it_plays_the_newest_adapter(tiny_model, echo_run, registry, tmp_path):
    stages = [
        {"kind": "rollout", "name": "before", "limit": 6},
        {"kind": "sft", "from": str(echo_run), "steps": 1, "lr": 1e-6},
        {"kind": "rollout", "name": "after", "limit": 6},
    ]
    run_recipe(Recipe(task="echo", model=str(tiny_model), stages=stages), tmp_path, registry=registry)
    before, after = (read(tmp_path / "stages" / name / "episodes.jsonl") for name in ("before", "after"))
    assert [sum(e.score.metrics["accuracy"] for e in episodes) for episodes in (before, after)] == [0, 6]
    assert [e.example.id for e in before] != [e.example.id for e in after]
