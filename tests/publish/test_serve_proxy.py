"""The server in place of a large model: as a recording proxy, and with an adapter that replaces a prompt."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import pytest

from tests.judge_server import Answer, error, every_provider_on, judge_server
from tests.label_files import label_rows, with_threshold
from tests.publish.calls import asking, eventually, streamed, whole
from tests.publish.test_serve_cascade import COUNT, LARGE, TOOLS, figures, schema_format
from tunewright import InputError, calibrate_adapter, distill, load_adapter
from tunewright.base.journal import Journal
from tunewright.providers.client import ProviderClient
from tunewright.records.adapter import ReplacedPrompt
from tunewright_publish import serve_adapters

PROMPT = "Say first for a, and second for b."


def prompted(text, prompt=PROMPT, model="large", **values):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
    return {"model": model, "messages": messages, **values}


@pytest.fixture
def large():
    with judge_server() as server:
        server.answers("First.")
        yield server


@pytest.fixture
def start(large, tmp_path):
    @contextmanager
    def serving(*adapters, **values):
        values = {"fallback": LARGE, "fallback_url": large.url, "record": tmp_path / "record.jsonl"} | values
        with (
            serve_adapters(adapters, port=0, **values) as server,
            openai.OpenAI(base_url=server.url, api_key="the-programs-key", max_retries=0) as client,
        ):
            yield server, client

    return serving


@pytest.fixture
def recorded(tmp_path):
    return lambda: Journal(tmp_path / "record.jsonl").read()


@pytest.fixture
def distilled(label_run, tmp_path):
    def make(threshold, teacher=LARGE, **prompt):
        replaces = ReplacedPrompt(**{"system_prompt": PROMPT + "\n"} | prompt)
        return with_threshold(label_run, tmp_path / "sorter", threshold, teacher=teacher, replaces=replaces)

    return make


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_proxy_forwards_a_request_as_it_is_and_records_it(start, large, recorded, ask):
    requests = [
        (prompted("1 a", logit_bias={"5": 1}, user="u"), Answer("First."), 1),
        (prompted("2", **schema_format(COUNT)), Answer('{"n": 2}'), 1),
        (prompted("3", **TOOLS, tool_choice="required"), Answer(calls=[("count", {"n": 3})]), 1),
        (prompted("4", **schema_format(COUNT)), Answer("Four."), 0),
        (prompted("5", max_tokens=1), Answer("Fi", "length"), 0),
    ]
    with start() as (_, client):
        assert [model.id for model in client.models.list()] == ["large"]
        for request, answer, score in requests:
            large.answers(answer)
            reply = ask(client, request)
            assert (reply.choices[0].message.content, reply.answered_by) == (answer.text, LARGE)
            assert {k: v for k, v in large.requests[-1]["body"].items() if "stream" not in k} == request
            assert "Authorization" not in large.requests[-1]["headers"]
            row = recorded()[-1]
            assert (row["messages"][:2], row["score"]) == (request["messages"], score)
            assert all(
                row.get(key) == request.get(key) for key in ("tools", "tool_choice", "response_format")
            )
    assert recorded()[2]["messages"][2]["tool_calls"][0]["function"] == {
        "name": "count",
        "arguments": {"n": 3},
    }
    assert recorded()[0]["metadata"].items() >= {"labelled_by": LARGE, "input_tokens": 11}.items()


def test_an_image_is_forwarded_and_not_recorded(start, large, recorded):
    request = prompted([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}])
    with start() as (_, client):
        assert whole(client, request).choices[0].message.content == "First."
    assert (large.requests[0]["body"], recorded()) == (request, [])


def test_the_fallbacks_refusals_reach_the_program_as_they_did(start, large, recorded):
    limited = error(429, "Slow down.", code="rate_limit_exceeded")
    limited.headers = {"Retry-After": "7"}
    large.answers(error(400, "Too long.", code="context_length_exceeded"), limited, error(401, "Bad key."))
    with start() as (_, client):
        errors = [pytest.raises(openai.APIStatusError, whole, client, prompted("1")).value for _ in range(3)]
    assert [(each.status_code, each.code) for each in errors] == [
        (400, "context_length_exceeded"),
        (429, "rate_limit_exceeded"),
        (502, "fallback_unavailable"),
    ]
    assert (errors[1].response.headers["Retry-After"], recorded()) == ("7", [])


@pytest.mark.parametrize(("options", "limit"), [({}, 3600), ({"fallback.timeout": 70}, 70)])
def test_only_the_users_own_timeout_cuts_a_forwarded_call_short(start, monkeypatch, options, limit):
    limits, forward = [], ProviderClient.forward

    def noting(client, body):
        limits.extend([client.options.timeout, client.provider.client.timeout.read])
        return forward(client, body)

    monkeypatch.setattr(ProviderClient, "forward", noting)
    with start(options=options) as (_, client):
        whole(client, prompted("1"))
    assert limits == [limit, limit]


class Streaming(BaseHTTPRequestHandler):
    """Sends the server's `deltas` as OpenAI does, and the second only once `heard` is set."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for delta, finish in self.server.deltas:
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            chunk = {"id": "x", "object": "chat.completion.chunk", "created": 0, "choices": choices}
            self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode())
            assert self.server.heard.wait(60)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("provider", ["openai-compatible", "openai", "groq"])
def test_a_stream_passes_live_and_is_recorded_whole(start, recorded, provider, monkeypatch):
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "count", "arguments": ""}}
    parts = [call, *({"index": 0, "function": {"arguments": text}} for text in ('{"n"', ": 3}"))]
    with ThreadingHTTPServer(("127.0.0.1", 0), Streaming) as upstream:
        upstream.heard, url = threading.Event(), f"http://127.0.0.1:{upstream.server_port}"
        upstream.deltas = [
            ({"role": "assistant", "content": "Let\u2028me"}, None),
            ({"content": " see"}, None),
        ]
        upstream.deltas += [
            *(({"content": None, "tool_calls": [p]}, None) for p in parts),
            ({}, "tool_calls"),
        ]
        threading.Thread(target=upstream.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv(f"{provider.upper()}_BASE_URL", url)
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", "sk-test")
        with start(fallback=f"{provider}:large", fallback_url=url if "-" in provider else None) as (
            _,
            client,
        ):
            chunks = client.chat.completions.create(**prompted("3", **TOOLS), stream=True)
            assert next(chunks).choices[0].delta.content == "Let\u2028me"
            upstream.heard.set()
            assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + ["tool_calls"]
            tools = [{"type": "function", "name": "count", "parameters": COUNT}]
            *_, last = client.responses.create(model="large", input="3", tools=tools, stream=True)
            assert last.response.output[1].arguments == '{"n": 3}'
            del upstream.deltas[-1]
            with pytest.raises(openai.APIError, match="broke off"):
                streamed(client, prompted("3", **TOOLS))
        upstream.shutdown()
    first, second = (row["messages"][-1] for row in recorded())
    assert first == second and first["content"] == "Let\u2028me see"
    assert first["tool_calls"][0]["function"] == {"name": "count", "arguments": {"n": 3}}


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_provider_with_another_api_is_recorded_too(start, recorded, monkeypatch, ask):
    with (
        every_provider_on(monkeypatch) as hosted,
        start(fallback="anthropic:m", fallback_url=None) as (_, client),
    ):
        hosted.answers("First.")
        assert ask(client, prompted("1 a")).choices[0].message.content == "First."
    assert (hosted.requests[0]["body"]["system"], len(recorded())) == (PROMPT, 1)


def test_a_proxy_that_cannot_work_is_refused(cli, large, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://localhost:{port}/v1")
    record = "--record", tmp_path / "record.jsonl"
    for arguments, words in [
        ([], "--record"),
        ([*record, "--audit", 1], "adapter"),
        (record, "server's own"),
    ]:
        outcome = cli("serve", "--fallback", "openai:large", "--port", port, *arguments)
        assert (outcome.code, words in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize("ask", [whole, streamed])
def test_only_the_replaced_prompt_is_the_adapters_job(start, distilled, large, recorded, ask):
    own = [
        prompted("501 b"),
        prompted("501 b", model="sorter", temperature=1, max_tokens=1, stop=["\n"]),
        asking("501 b", "sorter"),
    ]
    others = [
        prompted("501 b", PROMPT + " Be brief."),
        prompted("501 b", "Count.", model="sorter"),
        asking("501 b", "large"),
        prompted("501 b", **schema_format(COUNT)),
        prompted("501 b", **TOOLS),
        prompted("501 b", logprobs=True),
        prompted("501 b" * 9000),
    ]
    with start(distilled(0.5)) as (_, client):
        replies = [ask(client, request) for request in own]
        assert {(r.choices[0].message.content, r.answered_by, r.accepted) for r in replies} == {
            ("second", "sorter", True)
        }
        assert len({reply.confidence for reply in replies}) == 1 and not large.requests
        for request in others:
            reply = ask(client, request)
            assert (reply.choices[0].message.content, reply.answered_by, reply.accepted) == (
                "First.",
                LARGE,
                None,
            )
            sent = {k: v for k, v in large.requests[-1]["body"].items() if "stream" not in k}
            assert sent == request | {"model": "large"}
        assert recorded() == []
        assert ask(client, prompted("501 b", stop="c")).accepted is False


def test_a_deferral_gets_the_prompt_and_gives_the_teachers_own_words(start, distilled, large, recorded):
    large.answers("First.", "third")
    with start(adapter := distilled(1.1), audit=1) as (_, client):
        replies = [whole(client, request) for request in (prompted("900 a"), asking("901 c", "sorter"))]
    assert [(r.choices[0].message.content, r.accepted) for r in replies] == [
        ("First.", False),
        ("third", False),
    ]
    assert [call["body"] for call in large.requests] == [prompted("900 a"), prompted("901 c", PROMPT + "\n")]
    assert [(row["messages"][2]["content"], row["score"]) for row in recorded()] == [
        ("first", 1),
        ("third", 1),
    ]
    with start(adapter, fallback=None, fallback_url=None, record=None) as (_, client):
        assert whole(client, prompted("501 b")).choices[0].message.content == "second"
        pytest.raises(openai.NotFoundError, whole, client, prompted("501 b", "Count."))


def test_a_reply_outside_the_clients_schema_is_deferred(start, distilled, large):
    large.answers('{"n": 1}')
    form = {"type": "json_schema", "json_schema": {"name": "other", "strict": True, "schema": COUNT}}
    with start(distilled(0.5, response_format=form)) as (_, client):
        reply = whole(client, prompted("501 b", **schema_format(COUNT)))
    assert (reply.answered_by, reply.confidence > 0.5, reply.accepted) == (LARGE, True, False)


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("values", [{}, {"fallback": None, "fallback_url": None, "record": None}])
def test_the_teachers_code_fence_stands_around_the_adapters_reply(start, label_run, tmp_path, ask, values):
    replaces = ReplacedPrompt(system_prompt=PROMPT)
    adapter = with_threshold(label_run, tmp_path / "sorter", 0.5, replaces=replaces, fence="```json")
    with start(adapter, **values) as (_, client):
        assert ask(client, prompted("501 b")).choices[0].message.content == "```json\nsecond\n```"


def health(server):
    return httpx2.get(server.url.removesuffix("/v1") + "/health").json()


def test_audits_that_refute_the_bound_sound_the_alarm(start, distilled, large, caplog):
    adapter = distilled(0.5)
    with start(adapter, audit=1) as (server, client):
        assert (health(server)["status"], figures(server)["alarm"]) == ("ok", 0)
        for count in range(1, 30):
            if not whole(client, prompted("501 b")).accepted:
                break
            eventually(lambda count=count: figures(server)["audited"] == count)
        assert 3 < count < 15 and whole(client, prompted("501 b")).answered_by == LARGE
        assert (health(server)["alarms"], figures(server)["alarm"]) == (["sorter"], 1)
        assert caplog.text.count("Alarm: ") == 1
    with start(adapter) as (server, client):
        assert (health(server)["status"], whole(client, prompted("501 b")).answered_by) == ("alarm", LARGE)


def test_a_bound_on_other_labels_is_not_tested_against_the_fallback(start, distilled):
    with start(distilled(0.5, teacher=None), audit=1) as (server, client):
        assert all(whole(client, prompted("501 b")).accepted for _ in range(20))
        eventually(lambda: figures(server)["audit_disagreements"] == 20)
        assert health(server)["status"] == "ok"


def test_calibrating_on_the_record_puts_the_bound_on_the_fallback(start, distilled, large, tmp_path):
    large.script = lambda body: "second"
    with start(adapter := distilled(1.1, teacher=None), audit=1) as (_, client):
        for number in range(601, 621, 2):
            whole(client, prompted(f"{number} b"))
    assert calibrate_adapter(adapter, data=tmp_path / "record.jsonl", max_error=0.5)["threshold"]
    assert load_adapter(adapter).record.calibration.teacher == LARGE
    with start(adapter) as (_, client):
        assert whole(client, prompted("601 b")).accepted


PROGRAM = """
import json, sys
from openai import OpenAI

client = OpenAI()

def ask(prompt, text, stream):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
    reply = client.chat.completions.create(model="large", messages=messages, max_tokens=5, stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content

texts = json.load(sys.stdin)
labels = [ask("Say first for a, and second for b.", text, at % 3 == 0) for at, text in enumerate(texts)]
print(json.dumps([*labels, ask("Sum this up.", texts[0], False)]))
"""


def test_an_unchanged_program_goes_from_its_teacher_to_a_distilled_model(
    start, large, tiny_encoder, tmp_path
):
    def teacher(body):
        prompt, text = (message["content"] for message in body["messages"])
        return "In short." if prompt != PROMPT else "second" if text.endswith("b") else "first"

    def run_program(url, texts):
        variables = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "the-programs-key"}
        large.requests.clear()
        output = subprocess.check_output(
            [sys.executable, "-c", PROGRAM], input=json.dumps(texts), env=variables, text=True
        )
        return json.loads(output), [request["body"]["messages"][1]["content"] for request in large.requests]

    large.script, traffic = teacher, label_rows(range(100, 400))
    with start() as (server, _):
        answers, asked = run_program(server.url, [row["text"] for row in traffic])
    assert (answers, len(asked)) == ([*(row["label"] for row in traffic), "In short."], 301)

    training = {"model": tiny_encoder, "options": {"train.steps": 40, "train.lr": 0.01}, "max_error": 0.2}
    with pytest.raises(InputError, match="Sum this up"):
        distill(tmp_path / "record.jsonl", tmp_path / "sorter", **training)
    assert distill(tmp_path / "record.jsonl", tmp_path / "sorter", prompt=1, **training)["teacher_calls"] == 0

    rows, strange = label_rows(range(400, 460)), "zzzzzz qqqqqq, what?!"
    with start(tmp_path / "sorter", record=None) as (server, _):
        answers, asked = run_program(server.url, [*(row["text"] for row in rows), strange])
    assert answers == [*(row["label"] for row in rows), "first", "In short."]
    assert asked[-2:] == [strange, rows[0]["text"]] and len(asked) < 15


def test_the_audits_of_a_distilled_log_can_sound_the_alarm(start, distilled):
    with start(distilled(0.5, teacher="a model"), audit=1) as (server, client):
        for number in range(10):
            whole(client, prompted(f"{number} b"))
        eventually(lambda: health(server)["status"] == "alarm")
