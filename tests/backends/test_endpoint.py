import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tunewright import Context, InputError, Settings, Ungraded
from tunewright.chat.model import ChatRequest, ContextFull, Sampling

HELLO = [{"role": "user", "content": "hello"}]


def said(content, finish="stop", **message):
    return 200, {"choices": [{"message": {"content": content, **message}, "finish_reason": finish}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        adapters = [{"id": name, "parent": "small"} for name in ("tuned", "ignored")]
        models = [*adapters, {"id": "small", "parent": None}, {"id": "large"}, {"id": "gate:latest"}]
        self.send(200, {"data": [model | {"owned_by": self.server.owner} for model in models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "headers": str(self.headers)})
        self.send(*self.server.answer(request))

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Like vLLM with two adapters: `tuned` has learned the echo task, and `ignored` is not applied."""

    request_queue_size = 64
    owner = "vllm"

    def answer(self, request):
        return said(request["messages"][-1]["content"][-1] if request["model"] == "tuned" else "a")


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def evaluate(cli, server):
    flags = ["--task", "echo", "--backend", "endpoint", "-o", f"backend.url={server.url}", "--json"]
    return lambda *more: cli("eval", *flags, *more)


@pytest.fixture
def complete(server):
    def complete(answer, **request):
        server.answer = lambda _: answer
        with Context(Settings(backend="endpoint", options={"backend.url": server.url})) as context:
            return context.wait(context.load_model().complete(ChatRequest(HELLO, **request)))

    return complete


def test_an_adapter_is_compared_with_its_base_and_flagged_if_it_is_ignored(evaluate):
    outcome = evaluate("--adapter", "ignored", "--adapter", "sft=tuned")
    base, ignored, tuned = outcome.json["models"]
    assert [model["metrics"]["accuracy"] for model in (base, ignored, tuned)] == [0.5, 0.5, 1.0]
    assert (base["model"], ignored["same_as_base"], tuned["same_as_base"]) == ("small", True, False)
    assert "'ignored' answered exactly as the base" in outcome.err and "'sft' answered" not in outcome.err


def test_a_name_that_is_not_served_is_refused(evaluate):
    outcome = evaluate("--adapter", "tunde")
    assert outcome.code == 2 and "Did you mean 'tuned'" in outcome.err
    outcome = evaluate("--model", "large", "--adapter", "tuned")
    assert outcome.code == 2 and "--model small" in outcome.err


def test_a_name_without_its_tag_finds_ollamas_latest(evaluate, server):
    assert evaluate("--model", "gate", "--limit", 1).code == 0
    assert server.requests[0]["model"] == "gate:latest"


def test_a_served_name_may_also_be_a_folder_here(evaluate, tmp_path, monkeypatch):
    (tmp_path / "tuned").mkdir()
    monkeypatch.chdir(tmp_path)
    assert evaluate("--adapter", "tuned", "--limit", 4).json["models"][1]["metrics"]["accuracy"] == 1


def test_concurrency_is_bounded(evaluate, server):
    inside, crowds = [], []

    def answer(request):
        inside.append(request)
        crowds.append(len(inside))
        time.sleep(0.05)
        inside.pop()
        return said("a")

    server.answer = answer
    assert evaluate("-o", "backend.concurrency=3", "--limit", 15).code == 0
    assert 1 < max(crowds) <= 3


def test_a_few_failures_are_ungraded_and_many_end_the_run(evaluate, server):
    down = 503, {"error": {"message": "engine is dead"}}
    server.answer = lambda request: down if "301" in str(request["messages"]) else said("a")
    [base] = evaluate().json["models"]
    assert (base["n"], base["graded"], base["metrics"]["accuracy"]) == (40, 39, pytest.approx(20 / 39))
    server.answer = lambda request: down
    outcome = evaluate("--limit", 4)
    assert outcome.code == 1 and "engine is dead" in outcome.err


def test_a_server_that_is_down_is_named(evaluate, server):
    server.RequestHandlerClass = lambda *_: None  # hangs up on everyone
    outcome = evaluate("-o", "backend.retries=0")
    assert outcome.code == 1 and f"{server.url}/v1 did not answer" in outcome.err


def test_only_the_named_key_is_sent_and_none_is_saved(evaluate, server, monkeypatch, tmp_path):
    key = secrets.token_hex()
    for variable in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "SERVER_KEY"):
        monkeypatch.setenv(variable, key)
    assert evaluate("--limit", 1).code == 0
    assert not any(key in request["headers"] for request in server.requests)
    server.answer = lambda request: (401, {"error": {"message": f"bad key {key}"}})
    outcome = evaluate("--limit", 1, "-o", "backend.api_key_env=SERVER_KEY", "--out", tmp_path / "out")
    assert f"Bearer {key}" in server.requests[-1]["headers"] and "bad key" in outcome.err
    assert key not in outcome.err + "".join(path.read_text() for path in tmp_path.rglob("*.json*"))


def test_a_url_must_be_one_and_hold_no_key(evaluate, server):
    for url in (server.url.removeprefix("http://"), server.url.replace("//", "//me:secret@")):
        outcome = evaluate("-o", f"backend.url={url}")
        assert outcome.code == 2 and "backend.url" in outcome.err and "secret" not in outcome.err


def test_training_is_refused(cli, server, tmp_path):
    flags = ["--backend", "endpoint", "-o", f"backend.url={server.url}", "--out", tmp_path / "out"]
    assert cli("train", "--task", "echo", *flags).code == 2


def test_sampling_settings_reach_the_server(complete, server):
    assert complete(said("hi", "length"), sampling=Sampling(7, 0.5, 0.9), seed=2**40 + 3).finish == "length"
    expected = {"max_tokens": 7, "temperature": 0.5, "top_p": 0.9, "seed": 3, "path": "/v1/chat/completions"}
    assert server.requests[0].items() >= expected.items()


def test_vllm_is_told_to_drop_the_base_models_own_sampling_settings(complete, server):
    complete(said("hi"))
    assert server.requests[0].items() >= {"repetition_penalty": 1, "top_k": -1}.items()
    server.owner = "openai"
    complete(said("hi"))
    assert "repetition_penalty" not in server.requests[1]


def test_a_vllm_without_a_tool_parser_stops_the_command(complete):
    refusal = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    with pytest.raises(InputError, match="--tool-call-parser PARSER"):
        complete((400, {"error": {"message": refusal}}))


def test_a_stop_text_ends_the_reply_and_is_kept(complete):
    completion = complete(said("a</x> b</y>", "length"), stop=["</y>", "</x>"])
    assert (completion.message["content"], completion.finish) == ("a</x>", "stop")


def test_equal_tool_calls_compare_equal(complete):
    tools = [{"type": "function", "function": {"name": "add"}}]
    first, second = (
        complete(
            said(None, tool_calls=[{"id": id_, "function": {"name": "add", "arguments": a}}]), tools=tools
        )
        for id_, a in (("x", '{"n": 1}'), ("y", {"n": 1}))
    )
    assert first == second
    assert first.message["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"n": 1}'}


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ((200, {"choices": []}), Ungraded),
        (said("half a", "abort"), Ungraded),
        ((400, {"error": {"message": "This model's maximum context length is 8 tokens."}}), ContextFull),
    ],
)
def test_what_is_no_reply_is_not_graded_as_one(complete, answer, error):
    with pytest.raises(error):
        complete(answer)
