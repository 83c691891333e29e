"""A user's own request, through each provider's real client."""

import json

import pytest

from tests.judge_server import KEY, PROVIDERS, Answer, every_provider_on
from tunewright import Context, InputError, Plugin, Reply, Settings, Ungraded
from tunewright.providers.client import ProviderClient
from tunewright.providers.provider import Role

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "check", "schema": SCHEMA, "strict": True}}
CALL = {"id": "c1", "type": "function", "function": {"name": "check", "arguments": '{"ok": false}'}}
REQUEST = {
    "messages": [
        {"role": "system", "content": "  My <turn> prompt, as it is.\n"},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Again."},
    ],
    "tools": [{"type": "function", "function": {"name": "check", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "check"}},
    "response_format": FORMAT,
    "stop": "END",
    "temperature": 0.7,
}


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with every_provider_on(monkeypatch) as server:
        yield server


@pytest.fixture
def send(server, registry):
    def send(spec, request):
        role = Role("teacher", server.url if spec.startswith("openai-compatible") else None)
        with Context(Settings(), registry) as context:
            client = context.provider(ProviderClient, spec, role, {"backoff": 0})
            return context.wait(client.send(request)), client.usage

    return send


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_request_is_sent_word_for_word_and_retried_and_counted(provider, server, send):
    server.answers(Answer(status=503), Answer(status=429), Answer(calls=[("check", {"ok": True})]))
    reply, usage = send(f"{provider}:m", REQUEST | {"max_tokens": 50})
    assert reply.tool_calls == [("check", '{"ok": true}')]
    assert (usage.calls, usage.retries, usage.input_tokens, usage.output_tokens) == (3, 2, 11, 7)
    body = server.requests[-1]["body"]
    if provider != "anthropic":
        limit = "max_tokens" if provider == "openai-compatible" else "max_completion_tokens"
        assert body == REQUEST | {"model": "m", limit: 50}
        return
    use = {"type": "tool_use", "id": "c1", "name": "check", "input": {"ok": False}}
    assert body == {
        "model": "m",
        "max_tokens": 50,
        "system": REQUEST["messages"][0]["content"],
        "messages": [
            {"role": "user", "content": "Well?"},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Again."}]},
        ],
        "tools": [{"name": "check", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "check"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "stop_sequences": ["END"],
    }


def test_errors_name_the_roles_own_flags_and_no_part_of_the_key(server, send, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", KEY)
    server.answers(Answer(f"Incorrect key: {KEY[:7]}***{KEY[-4:]}.", status=401))
    with pytest.raises(InputError, match=r"Incorrect key: \[key\]\. TEACHER_API_KEY"):
        send("openai-compatible:m", REQUEST)
    monkeypatch.delenv("GROQ_API_KEY")
    pytest.raises(InputError, send, "groq:m", REQUEST).match("The teacher needs GROQ_API_KEY")


def test_a_provider_of_text_alone_is_told_the_schema_and_refuses_tools(send, registry):
    class Parrot:
        async def complete(self, messages):
            return Reply(messages[-1]["content"])

    registry.add("judge", Plugin("parrot", lambda options, context: Parrot()))
    reply, _ = send("parrot:m", {"messages": REQUEST["messages"][:2], "response_format": FORMAT})
    assert reply.text.startswith("Well?") and json.dumps(SCHEMA) in reply.text
    pytest.raises(Ungraded, send, "parrot:m", REQUEST).match("takes no tools")


def test_a_local_model_answers_under_the_schema(send, tiny_model):
    reply, _ = send(f"local:{tiny_model}", {"messages": REQUEST["messages"][:2], "response_format": FORMAT})
    assert json.loads(reply.text).keys() == {"ok"}
