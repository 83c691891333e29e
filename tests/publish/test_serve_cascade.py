import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tunewright
from tests.judge_server import Answer, every_provider_on, judge_server
from tests.label_files import LABELS, label_rows, read_jsonl, with_threshold, write_jsonl
from tests.publish.calls import asking, eventually, streamed, whole
from tunewright import calibrate_adapter, load_adapter, train_adapter
from tunewright_publish import serve_adapters
from tunewright_publish.serve.checks import fitted
from tunewright_publish.serve.record import Record
from tunewright_publish.serve.structure import Structure

LARGE = "openai-compatible:large"


@pytest.fixture
def large():
    with judge_server() as server:
        server.answers("**First**.")
        yield server


@pytest.fixture
def cascade(label_run, large, tmp_path):
    @contextmanager
    def start(threshold, **values):
        adapter = with_threshold(label_run, tmp_path / "sorter", threshold)
        values = {"fallback": LARGE, "fallback_url": large.url} | values
        with (
            serve_adapters([adapter], port=0, **values) as server,
            openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client,
        ):
            yield server, client

    return start


def figures(server):
    text = httpx2.get(server.url.removesuffix("/v1") + "/metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {s.name.removeprefix("tunewright_").removesuffix("_total"): s.value for s in samples}


def test_replies_carry_the_confidence_that_predict_gives(cascade, label_run):
    with tunewright.load(label_run) as model:
        [expected] = model.predict("501 b")
    with cascade(0.5, fallback=None, fallback_url=None) as (_, client):
        reply = whole(client, asking("501 b", "sorter"))
        *_, last = client.chat.completions.create(**asking("501 b", "sorter"), stream=True)
        assert whole(client, asking("501 b", "sorter", temperature=1)).accepted is None
    for each in (reply, reply.choices[0], last):
        assert (each.confidence, each.accepted) == (pytest.approx(expected.confidence), True)
    assert reply.answered_by == "sorter"


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_confident_reply_stays_and_an_unsure_one_is_replaced(cascade, large, ask):
    with cascade(0.5) as (server, client):
        reply = ask(client, asking("501 b", "sorter", temperature=2))
        assert (reply.choices[0].message.content, reply.answered_by, large.requests) == (
            "second",
            "sorter",
            [],
        )
        assert figures(server)["fallback_tokens_saved"] == reply.usage.total_tokens
    with cascade(1.1) as (server, client):
        reply = ask(client, asking("501 b", "sorter"))
        assert (reply.choices[0].message.content, reply.answered_by) == ("first", LARGE)
        assert (reply.choices[0].accepted, reply.usage.total_tokens) == (False, 18)
        counts = figures(server)
        assert [
            counts[name] for name in ("requests", "deferred", "fallback_tokens", "request_seconds_count")
        ] == [1, 1, 18, 1]
        assert ask(client, asking("501 b", "base", max_tokens=2)).answered_by == "base"
    [system, user] = large.requests[0]["body"]["messages"]
    assert system["content"].endswith("labels:\nfirst\nsecond") and user == {
        "role": "user",
        "content": "501 b",
    }


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_caller_is_told_when_the_fallback_is_down(cascade, large, ask):
    with cascade(1.1, options={"fallback.timeout": 0.3}) as (server, client):
        for script in (lambda body: Answer("Down", status=500), large.hang):
            large.script = script
            with pytest.raises(openai.InternalServerError, match="not confident") as caught:
                ask(client, asking("501 b", "sorter"))
            assert (caught.value.status_code, caught.value.code) == (502, "fallback_unavailable")
        large.answers("first")
        assert ask(client, asking("501 b", "sorter")).answered_by == LARGE
        assert figures(server)["fallback_errors"] == 2


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "count", "parameters": COUNT}}]}
WORDS = "^([A-Za-z]+ ?)*$"
SENTENCE = "Your order has been shipped and will arrive tomorrow"
DIALECT = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize("ask", [whole, streamed])
def test_another_job_goes_to_the_fallback_as_it_was_sent_and_is_not_recorded(cascade, large, tmp_path, ask):
    talk = [{"role": "system", "content": "Count."}, {"role": "user", "content": "501 b"}]
    requests = [
        (schema_format(COUNT) | {"max_tokens": 50, "stop": ["END"]}, Answer('{"n": 1}'), "stop"),
        (TOOLS | {"temperature": 0.5}, Answer(calls=[("count", {"n": 1})]), "tool_calls"),
        (TOOLS | schema_format(COUNT), Answer('{"n": 1}'), "stop"),
        (schema_format(COUNT), Answer('{"n"', "length"), "length"),
        (schema_format(COUNT), Answer(ending="refusal"), "content_filter"),
    ]
    with cascade(1e-9, record=tmp_path / "record.jsonl", audit=1) as (_, client):
        for values, answer, finish in requests:
            large.answers(answer)
            reply = ask(client, asking(model="sorter", messages=talk, **values))
            assert (reply.answered_by, reply.accepted, reply.choices[0].finish_reason) == (
                LARGE,
                None,
                finish,
            )
            assert large.requests[-1]["body"].items() >= (values | {"messages": talk}).items()
        large.answers("first")
        ask(client, asking(model="sorter", messages=talk))
    assert large.requests[-1]["body"]["messages"][0]["content"].startswith("Count.\n\nClassify")
    assert (tmp_path / "record.jsonl").read_text() == ""


@pytest.mark.parametrize("provider", ["openai", "anthropic", "groq"])
def test_a_hosted_fallback_answers_a_response_after_an_outage(cascade, provider, monkeypatch):
    values = {"fallback": f"{provider}:m", "fallback_url": None, "options": {"fallback.backoff": 0}}
    with every_provider_on(monkeypatch) as hosted, cascade(1.1, **values) as (_, client):
        hosted.answers(Answer(status=503), Answer(calls=[("count", {"n": 2})]))
        tools = [{"type": "function", "name": "count", "parameters": COUNT}]
        [call] = client.responses.create(
            model="sorter", input="Two.", tools=tools, max_output_tokens=50
        ).output
    assert (call.name, json.loads(call.arguments)) == ("count", {"n": 2})
    assert json.dumps(COUNT) in json.dumps(body := hosted.requests[1]["body"]) and 50 in body.values()


def test_an_answer_that_does_not_fit_is_a_502(cascade, large):
    keyed = {
        "type": "object",
        "patternProperties": {WORDS: {"type": "integer"}},
        "additionalProperties": False,
    }
    nested = {"type": "array", "items": DIALECT | {"type": "string", "pattern": WORDS}}
    cases = [
        ({}, "first", ["", "I cannot tell."]),
        ({"stop": "c"}, "se", ["sad"]),
        (schema_format(COUNT), '{"n": 1}', ["One.", '{"n": "1"}']),
        (TOOLS, "One.", ["", Answer(calls=[("count", {})]), Answer(calls=[("other", {"n": 1})])]),
        (TOOLS | {"tool_choice": "required"}, Answer(calls=[("count", {"n": 1})]), ["One."]),
        (schema_format({"type": "string", "pattern": WORDS}), f'"{SENTENCE}"', [f'"{SENTENCE}."']),
        (schema_format({"type": "string", "format": "date"}), '"2026-03-01"', ['"soon"']),
        (schema_format({"type": "string", "format": "path"}), '"any\\ntext"', ["1"]),
        (schema_format(keyed), f'{{"{SENTENCE}": 1}}', [f'{{"{SENTENCE}.": 1}}', '{"a": "b"}']),
        (schema_format(DIALECT | nested), f'["{SENTENCE}"]', [f'["{SENTENCE}."]']),
    ]
    with cascade(1.1) as (_, client):
        for values, good, bad in cases:
            large.answers(good, *bad)
            assert whole(client, asking("501 b", "sorter", **values)).answered_by == LARGE
            for _ in bad:
                error = pytest.raises(
                    openai.InternalServerError, whole, client, asking("501 b", "sorter", **values)
                )
                assert error.value.status_code == 502


def test_a_schema_of_nested_alternatives_is_given_up():
    levels = {f"l{n}": {"anyOf": [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(60)}
    schema = {"$ref": "#/$defs/l0", "$defs": levels | {"l60": {"type": "integer"}}}
    assert fitted(tunewright.Reply("1"), Structure(tunewright.JsonSchema(schema)), []).text == "1"
    assert fitted(tunewright.Reply('"a"'), Structure(tunewright.JsonSchema(schema)), []) is None


def test_audits_give_way_to_deferrals(cascade, large):
    large.script = lambda body: '{"n": 1}' if "response_format" in body else large.hang(body) or "second"
    with cascade(0.5, audit=1, max_requests=20) as (server, client):
        for _ in range(24):
            assert whole(client, asking("501 b", "sorter")).accepted
        assert (
            whole(client, asking("501 b", "sorter", timeout=30, **schema_format(COUNT))).answered_by == LARGE
        )
        eventually(lambda: len(large.requests) == 4 + 1)
        large.released.set()
        eventually(lambda: figures(server)["audited"] == 20)
        assert (figures(server)["audits_skipped"], figures(server)["fallback_errors"]) == (4, 0)


def test_the_record_stays_whole_and_its_owners_alone(cascade, large, tmp_path, monkeypatch):
    monkeypatch.setattr("tunewright_publish.serve.record.log.disabled", True)  # the limit holds for logs too
    record, limits = tmp_path / "record.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    with cascade(1.1, record=record) as (_, client):
        whole(client, asking("1 a", "sorter"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (record.stat().st_size + 40, limits[1]))
        try:
            whole(client, asking("2 a", "sorter"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert len(read_jsonl(record.read_text())) == 1
        whole(client, asking("3 a", "sorter"))
    assert record.stat().st_mode & 0o777 == 0o600
    first, third = record.read_text().splitlines(keepends=True)
    nested = first.replace('"score"', '"tools": {"messages": [{}]}, "score"')
    for damaged, kept in [(nested, nested), (first + first[:40] + third, first + third), (first[:40], "")]:
        record.write_text(damaged)
        record.chmod(0o644)
        Record(record)
        assert (record.read_text(), record.stat().st_mode & 0o777) == (kept, 0o600)


def test_each_job_has_a_record_of_its_own(label_run, large, tmp_path):
    adapters = [with_threshold(label_run, tmp_path / name, 1.1) for name in ("live", "new")]
    adapters.append(
        with_threshold(label_run, tmp_path / "mood", 1.1, constraint={"choices": ["sure", "fine"]})
    )
    large.answers("first", "second", "fine")
    values = {"fallback": LARGE, "fallback_url": large.url, "record": tmp_path / "kept.jsonl"}
    with serve_adapters(adapters, port=0, **values) as server:
        for name in ("live", "new", "mood"):
            httpx2.post(f"{server.url}/chat/completions", json=asking(model=name))
    for file, answers in [("kept.jsonl", ["first", "second"]), ("kept.mood.jsonl", ["fine"])]:
        assert [
            row["messages"][-1]["content"] for row in read_jsonl((tmp_path / file).read_text())
        ] == answers


def test_a_slow_lookup_of_the_fallbacks_host_stalls_no_local_reply(cascade, large, monkeypatch):
    look_up, asked, released = socket.getaddrinfo, threading.Event(), threading.Event()

    def slowly(host, *rest, **keywords):
        if host in ("localhost", b"localhost"):
            asked.set()
            released.wait()
        return look_up(host, *rest, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    url = large.url.replace("127.0.0.1", "localhost")
    with cascade(1.1, fallback_url=url) as (_, client), ThreadPoolExecutor(1) as pool:
        deferred = pool.submit(whole, client, asking("501 b", "sorter"))
        try:
            assert asked.wait(60)
            assert whole(client, asking("501 b", "base", max_tokens=1, timeout=30)).answered_by == "base"
        finally:
            released.set()
        assert deferred.result().answered_by == LARGE


def test_nothing_is_kept_without_the_flag(cascade, large, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    with cascade(1.1, audit=1) as (_, client):
        whole(client, asking("501 b", "sorter"))
    assert not any(b"501 b" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_what_was_recorded_is_trained_on(cascade, large, label_run, tiny_model, tmp_path):
    record = tmp_path / "deferred.jsonl"
    large.answers("second", "I cannot tell.", "first")
    for texts in (["901 b", "what?"], ["902 a"]):
        with cascade(1.1, record=record) as (_, client):
            for text in texts:
                with suppress(openai.InternalServerError):
                    whole(client, asking(text, "sorter"))
        with record.open("a") as file:
            file.write('{"messages": "cut short by a kill' * (len(texts) == 2))
    rows = read_jsonl(record.read_text())
    assert [(row["messages"][1]["content"], row["score"]) for row in rows] == [
        ("second", 1),
        ("I cannot tell.", 0),
        ("first", 1),
    ]
    assert {(row["label_source"], row["metadata"]["labelled_by"]) for row in rows} == {
        ("model-labelled", LARGE)
    }
    run = train_adapter(
        tmp_path / "next", data=[label_run.parent / "rows.csv", record], model=tiny_model, steps=1
    )
    adapter = load_adapter(run.folder)
    assert len(adapter.trained_rows) == 170 + 2 and adapter.record.constraint == {"choices": list(LABELS)}


def test_rows_of_the_audits_draw_are_never_trained_on(label_run, tiny_model, tmp_path):
    def recorded(text, audit):
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "first"}]
        return {
            "messages": messages,
            "score": 1,
            "label_source": "model-labelled",
            "metadata": {"audit": audit},
        }

    rows = [recorded("900 a", True), recorded("900 a!", False), recorded("902 a", False)]
    files = [label_run.parent / "rows.csv", write_jsonl(tmp_path / "record.jsonl", rows)]
    run = train_adapter(tmp_path / "next", data=files, model=tiny_model, steps=1)
    assert len(load_adapter(run.folder).trained_rows) == len(load_adapter(label_run).trained_rows) + 1
    with pytest.raises(tunewright.InputError, match="audit's draw"):
        train_adapter(tmp_path / "none", data=write_jsonl(files[1], rows[:2]), model=tiny_model, steps=1)


def test_an_audit_shows_drift_and_gives_fair_rows_to_calibrate_on(cascade, large, tmp_path, monkeypatch):
    record, draws = tmp_path / "record.jsonl", iter([0.1, 0.9] * 20)
    monkeypatch.setattr("tunewright_publish.serve.cascade.random.random", lambda: next(draws))
    large.answers("second", "None of them", "first")
    with cascade(0.5, audit=0.5, record=record) as (server, client):
        for number, row in enumerate(label_rows(range(400, 430))):
            assert whole(client, asking(row["text"], "sorter")).choices[0].message.content == row["label"]
            eventually(lambda number=number: figures(server)["audited"] == number // 2 + 1)
        counts = figures(server)
    assert (counts["audit_disagreements"], counts["fallback_tokens_saved"]) == (2, 15 * 18)
    with cascade(1.1, audit=0.5, record=record) as (server, client):
        for text in ("500 a", "502 a"):
            whole(client, asking(text, "sorter"))
    result = calibrate_adapter(tmp_path / "sorter", data=record, max_error=0.5)
    assert (result["rows"], result["left_out"]["not_audited"], result["error"]) == (16, 1, 2 / 16)


def test_an_adapter_is_swapped_without_dropping_a_request(cascade, label_run, tmp_path):
    other = with_threshold(label_run, tmp_path / "other", 0.1, constraint={"choices": ["sure", "fine"]})
    said, done = [], threading.Event()
    with cascade(0.5, allow_swap=True) as (server, client):

        def keep_asking():
            while not done.is_set():
                said.append(whole(client, asking("501 b", "sorter")).choices[0].message.content)

        with ThreadPoolExecutor(4) as pool:
            callers = [pool.submit(keep_asking) for _ in range(4)]
            try:
                eventually(lambda: "second" in said)
                route = f"{server.url}/models/sorter"
                assert (
                    "calibrate"
                    in httpx2.put(route, json={"adapter": str(label_run)}).json()["error"]["message"]
                )
                assert httpx2.put(route, json={"adapter": str(other)}).json()["threshold"] == 0.1
                eventually(lambda: said[-1] == "sure")
                server.swap("sorter", tmp_path / "sorter")
                eventually(lambda: said[-1] == "second")
            finally:
                done.set()
            assert [caller.result() for caller in callers] == [None] * 4
    assert set(said) == {"second", "sure"}
    with cascade(0.5) as (server, _):
        assert httpx2.put(f"{server.url}/models/sorter", json={"adapter": str(other)}).status_code == 403


def test_a_local_model_can_be_the_fallback(cascade, tiny_model):
    given = {"fallback": f"local:{tiny_model}", "fallback_url": None, "options": {"fallback.max_tokens": 3}}
    with cascade(1.1, **given) as (_, client):
        reply = whole(client, asking("501 b", "sorter"))
    assert (reply.answered_by, reply.choices[0].finish_reason) == (given["fallback"], "length")


def test_bad_arguments_stop_it_before_it_serves(cli, label_run, large, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    adapter, notes = with_threshold(label_run, tmp_path / "sorter", 0.5), tmp_path / "notes.txt"
    notes.write_text("mine")
    fallback = "--fallback", LARGE, "--fallback-url", large.url
    for arguments, words in [
        ([label_run, *fallback], "tunewright calibrate"),
        ([adapter, "--record", notes], "need --fallback"),
        ([adapter, *fallback, "--record", notes], "not written by --record"),
        ([adapter, *fallback, "--audit", 2], "audit"),
        ([adapter, *fallback[:2]], "needs --fallback-url"),
        ([adapter, "--fallback", "openai:large"], "The fallback needs OPENAI_API_KEY"),
        ([adapter, "--allow-origin", "example.com"], "is not an origin"),
    ]:
        outcome = cli("serve", *arguments, "--port", 0)
        assert (outcome.code, words in outcome.err) == (2, True), outcome.err
    assert notes.read_text() == "mine"
