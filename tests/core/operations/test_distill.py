"""`distill`, with a loopback teacher that is reached through the real client."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.judge_server import Answer, error, judge_server
from tests.label_files import label_rows, read_jsonl, write_csv, write_jsonl
from tunewright import Context, InputError, RunError, Settings, distill, load_adapter, tool_call
from tunewright.base.episodes import Example
from tunewright.distillation import inputs
from tunewright.distillation.answers import Answers
from tunewright.distillation.rounds import has_stalled
from tunewright.operations.distill import Distillation
from tunewright.records.adapter import ReplacedPrompt
from tunewright.run.student import _skill
from tunewright.tuned.model import TunedModel

PROMPT = "Sort {it}.\n\n  Say first or second."
TEACHER = "openai-compatible:big"


def sort(body):
    return "first" if body["messages"][-1]["content"].endswith("a") else "second"


def texts(numbers):
    return [{"text": row["text"]} for row in label_rows(numbers)]


def asked(server):
    return [request["body"]["messages"][-1]["content"] for request in server.requests]


def rows_of(run, side):
    return read_jsonl((run / "distill" / "rows" / f"{side}.jsonl").read_text())


def inputs_of(run, side):
    return {row["messages"][-2]["content"] for row in rows_of(run, side)}


def recorded(numbers, prompt=PROMPT, **facts):
    return [
        {
            "messages": [
                {"role": "system", "content": prompt},
                {"role": "user", "content": row["text"]},
                {"role": "assistant", "content": row["label"]},
            ],
            "score": 1,
            "label_source": "model-labelled",
            "metadata": {"labelled_by": TEACHER, "input_tokens": 100, "output_tokens": 2, **facts},
        }
        for row in label_rows(numbers)
    ]


@pytest.fixture
def server():
    with judge_server() as server:
        server.script = sort
        yield server


@pytest.fixture
def collect(server, tiny_encoder, tmp_path, monkeypatch):
    """Distil as far as the rows, without training."""
    monkeypatch.setattr(Distillation, "finish", lambda work, _: work)

    def run(source, out="run", **keywords):
        usual = {"teacher": TEACHER, "teacher_url": server.url, "system_prompt": PROMPT, "max_calls": 200}
        options = {"teacher.backoff": 0} | keywords.pop("options", {})
        return distill(source, tmp_path / out, model=tiny_encoder, options=options, **usual | keywords)

    return run


@pytest.fixture(scope="module")
def distilled(tiny_encoder, tmp_path_factory):
    """A whole run. Its teacher rambles about one input in 25, and is wrong about two of the gold rows."""
    folder = tmp_path_factory.mktemp("distilled")

    def script(body):
        number = int(body["messages"][-1]["content"].split()[0])
        if number % 25 == 7:
            return "I am sorry, but I cannot tell which it is."
        return "second" if number in (910, 912) else sort(body)

    with judge_server() as server:
        server.script = script
        result = distill(
            write_csv(folder / "inputs.csv", texts(range(100, 900))),
            folder / "run",
            teacher=TEACHER,
            teacher_url=server.url,
            system_prompt=PROMPT,
            max_calls=320,
            max_error=0.2,
            price=(2, 10),
            gold=label_rows(range(900, 915)),
            model=tiny_encoder,
            options={"train.steps": 40, "train.lr": 0.01},
        )
    return folder / "run", result, server


def test_the_teacher_gets_the_prompt_word_for_word_and_each_input_once(distilled):
    _, result, server = distilled
    assert len(set(asked(server))) == len(server.requests) == result["teacher_calls"] <= 320
    for request, text in zip(server.requests, asked(server), strict=True):
        expected = [{"role": "system", "content": PROMPT}, {"role": "user", "content": text}]
        assert request["body"]["messages"] == expected


def test_the_adapter_records_what_it_replaces_and_never_saw_the_held_out_rows(distilled):
    run, result, _ = distilled
    adapter = load_adapter(run)
    assert adapter.record.replaces == ReplacedPrompt(system_prompt=PROMPT)
    assert adapter.record.system_prompt is None
    assert adapter.record.teacher == adapter.record.calibration.teacher == TEACHER
    assert adapter.record.calibration.threshold == result["threshold"]
    assert adapter.record.constraint == {"choices": ["first", "second"]}
    held_out = inputs_of(run, "test") | inputs_of(run, "validation")
    assert not any(adapter.has_seen(Example("", [{"role": "user", "content": t}])) for t in held_out)
    assert result["student"] == "encoder"
    assert result["serve"].startswith(
        f"tunewright serve {run} --fallback {TEACHER} --fallback-url http://127"
    )


def test_a_held_out_answer_that_does_not_fit_is_a_disagreement(distilled):
    run, result, _ = distilled
    tested = inputs_of(run, "test")
    rambled = sum(int(text.split()[0]) % 25 == 7 for text in tested)
    assert result["unfit"]["test"] == rambled > 0
    assert result["agreement"] == pytest.approx(1 - rambled / len(tested))
    assert load_adapter(run).record.calibration.rows == len(tested)


def test_gold_rows_give_the_true_errors(distilled):
    run, result, _ = distilled
    assert (result["gold"]["teacher_error"], result["gold"]["student_error"]) == (
        3 / 15,
        0,
    )  # it rambles once
    assert result["gold"]["cascade_error"] <= 3 / 15


def test_a_price_gives_the_cost_and_the_saving(distilled):
    _, result, _ = distilled
    call = (11 * 2 + 7 * 10) / 1e6
    assert result["spent"] == pytest.approx(result["teacher_calls"] * call)
    assert result["saved_per_1000"] == pytest.approx(1000 * result["coverage"] * call)
    assert result["break_even_requests"] == pytest.approx(result["teacher_calls"] / result["coverage"], abs=1)


def test_day_two_trains_on_old_and_new_rows_and_tests_on_the_audit(distilled, cli, tmp_path):
    old = shutil.copytree(distilled[0], tmp_path / "old")
    audits = recorded(range(3000, 3060), audit=True)
    record = write_jsonl(tmp_path / "record.jsonl", recorded(range(4000, 4040), audit=False) + audits)
    command = ["distill", "--from", old, record, "--out", tmp_path / "new", "-o", "train.steps=1"]
    outcome = cli(*command, "--price", "1,1")
    assert outcome.code == 0, outcome.err
    new, drawn = tmp_path / "new", {row["messages"][1]["content"] for row in audits}
    assert inputs_of(new, "test") | inputs_of(new, "validation") <= drawn
    learned = {row["messages"][0]["content"] for row in rows_of(old, "train")}
    assert learned | {row["text"] for row in texts(range(4000, 4040))} <= inputs_of(new, "train")
    assert inputs_of(new, "train").isdisjoint(inputs_of(old, "test"))
    assert "student vs live" in outcome.out and "After 0 calls" in outcome.out
    assert "There is no threshold" in outcome.out and "tunewright serve" not in outcome.out


def test_a_later_run_keeps_the_test_rows_whose_answers_did_not_fit(distilled, collect, tmp_path):
    old, result, _ = distilled
    work = collect(texts(range(100, 900)), start=old, max_calls=0)
    assert inputs_of(tmp_path / "run", "test") == inputs_of(old, "test")
    assert work.unfit["test"] == result["unfit"]["test"] > 0


def test_an_adapters_own_folder_brings_its_runs_prompt_and_answers(distilled, collect, server):
    old, _, earlier = distilled
    work = collect(texts(range(100, 900)), start=old / "adapter", system_prompt=None, max_calls=100)
    assert work.prompt.system_prompt == PROMPT
    assert set(asked(server)).isdisjoint(asked(earlier))


def test_an_adapter_that_was_trained_on_a_file_goes_on_as_one(encoder_run, cli, tmp_path):
    rows = [row | {"messages": row["messages"][1:]} for row in recorded(range(3000, 3030), audit=True)]
    record = write_jsonl(tmp_path / "record.jsonl", rows)
    command = ["distill", "--from", encoder_run, record, "--out", tmp_path / "new", "-o", "train.steps=1"]
    assert cli(*command, "--json").json["rows"]["train"] > 150
    assert load_adapter(tmp_path / "new").record.replaces is None  # so its fallback is still told the labels


@pytest.mark.slow
def test_tool_calls_are_distilled_into_a_decoder_whose_card_names_the_teacher(
    server, cli, tiny_model, tmp_path
):
    parameters = {"type": "object", "properties": {"as": {"type": "string"}}, "required": ["as"]}
    tools = [{"type": "function", "function": {"name": "file", "parameters": parameters}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    server.script = lambda body: Answer(calls=[("file", {"as": sort(body)})])
    (source := tmp_path / "inputs.txt").write_text("".join(f"{row['text']}\n" for row in texts(range(12))))
    teacher = ["--teacher", TEACHER, "--teacher-url", server.url, "--tools", tmp_path / "tools.json"]
    (tmp_path / "prompt.txt").write_text("File it.")
    teacher += ["--system-prompt-file", tmp_path / "prompt.txt"]
    student = ["--model", tiny_model, "-o", "train.steps=1", "--out", tmp_path / "run", "--json"]
    result = cli("distill", source, *teacher, *student).json
    assert (result["student"], result["shape"], result["threshold"]) == ("decoder", "calls", None)
    prompts = [each["system_prompt"] for each in json.loads(Path(result["evaluation"]).read_text())["models"]]
    assert prompts == ["File it.", None]  # the base model is told the job, and the student has learned it
    assert all(request["body"]["tools"] == tools for request in server.requests)
    with TunedModel.open(tmp_path / "run") as tuned:
        assert tuned.shape.agree("Done.", "done.") and not tuned.shape.agree("Done.", "It is refused.")
    assert load_adapter(tmp_path / "run").record.replaces.tools == tools
    assert cli("distill", source, *teacher, *student).json["teacher_calls"] == len(server.requests) == 12
    release = cli("publish", tmp_path / "run", tmp_path / "out", "--publisher", "folder", "--allow-unproven")
    assert release.code == 0, release.err
    assert f"distilled from `{TEACHER}`" in (tmp_path / "out" / "README.md").read_text()
    assert load_adapter(tmp_path / "out").record.replaces.tools == tools


def test_it_says_what_it_will_spend_before_the_first_call(collect, server, caplog):
    caplog.set_level("INFO")
    said = []
    server.script = lambda body: said.append(caplog.text) or sort(body)
    collect(texts(range(500)), price="1,2")
    assert f"Up to 200 calls to {TEACHER}: about" in said[0] and "$" in said[0]


def test_rounds_ask_about_the_inputs_that_are_in_doubt(collect, server, tmp_path):
    """Nine inputs in ten are of one easy kind."""
    easy = [{"text": f"zzzz zzzz zzzz {n}"} for n in range(900)]
    server.script = lambda body: "easy" if "z" in body["messages"][-1]["content"] else sort(body)
    collect(easy + texts(range(100, 200)), max_calls=200)
    later = [text for text in asked(server)[160:] if text in inputs_of(tmp_path / "run", "train")]
    assert sum("z" not in text for text in later) > len(later) / 2


def test_rounds_end_when_they_no_longer_help(collect, server):
    rows = [{"text": f"{word} {n}"} for word in ("aaaa aaaa a", "zzzz zzzz z") for n in range(600)]
    server.script = lambda body: "first" if "a" in body["messages"][-1]["content"] else "second"
    collect(rows, max_calls=1000)
    assert len(server.requests) < 800
    assert not has_stalled([None, 0.8, 0.79, 0.81]) and has_stalled([None, 0.8, 0.79, 0.801])


def test_answered_and_repeated_inputs_cost_no_call(collect, server, tmp_path):
    rows = label_rows(range(100)) + [row | {"label": ""} for row in label_rows(range(100, 130))] * 3
    collect(write_csv(tmp_path / "log.csv", rows))
    assert sorted(asked(server)) == sorted(row["text"] for row in texts(range(100, 130)))


def test_a_lone_column_is_the_input_unless_its_header_is_one(collect, server, tmp_path):
    sentences = [f"Where is my parcel number {n} a" for n in range(20)]
    collect(write_csv(tmp_path / "named.csv", [{"ticket": text} for text in sentences]))
    assert sorted(asked(server)) == sorted(sentences)
    (tmp_path / "bare.csv").write_text("\n".join(sentences))
    with pytest.raises(InputError, match="header=false"):
        collect(tmp_path / "bare.csv", "other")
    assert sum(collect(tmp_path / "bare.csv", "other", options={"header": False}).rows.values()) == 20


def test_related_inputs_stay_on_one_side_and_a_very_common_one_is_taught(collect, tmp_path):
    rows = [row | {"customer_id": f"c{at // 3}"} for at, row in enumerate(texts(range(150)))]
    common = [{"text": f"hello {n} a", "customer_id": f"d{n}"} for n in range(8)]
    collect(rows + common * 50)
    train, test = ({row["customer_id"] for row in rows_of(tmp_path / "run", s)} for s in ("train", "test"))
    assert test and train.isdisjoint(test) and {row["customer_id"] for row in common} <= train


@pytest.mark.parametrize(
    ("failure", "after"),
    [(error(402, "No credit."), 5), (error(503, "Down."), 60), (error(429, "Slow."), 150)],
)
def test_after_an_outage_no_answer_is_paid_for_twice(collect, server, failure, after):
    paid, lock = [], threading.Lock()

    def script(body):
        with lock:
            if len(paid) >= after:
                return failure
            paid.append(body["messages"][-1]["content"])
        return sort(body)

    server.script = script
    with pytest.raises(RunError, match=f"The {after} answers so far are kept"):
        collect(texts(range(500)))
    after = 1000
    work = collect(texts(range(500)))
    assert len(paid) == len(set(paid)) == len(work.teacher.paid) <= 200


def test_an_input_that_always_fails_stops_nothing(collect, server, tmp_path):
    server.script = lambda b: error(400, "No.") if b["messages"][-1]["content"] == "7 b" else sort(b)
    rows = collect(texts(range(60))).rows
    assert sum(rows.values()) == 59 + ("7 b" in inputs_of(tmp_path / "run", "test"))


def test_a_failed_call_stays_in_the_test_as_a_disagreement(collect, server, tmp_path):
    collect(texts(range(60)), "whole")
    tested = inputs_of(tmp_path / "whole", "test")
    server.script = lambda b: error(400, "No.") if b["messages"][-1]["content"] == min(tested) else sort(b)
    assert collect(texts(range(60))).unfit["test"] == 1
    assert inputs_of(tmp_path / "run", "test") == tested


def test_other_settings_go_on_in_a_new_run_with_the_same_answers(collect, server, tmp_path):
    collect(texts(range(500)))
    paid, tested = len(server.requests), inputs_of(tmp_path / "run", "test")
    with pytest.raises(InputError, match=r"max_calls.*--from"):
        collect(texts(range(500)), max_calls=300)
    with pytest.raises(InputError, match="another prompt"):
        collect(texts(range(500)), "new", start=tmp_path / "run", system_prompt="Other.")
    collect(texts(range(500)), "new", start=tmp_path / "run", max_calls=0)
    collect(texts(range(500)), "newer", start=tmp_path / "new", max_calls=0)
    assert len(server.requests) == paid and inputs_of(tmp_path / "newer", "test") == tested


def test_a_record_that_has_grown_does_not_stop_a_resume(collect, tmp_path, caplog):
    first = collect(write_jsonl(tmp_path / "record.jsonl", recorded(range(50)))).rows
    assert collect(write_jsonl(tmp_path / "record.jsonl", recorded(range(70)))).rows == first
    assert "20 rows came after this run began" in caplog.text


def test_after_an_alarm_only_the_later_audits_are_held_out(collect, tmp_path):
    audit = {"audit": True, "bound": "abc 0.5 0.05"}
    good = recorded(range(100, 200), **audit, disagrees=False)
    drifted = recorded(range(200, 240), **audit, disagrees=True)
    collect(write_jsonl(tmp_path / "record.jsonl", good + drifted + recorded(range(300, 340), audit=True)))
    assert min(int(text.split()[0]) for text in inputs_of(tmp_path / "run", "test")) > 200
    assert {row["text"] for row in texts(range(100, 200))} <= inputs_of(tmp_path / "run", "train")


def test_of_many_audits_the_latest_are_held_out(collect, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_TESTED", 20)
    monkeypatch.setattr(inputs, "MOST_VALIDATED", 5)
    collect(write_jsonl(tmp_path / "record.jsonl", recorded(range(100, 200), audit=True)))
    assert min(int(text.split()[0]) for text in inputs_of(tmp_path / "run", "test")) >= 175


def test_several_prompts_are_listed_and_one_is_picked(collect, server, tmp_path):
    rows = recorded(range(40)) + recorded(range(100, 130), "Translate.")
    unnamed = {"teacher": None, "system_prompt": None}
    with pytest.raises(
        InputError, match=r"--prompt 1  40 rows: 'Sort.*\n  --prompt 2  30 rows: 'Translate.'"
    ):
        collect(rows, **unnamed)
    assert not (tmp_path / "run").exists()
    work = collect(rows, prompt=2, **unnamed)
    assert (work.prompt.system_prompt, work.name, sum(work.rows.values())) == ("Translate.", TEACHER, 30)
    assert sum(collect(rows, "by-text").rows.values()) == 40
    assert not server.requests


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (texts(range(50)), {"teacher": None}, "--teacher"),
        (texts(range(50)), {"max_calls": 1}, "raise --max-calls"),
        (texts(range(50)), {"price": "2"}, "two numbers"),
        (texts(range(50)), {"options": {"train.stepz": 1}}, "stepz"),
        (texts(range(50)), {"options": {"teacher.nope": 1}}, "nope"),
        (texts(range(50)), {"gold": texts(range(5))}, "has no answer"),
        (texts(range(50)), {"gold": label_rows(range(300))}, "--gold alone"),
        (recorded(range(50)), {"teacher": "openai-compatible:other"}, "leave out --teacher"),
        (recorded(range(50)), {"system_prompt": "Other."}, "not among"),
        (recorded(range(50), audit=False), {}, "--audit"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(collect, server, tmp_path, rows, keywords, message):
    with pytest.raises(InputError, match=message):
        collect(rows, **keywords)
    assert not server.requests and not (tmp_path / "run").exists()


def test_a_teacher_whose_first_answers_are_useless_is_asked_no_further(collect, server):
    server.script = lambda body: Answer("Let me think", "length")
    with pytest.raises(RunError, match="cut off"):
        collect(texts(range(500)))
    assert len(server.requests) < 20


def test_the_answers_are_as_private_as_the_inputs(collect, tmp_path):
    (source := write_csv(tmp_path / "inputs.csv", texts(range(30)))).chmod(0o600)
    collect(source)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "run").rglob("*.jsonl")} == {0o600}


def test_the_teacher_is_sent_the_programs_tool_choice(collect, server):
    tools = [{"type": "function", "function": {"name": "file", "parameters": {"type": "object"}}}]
    server.script = lambda body: Answer(calls=[("file", {"as": sort(body)})])
    collect(texts(range(12)), tools=tools, tool_choice="file")
    assert server.requests[0]["body"]["tool_choice"] == {"type": "function", "function": {"name": "file"}}
    with pytest.raises(InputError, match="--tool-choice other"):
        collect(texts(range(12)), "other", tools=tools, tool_choice="other")


def test_an_input_that_ends_on_a_tools_result_is_asked_whole(collect, server):
    def loop(text):
        called = {"role": "assistant", "tool_calls": [tool_call("find", {})]}
        return [
            {"role": "user", "content": "Go."},
            called,
            {"role": "tool", "tool_call_id": "call_0", "content": text},
        ]

    collect([{"messages": loop(row["text"])} for row in texts(range(12))])
    assert [request["body"]["messages"][-1]["role"] for request in server.requests] == ["tool"] * 12


def read_answers(said, **prompt):
    example, prompt = Example("", [{"role": "user", "content": "text"}]), ReplacedPrompt(**prompt)
    answered = [
        (inputs.Input(example, prompt), inputs.Answer({"role": "assistant", "content": text}))
        for text in said
    ]
    with Context(Settings()) as context:
        answers = Answers(context, answered)
        return answers.shape.name, [answers.target(answer) for _, answer in answered]


def test_untidy_labels_are_respelled_or_left_out_and_new_ones_join():
    untidy = ["**Bug**", "bug.", "<think>Hm.</think>\nbilling", "refund", "sales", "sales", "oops", ""]
    rambling = ["I do not know that"] * 2 + [f"Well, {n} of these could be a bug, I guess." for n in range(9)]
    shape, targets = read_answers(
        ["bug", "billing"] * 20 + untidy + rambling, system_prompt="bug/billing/refund"
    )
    assert shape == "label"
    assert targets[40:] == ["bug", "bug", "billing", "refund", "sales", "sales", *[None] * 13]


def test_json_is_unfenced_and_held_to_the_schema():
    said = [f'{{"n": {n}}}' for n in range(20)] + ['```json\n{"n": 1}\n```', '{"n": "one"}', *["Sure! {"] * 4]
    shape, targets = read_answers(said)
    assert (shape, targets[20:23]) == ("json", ['{"n": 1}', '{"n": "one"}', None])
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    assert read_answers(said, response_format=form)[1][20:23] == ['{"n": 1}', None, None]


@pytest.mark.parametrize("strays", [1, 4])
def test_a_list_among_objects_is_not_learned(strays):
    said = [f'{{"n": {n}}}' for n in range(40)]
    assert read_answers(said + ['[{"n": 1}]'] * strays) == ("json", said + [None] * strays)


def test_a_list_of_entities_is_learned_as_the_teacher_writes_it():
    said = [f'[{{"text": "text", "type": "kind {n}"}}]' for n in range(20)]
    assert read_answers(said) == ("code", said)


def test_the_fence_of_most_answers_is_found():
    example = inputs.Input(Example("", [{"role": "user", "content": "text"}]), ReplacedPrompt())
    said = [f'```json\n{{"n": {n}}}\n```' for n in range(3)] + ['{"n": 3}', '{"n": 4}']
    answered = [(example, inputs.Answer({"role": "assistant", "content": text})) for text in said]
    with Context(Settings()) as context:
        assert [Answers(context, some).fence for some in (answered, answered[2:])] == ["```json", None]


def test_an_answer_is_held_to_the_schemas_formats_as_in_an_audit():
    said = [f'{{"day": "2026-03-{n}"}}' for n in range(10, 29)] + ['{"day": "soon"}']
    schema = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    form = {"type": "json_schema", "json_schema": {"name": "day", "schema": schema}}
    assert read_answers(said, response_format=form)[1] == [*said[:-1], None]


@pytest.mark.slow
def test_a_kill_in_each_phase_repeats_no_call_but_those_in_flight(server, tiny_encoder, tmp_path):
    run, in_flight = tmp_path / "run", 2
    source = write_csv(tmp_path / "inputs.csv", texts(range(100, 900)))
    command = [
        sys.executable,
        "-m",
        "tunewright",
        "distill",
        source,
        "--out",
        run,
        "--max-calls",
        250,
        "--json",
    ]
    command += ["--teacher", TEACHER, "--teacher-url", server.url, "-o", f"teacher.concurrency={in_flight}"]
    command += ["--model", tiny_encoder, "-o", "train.steps=40", "-o", "train.lr=0.01", "--max-error", 0.2]
    server.script = lambda body: time.sleep(0.005) or sort(body)
    phases = {
        "first answers": lambda: len(server.requests) > 5,
        "held-out rows": lambda: len(server.requests) > 60,
        "the random round": lambda: len(server.requests) > 135,
        "a chosen round": lambda: len(server.requests) > 175,
        "training": (run / "run.json").exists,
        "calibration": (run / "adapter").exists,
        "evaluation": (run / "evaluations").exists,
    }
    for phase, has_begun in phases.items():
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL, env=os.environ) as process:
            while not has_begun():
                assert process.poll() is None, f"It ended before {phase}."
                time.sleep(0.002)
            process.kill()
    result = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    calls = Counter(asked(server))
    assert len(calls) == result["teacher_calls"] <= 250
    assert calls.total() - len(calls) <= 4 * in_flight
    assert result["threshold"] is not None and result["agreement"] == 1


def test_the_trial_for_a_student_is_fair_to_rows_that_are_sorted_by_label():
    labels = np.eye(10).repeat(8, axis=0)
    assert _skill(labels, labels) == 1


def plain_inputs(groups):
    """An input for each of these ids of a group."""
    examples = (
        Example(str(n), [{"role": "user", "content": f"row {n}"}], group_ids={"user": str(group)})
        for n, group in enumerate(groups)
    )
    return [inputs.Input(example, ReplacedPrompt()) for example in examples]


def test_related_inputs_are_held_out_as_often_as_single_ones():
    test = inputs.draw(plain_inputs([*range(1500), *[*range(2000, 2500)] * 3]), 2500, 0, inputs.Earlier({}))[
        "test"
    ]
    assert np.mean([int(each.example.id) >= 1500 for each in test]) == pytest.approx(0.5, abs=0.1)


def test_a_later_run_with_more_calls_has_a_larger_test_that_no_round_has_chosen_from(collect, tmp_path):
    first = collect(texts(range(900)), max_calls=60)
    second = collect(texts(range(900)), "more", max_calls=400, start=tmp_path / "run")
    tests = [{each.key for each in work.sides["test"]} for work in (first, second)]
    assert tests[0] < tests[1] and len(tests[1]) > 100
    assert tests[1].isdisjoint(each.key for each in first.sides["train"])


def test_after_a_stop_among_the_held_out_rows_a_smaller_run_draws_anew(collect, server, tmp_path):
    server.script = lambda body: sort(body) if len(server.requests) < 60 else error(402, "No credit.")
    with pytest.raises((InputError, RunError)):
        collect(texts(range(300)), max_calls=300)
    server.script = sort
    assert collect(texts(range(300)), "more", max_calls=10, start=tmp_path / "run").rows["train"]


def test_a_label_that_recurs_only_in_different_sets_is_learned():
    rare = ["legal, bug", "legal, billing", "legal", "bug, billing, legal"]
    rambling = [f"Well, {n} of these could be a bug, I guess, but who can tell." for n in range(9)]
    shape, targets = read_answers(["bug", "billing", "bug, billing"] * 12 + rare + rambling)
    assert (shape, targets[36:]) == ("labels", rare + [None] * 9)


def test_a_tolerance_makes_grades_a_score(collect, server):
    server.script = lambda body: str(1 + int(body["messages"][-1]["content"].split()[0]) % 4)
    assert collect(texts(range(60)), options={"tolerance": 1}).rows["test"]
