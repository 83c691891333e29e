import asyncio
import json
import math
import re
import signal
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import openai
import pytest

from tests.publish.calls import asking, eventually, in_flight, streamed, whole
from tunewright import InputError, evaluate_models, load_adapter, save_adapter
from tunewright.chat.template import load_template
from tunewright.compute.policy import Event
from tunewright.records.adapter import AdapterRecord
from tunewright_backends.torch.policy import TorchPolicy
from tunewright_publish import serve_adapters
from tunewright_publish.serve.server import Server

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}},
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


@pytest.fixture(scope="module")
def server(echo_run, tmp_path_factory):
    adapter, prompted = load_adapter(echo_run), tmp_path_factory.mktemp("prompted") / "adapter"
    save_adapter(replace(adapter, record=AdapterRecord(system_prompt="Be brief.")), prompted)
    record = {"constraint": {"choices": ["a label", "b label"]}}
    save_adapter(replace(adapter, record=AdapterRecord(**record)), labels := prompted.with_name("labels"))
    with serve_adapters([echo_run, f"prompted={prompted}", labels], port=0, max_body_bytes=20_000) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def say(monkeypatch, tiny_model):
    """`say(text)` makes the model write that text, a byte a token, whatever it is asked."""
    template = load_template(tiny_model)

    def script(text):
        tokens = [*template.encode(text), template.end_of_turn]

        def step(policy):
            events = []
            for reply in list(policy._requests.running.values()):
                reply.tokens.append(token := tokens[len(reply.tokens)])
                finish = "length" if len(reply.tokens) == reply.request.max_tokens else None
                finish = "stop" if token == template.end_of_turn else finish
                events.append(Event(reply.id, token, -1.0, finish, [(token, -1.0)]))
                if finish:
                    policy.cancel(reply.id)
            return events

        monkeypatch.setattr(TorchPolicy, "step", step)

    return script


@pytest.fixture
def endless(monkeypatch):
    """No reply ever ends, so only a disconnect can free its slot."""
    monkeypatch.setattr(TorchPolicy, "step", lambda policy: time.sleep(0.005) or [])


def test_it_listens_on_loopback_and_lists_base_and_each_adapter(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    listed = [(model.id, model.parent) for model in client.models.list()]
    assert listed == [("base", None), ("echo", "base"), ("prompted", "base"), ("labels", "base")]
    assert client.models.retrieve("echo").id == "echo"


def test_a_served_reply_equals_the_evaluated_one(client, echo_run, registry, tmp_path):
    evaluate_models([echo_run], out=tmp_path, limit=8, registry=registry)
    episodes = [json.loads(line) for line in (tmp_path / "episodes.jsonl").read_text().splitlines()]
    assert len(episodes) == 16
    for episode in episodes:
        *messages, evaluated = episode["messages"]
        for ask in (whole, streamed):
            reply = ask(client, {"model": episode["model"], "messages": messages, "max_tokens": 4}).choices[0]
            assert reply.message.content == evaluated["content"]
            assert reply.finish_reason == ("length" if episode["truncated"] else "stop")


@pytest.mark.parametrize("ask", [whole, streamed])
def test_an_unknown_model_is_a_404(client, ask):
    with pytest.raises(openai.NotFoundError, match="Did you mean 'echo'") as caught:
        ask(client, asking(model="ecko"))
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4o")


def test_32_clients_share_a_batch_and_each_gets_its_own_reply(server, client, monkeypatch):
    requests = [
        asking(f"client {n}", ["base", "echo"][n % 4 == 0], max_tokens=12, temperature=2, seed=n)
        for n in range(32)
    ]
    alone = [whole(client, request).choices[0].message.content for request in requests]
    assert len(set(alone)) > 24
    sizes, step = [], TorchPolicy.step

    def step_once_all_have_joined(policy):
        events = step(policy) if sizes or len(policy._requests.running) == 32 else []
        sizes.extend([len(events)] if events else [])
        return events

    monkeypatch.setattr(TorchPolicy, "step", step_once_all_have_joined)

    async def ask(together, number, request):
        if number % 2:
            return (await together.chat.completions.create(**request)).choices[0].message.content
        chunks = await together.chat.completions.create(**request, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def everyone():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0) as together:
            return await asyncio.gather(*(ask(together, *item) for item in enumerate(requests)))

    assert asyncio.run(everyone()) == alone
    assert max(sizes) >= 24


def open_request(server, request):
    address, body = urlsplit(server.url), json.dumps(request)
    connection = socket.create_connection((address.hostname, address.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


@pytest.mark.parametrize("values", [{}, {"stream": True}, {"n": 3}])
def test_a_client_that_disconnects_frees_its_slot(server, endless, values):
    with open_request(server, asking(**values)):
        eventually(lambda: in_flight(server) == values.get("n", 1))
    eventually(lambda: in_flight(server) == 0)


def test_a_full_server_says_so_until_someone_leaves(tiny_model, endless):
    with serve_adapters(model=tiny_model, port=0, max_requests=1) as server:
        with open_request(server, asking(model="base")):
            eventually(lambda: in_flight(server) == 1)
            assert httpx2.post(f"{server.url}/chat/completions", json=asking(model="base")).status_code == 429
        eventually(lambda: httpx2.get(f"{server.url}/models").status_code == 200)


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(
    ("said", "values", "content", "finish"),
    [
        ("né 🙂 ok", {}, "né 🙂 ok", "stop"),
        ("one EN two END three", {"stop": ["END", "three"]}, "one EN two ", "stop"),
        ("one EN", {"stop": "END"}, "one EN", "stop"),
        ("one two", {"max_completion_tokens": 3}, "one", "length"),
        (" a < b ", {"tools": [WEATHER]}, " a < b ", "stop"),
        (CALL, {"tools": [WEATHER], "tool_choice": "none"}, CALL, "stop"),
        (CALL, {}, CALL, "stop"),
    ],
)
def test_text_is_the_same_streamed_or_not(client, say, ask, said, values, content, finish):
    say(said)
    reply = ask(client, asking(**values)).choices[0]
    assert (reply.message.content, reply.finish_reason, reply.message.tool_calls) == (content, finish, None)


def test_a_stream_arrives_piece_by_piece(client, say):
    say("ab é")
    chunks = client.chat.completions.create(**asking(), stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "a", "b", " ", "é", None]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_tool_calls_go_out_and_their_results_come_back(client, say, ask):
    say(f"Let me look.\n{CALL}\n{CALL}")
    request = asking(tools=[WEATHER])
    first = ask(client, request)
    message = first.choices[0].message
    assert (message.content, first.choices[0].finish_reason) == ("Let me look.", "tool_calls")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert calls == [("weather", {"city": "Zürich"})] * 2
    assert len({call.id for call in message.tool_calls}) == 2
    assert len(ask(client, request | {"parallel_tool_calls": False}).choices[0].message.tool_calls) == 1

    say("Sunny.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "x" * 500} for call in message.tool_calls]
    second = ask(client, request | {"messages": [*request["messages"], message.to_dict(), *results]})
    assert second.choices[0].message.content == "Sunny."
    assert second.usage.prompt_tokens > first.usage.total_tokens + 1000


@pytest.mark.parametrize("ask", [whole, streamed])
def test_log_probabilities_are_those_of_stock_peft(client, echo_run, tiny_model, ask):
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer, request = AutoTokenizer.from_pretrained(tiny_model), asking(logprobs=True, top_logprobs=3)
    prompt = tokenizer.apply_chat_template(
        request["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        logits = AutoPeftModelForCausalLM.from_pretrained(echo_run / "adapter")(**prompt).logits
    expected = logits[0, -1].log_softmax(-1).topk(3)

    completion = ask(client, request)
    [first] = completion.choices[0].logprobs.content
    assert (first.token, first.bytes) == ("b", [98])
    assert math.isclose(first.logprob, expected.values[0], abs_tol=1e-4)
    assert [top.token for top in first.top_logprobs] == [tokenizer.decode([t]) for t in expected.indices]
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (logits.shape[1], 2)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_seed_repeats_and_choices_differ(client, ask):
    def texts(**values):
        request = asking(model="base", temperature=1, max_tokens=8, n=3, **values)
        return [choice.message.content for choice in ask(client, request).choices]

    assert texts(seed=-1) == texts(seed=-1)
    assert len({*texts(seed=-1), *texts(), *texts()}) == 9


def test_an_adapter_gets_just_the_system_prompt_that_it_was_trained_with(client):
    def logprob(model, system=None):
        request = asking(model=model, logprobs=True, max_tokens=1)
        request["messages"][:0] = [{"role": "system", "content": system}] if system else []
        return pytest.approx(whole(client, request).choices[0].logprobs.content[0].logprob, abs=1e-5)

    assert logprob("prompted") == logprob("prompted", "Be long.").expected != logprob("echo")
    assert logprob("echo") == logprob("echo", "Be long.").expected
    assert logprob("base") != logprob("base", "Be long.").expected


@pytest.mark.parametrize("ask", [whole, streamed])
def test_an_adapter_answers_under_its_recorded_constraint_unless_it_is_offered_tools(client, say, ask):
    reply = ask(client, asking(model="labels", logprobs=True, top_logprobs=5)).choices[0]
    assert (reply.message.content, reply.finish_reason) == ("b label", "stop")
    first, forced, *_ = reply.logprobs.content
    assert [top.token for top in first.top_logprobs] == ["b", "a"]
    assert [(top.token, top.logprob) for top in forced.top_logprobs] == [(" ", 0)]
    say(CALL)
    assert ask(client, asking(model="labels", tools=[WEATHER])).choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (asking("x" * 30_000), 413, "--max-body-bytes"),
        (asking("x" * 9000, stream=True), 400, "context_length_exceeded"),
        (asking(messages=[]), 400, "messages"),
        (asking(messages=[{"role": "usr", "content": "hi"}]), 400, "Did you mean 'user'"),
        (asking([{"type": "image_url", "image_url": {"url": "data:,"}}]), 400, "text"),
        (asking(messages=[{"role": "assistant", "tool_calls": [{"function": {}}]}]), 400, "has no name"),
        (asking(tools=[{"type": "function"}]), 400, "tools.0.function"),
        (asking(tool_choice="required"), 400, "tool_choice"),
        (asking(response_format={"type": "json_schema"}), 400, "lacks its json_schema"),
        (
            asking(response_format={"type": "json_schema", "json_schema": {"schema": {"type": 3}}}),
            400,
            "cannot be used",
        ),
        *(
            (asking(response_format={"type": "json_schema", "json_schema": {"schema": schema}}), 400, words)
            for schema, words in [
                ({"type": "string", "pattern": "^[ab]((a{100}){100}){100}$"}, "20,000 characters"),
                ({"items": {"type": "string", "pattern": "^a*$", "minLength": 10**6}}, "20,000 characters"),
                ({"prefixItems": [{"x-quote": True}] * 101}, "x-quote"),
            ]
        ),
        (asking(frequency_penalty=0.7), 400, "--greedy"),
        (asking(temperature=-1), 400, "temperature"),
        (asking(max_tokens=0), 400, "max_tokens"),
        (asking(top_logprobs=2), 400, "needs logprobs"),
        ({"messages": asking()["messages"]}, 400, "model"),
        ("{oops", 400, "Invalid JSON"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, body, status, words):
    content = body if isinstance(body, str) else json.dumps(body)
    response = httpx2.post(f"{server.url}/chat/completions", content=content)
    assert response.status_code == status
    assert words in json.dumps(response.json()["error"])


def test_the_size_limit_holds_without_a_content_length(server):
    response = httpx2.post(f"{server.url}/chat/completions", content=(b" " * 1000 for _ in range(30)))
    assert response.status_code == 413


def test_a_tiny_temperature_spoils_no_batch(client):
    assert whole(client, asking(temperature=1e-44)).choices[0].message.content == "b"


def test_another_route_names_the_real_ones(client):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.embeddings.create(model="echo", input="hi")


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_failure_of_the_model_is_an_error_and_the_server_goes_on(client, monkeypatch, ask):
    with monkeypatch.context() as patch:
        patch.setattr(TorchPolicy, "step", lambda policy: 1 / 0)
        with pytest.raises(openai.APIError, match="failed to reply"):
            ask(client, asking())
    assert ask(client, asking()).choices[0].message.content == "b"


def test_the_key_is_required_and_greedy_overrules_the_client(echo_run):
    with serve_adapters([echo_run], port=0, api_key="sesame", greedy=True) as server:
        assert httpx2.get(f"{server.url}/models").status_code == 401
        proxied = {"Host": "models.example", "Authorization": "Bearer sesame"}
        assert httpx2.get(f"{server.url}/models", headers=proxied).status_code == 200
        with pytest.raises(openai.AuthenticationError):
            whole(openai.OpenAI(base_url=server.url, api_key="sesam"), asking())
        client = openai.OpenAI(base_url=server.url, api_key="sesame")
        reply = whole(client, asking(temperature=2, presence_penalty=0.7, n=8))
        assert {choice.message.content for choice in reply.choices} == {"b"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "127.0.0.1.other.example:8000"}, 403),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_a_strangers_page_is_refused(server, headers, status):
    headers = headers | {"Content-Type": "text/plain"}
    response = httpx2.post(f"{server.url}/chat/completions", content=json.dumps(asking()), headers=headers)
    assert response.status_code == status


def test_other_machines_need_a_key_or_a_flag_that_declines_one(cli, echo_run, monkeypatch):
    bind = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda address, family: bind(("127.0.0.1", 0)))
    monkeypatch.setattr(Server, "wait", lambda server: None)
    command = "serve", echo_run, "--host", "0.0.0.0"
    outcome = cli(*command)
    assert outcome.code == 2 and "--no-api-key" in outcome.err
    assert [cli(*command, flag).code for flag in ("--no-api-key", "--api-key=sesame")] == [0, 0]


def test_bad_arguments_stop_the_command(cli, server, echo_run, tiny_models, tmp_path):
    for arguments, words in [
        ([tmp_path / "missing"], "no adapter at"),
        ([f"base={echo_run}"], "cannot be called 'base'"),
        ([echo_run, echo_run], "Two models"),
        ([echo_run, "--model", tiny_models("qwen2")], "was trained on"),
        ([echo_run, "--port", urlsplit(server.url).port], "Pick another --port"),
        ([echo_run, "--port", 0, "-o", "max_batch=2"], "only `backend.` options"),
    ]:
        outcome = cli("serve", *arguments)
        assert (outcome.code, words in outcome.err) == (2, True), outcome.err


def test_an_adapter_without_a_base_needs_a_model(echo_run, tmp_path):
    save_adapter(replace(load_adapter(echo_run), base_model=None, record=AdapterRecord()), tmp_path / "bare")
    with pytest.raises(InputError, match="--model"), serve_adapters([tmp_path / "bare"], port=0):
        pass


def test_the_command_serves_until_it_is_told_to_stop(cli, echo_run, monkeypatch):
    replies, wait = [], Server.wait

    def ask_then_terminate(server):
        client = openai.OpenAI(base_url=server.url, api_key="sesame")
        replies.append(whole(client, asking(model="tuned")).choices[0].message.content)
        threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
        wait(server)

    monkeypatch.setattr(Server, "wait", ask_then_terminate)
    outcome = cli("serve", f"tuned={echo_run}", "--port", 0, "--api-key", "sesame")
    assert (outcome.code, replies) == (0, ["b"])
    assert re.fullmatch(r"Serving base, tuned at http://127.0.0.1:\d+/v1\n", outcome.out)


def test_the_mlx_backend_serves_the_same_reply(echo_run):
    pytest.importorskip("mlx_lm")
    with serve_adapters([echo_run], port=0, backend="mlx") as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        assert [streamed(client, asking(f"300 {x}")).choices[0].message.content for x in "ab"] == ["a", "b"]


def test_the_threshold_example_in_the_docs_reads_the_action(client, say):
    page = (Path(__file__).parents[2] / "examples/elizaos/README.md").read_text()
    code, names = re.search(r"```python\n(import math.*?)```", page, re.DOTALL)[1], {}
    exec(code.replace('"gate"', '"echo"'), names)
    for action, chance in [("RESPOND", math.exp(-1)), ("IGNORE", 0)]:
        say(f"<response><action>{action}</action></response>")
        assert names["chance_of_responding"](client, asking()["messages"]) == chance
