"""Values of the first format that the stored fixtures do not hold."""

import json
from hashlib import sha256

import pytest

from tests.label_files import write_jsonl
from tunewright import Context, Example, Job, Settings, train_adapter
from tunewright.records import migrate
from tunewright.tuned.model import TunedModel


def test_only_a_stage_that_trains_keeps_the_old_defaults_of_training():
    specs = [
        {"kind": "optimize-prompt", "name": "search", "validation_limit": 50},
        {"kind": "dpo", "name": "dpo", "validation_limit": 200, "keep_checkpoints": 2},
    ]
    stages = [{"kind": spec["kind"], "name": spec["name"]} for spec in specs]
    run = migrate.run({"config": {"options": {}, "stages": specs}, "stages": stages})
    assert ["safeguard" in stage["pinned"] for stage in run["stages"]] == [False, True]


def test_a_recipe_that_turned_the_fitting_off_keeps_the_plain_defaults():
    stage = migrate.stage({"kind": "sft", "fit_lr": False, "from_data": ["rank"], "batch_size": 4})
    assert stage == {"kind": "sft", "lr": 1e-3, "epochs": 1, "batch_size": 4}


@pytest.mark.parametrize(("task", "digest"), [("sales", "af3f7c37e8c2"), ("euler", "42efac557023")])
def test_a_stored_run_keeps_the_examples_that_its_release_generated(task, digest):
    stored = {"task": task, "options": {"train_tasks": 2, "test_tasks": 1} if task == "euler" else {}}
    job = Job(Context(Settings(task=task, options=stored["options"] | migrate.task_options(stored))))
    drawn = [
        (example.messages, example.row) for split in ("train", "test") for example in job.examples(split)
    ]
    assert sha256(json.dumps(drawn).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize(("prompts", "holds"), [(7, True), (1, False)])
def test_a_threshold_holds_for_other_system_prompts_if_the_rows_had_many(
    tiny_model, tmp_path, prompts, holds
):
    def chat(system, n):
        turns = {"system": system, "user": f"row {n}", "assistant": "ab"[n % 2]}
        return [{"role": role, "content": text} for role, text in turns.items()]

    data = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": chat(f"Shop {n % prompts}.", n)} for n in range(20)]
    )
    run = train_adapter(tmp_path / "run", data=data, model=tiny_model, steps=1)
    with TunedModel.open(run) as tuned:
        tuned.record.fixed_system_prompt = None  # as the first format has it
        assert tuned.is_own_job(Example("", chat("Shop 3.", 0)[:2]), tuned.constraint) == holds
