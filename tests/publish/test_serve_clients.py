"""What real clients send: structured output, forced tools, the Responses API and a browser's preflight."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx2
import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel

from tests.judge_server import judge_server
from tests.label_files import with_threshold
from tests.publish.calls import asking, eventually, in_flight, streamed, whole
from tunewright import JsonSchema
from tunewright.chat.guides import Guides
from tunewright.chat.template import Template
from tunewright_backends.torch.policy import TorchPolicy
from tunewright_publish import serve_adapters

ORIGIN = "https://app.example"


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


class Ticket(BaseModel):
    """A sorted ticket."""

    urgent: bool
    place: Place


class Rating(BaseModel):
    stars: Literal[1, 2, 3]


@pytest.fixture(scope="module")
def server(label_run):
    with serve_adapters([label_run], port=0, api_key="sesame", allow_origins=[ORIGIN]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="sesame", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("model", ["base", "sorter"])
def test_the_openai_client_parses_structured_output(client, model):
    reply = client.chat.completions.parse(**asking(model=model), response_format=Ticket)
    assert isinstance(reply.choices[0].message.parsed, Ticket)
    assert isinstance(
        client.responses.parse(model=model, input="Hi", text_format=Ticket).output_parsed, Ticket
    )


def test_base_is_unconstrained_unless_a_request_asks(client):
    def said(**values):
        return whole(client, asking(model="base", max_tokens=6, **values)).choices[0].message.content

    assert said() not in ("first", "second") and not said().startswith("{")
    assert said(response_format={"type": "json_object"}).startswith("{")


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_forced_tool_is_called(client, ask):
    tools = [openai.pydantic_function_tool(kind) for kind in (Rating, Ticket)]
    for choice in ({"type": "function", "function": {"name": "Ticket"}}, "required"):
        reply = ask(client, asking(model="base", tools=tools, tool_choice=choice)).choices[0]
        [call] = reply.message.tool_calls
        assert reply.finish_reason == "tool_calls" and not reply.message.content
        assert choice == "required" or call.function.name == "Ticket"
        {"Ticket": Ticket, "Rating": Rating}[call.function.name].model_validate_json(call.function.arguments)


def test_a_quote_is_held_to_the_message(client):
    form = {
        "type": "json_schema",
        "json_schema": {"name": "q", "schema": {"type": "string", "x-quote": True}},
    }
    messages = [{"role": "user", "content": [{"type": "text", "text": "Zzyzx Road"}]}]
    reply = client.chat.completions.create(model="base", messages=messages, response_format=form)
    assert json.loads(reply.choices[0].message.content) in ("Zzyzx", "Road", "Zzyzx Road")


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(server, method, responses):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="base", base_url=server.url, api_key="sesame", use_responses_api=responses)
    assert isinstance(chat.with_structured_output(Ticket, method=method).invoke("Hi"), Ticket)


def test_a_structured_request_is_deferred_with_its_schema(label_run, tmp_path):
    adapter, expected = with_threshold(label_run, tmp_path / "sorter", 1.1), Rating(stars=3)
    with judge_server() as large:
        large.answers('```json\n{"stars": 3}\n```')
        with serve_adapters(
            [adapter], port=0, fallback="openai-compatible:m", fallback_url=large.url
        ) as server:
            chat = openai.OpenAI(base_url=server.url, api_key="none").chat.completions
            parsed = chat.parse(**asking(model="sorter"), response_format=Rating)
            tools = [openai.pydantic_function_tool(Rating)]
            called = chat.parse(**asking(model="sorter"), tools=tools, tool_choice="required")
    assert parsed.choices[0].message.parsed == expected
    assert called.choices[0].message.tool_calls[0].function.parsed_arguments == expected
    with_schema, with_tool = (request["body"] for request in large.requests)
    assert "stars" in with_schema["response_format"]["json_schema"]["schema"]["properties"]
    assert (with_tool["tools"], with_tool["tool_choice"]) == (tools, "required")


@pytest.mark.parametrize("ask", [whole, streamed])
def test_with_tools_and_a_format_a_reply_is_a_call_or_fits_the_format(client, ask):
    form = {"type": "json_schema", "json_schema": {"name": "rating", "schema": Rating.model_json_schema()}}
    form["json_schema"]["schema"] |= {"additionalProperties": False}
    asked = asking(model="base", tools=[openai.pydantic_function_tool(Ticket)], response_format=form)
    choices = ask(client, asked | {"temperature": 2, "seed": 1, "n": 16}).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for message in (choice.message for choice in choices):
        if message.tool_calls:
            Ticket.model_validate_json(message.tool_calls[0].function.arguments)
        else:
            Rating.model_validate_json(message.content)


def test_compiling_one_clients_schema_holds_up_no_other(client, monkeypatch):
    compiling, released, compile_ = threading.Event(), threading.Event(), Guides.start

    def slowly(guides, constraint):
        if isinstance(constraint, JsonSchema):
            compiling.set()
            released.wait()
        return compile_(guides, constraint)

    monkeypatch.setattr(Guides, "start", slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.chat.completions.parse, **asking(model="base"), response_format=Rating)
        try:
            assert compiling.wait(60)
            assert whole(client, asking("501 b", "sorter", timeout=30)).choices[0].message.content == "second"
        finally:
            released.set()
        assert slow.result().choices[0].message.parsed


def test_a_response_is_valid_and_has_the_log_probabilities_that_were_asked_for(client):
    asked = {
        "model": "sorter",
        "input": "501 b",
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 2,
    }
    sent = client.responses.with_raw_response.create(**asked).http_response.json()
    with client.responses.stream(**asked) as stream:
        responses = [Response.model_validate(sent), stream.get_final_response()]
    for response in responses:
        tokens = response.output[0].content[0].logprobs
        assert "".join(token.token for token in tokens) == "second" and len(tokens[0].top_logprobs) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_turn_may_name_the_first_reply_by_its_id(client, stream):
    def turn(reply):
        talk = [{"role": "user", "content": "501 b"}, reply, {"role": "user", "content": "And?"}]
        return client.responses.create(model="base", input=talk, max_output_tokens=1).usage.input_tokens

    def reference(**values):
        made = client.responses.create(model="sorter", input="501 b", stream=stream, **values)
        return {"type": "item_reference", "id": (list(made)[-1].response if stream else made).output[0].id}

    assert turn(reference()) == turn({"role": "assistant", "content": "second"})
    with pytest.raises(openai.BadRequestError, match="store: false"):
        turn(reference(store=False))


def test_a_response_equals_the_chat_completion_streamed_or_not(client):
    chat = whole(client, asking("501 b", "sorter"))
    given = [{"role": "user", "content": [{"type": "input_text", "text": "501 b"}]}]
    with client.responses.stream(model="sorter", input=given) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        responses = [stream.get_final_response(), client.responses.create(model="sorter", input="501 b")]
    assert deltas == list("second")
    for response in responses:
        assert (response.output_text, response.status) == ("second", "completed")
        assert (response.usage.total_tokens, response.confidence) == (
            chat.usage.total_tokens,
            pytest.approx(chat.confidence),
        )
    cut = client.responses.create(model="sorter", input="501 b", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="Nothing is stored"):
        client.responses.create(model="sorter", input="Hi", previous_response_id=cut.id)


def test_a_response_calls_a_tool_and_takes_its_result(client):
    tools = [
        {
            "type": "function",
            "name": "rate",
            "parameters": Rating.model_json_schema() | {"additionalProperties": False},
        }
    ]
    asked = {"model": "base", "input": "Hi", "tools": tools}
    with client.responses.stream(**asked, tool_choice={"type": "function", "name": "rate"}) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert call.name == "rate" and json.loads(call.arguments)["stars"] in (1, 2, 3)
    talk = [
        {"role": "user", "content": "Hi"},
        {key: getattr(call, key) for key in ("type", "call_id", "name", "arguments")},
        {"type": "function_call_output", "call_id": call.call_id, "output": "x" * 300},
    ]
    second = client.responses.create(**asked | {"input": talk}, max_output_tokens=1)
    assert second.usage.input_tokens > first.usage.input_tokens + 300


def test_only_the_named_origins_may_call_from_a_page(server):
    def preflight(origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return httpx2.options(f"{server.url}/responses", headers={"Origin": origin, **asks})

    assert preflight(ORIGIN).status_code == 200
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    refused = httpx2.get(f"{server.url}/models", headers={"Origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_an_oversized_prompt_is_refused_without_tokenising_it_all(client, monkeypatch):
    sizes, encode = [], Template.encode
    monkeypatch.setattr(Template, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    with pytest.raises(openai.BadRequestError, match="Over the context length"):
        whole(client, asking("word " * 200_000, "base"))
    assert sum(sizes) < 30_000


def test_requests_that_outlast_a_shutdown_get_an_error_and_no_traceback(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(TorchPolicy, "step", lambda policy: time.sleep(0.005) or [])
    monkeypatch.setattr("tunewright_publish.serve.server.GRACE_SECONDS", 1)
    with ThreadPoolExecutor(2) as pool, serve_adapters(model=tiny_model, port=0) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        callers = [pool.submit(ask, client, asking(model="base")) for ask in (whole, streamed)]
        eventually(lambda: in_flight(server) == 2)
    assert ["is stopping" in str(caller.exception()) for caller in callers] == [True, True]
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
