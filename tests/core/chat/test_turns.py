import json
from typing import Literal

import pytest

from tunewright import InputError, ToolError, Ungraded, tool_schema
from tunewright.chat.model import ContextFull
from tunewright.chat.rows import turn_rows


def add(a: int, b: int = 0) -> dict:
    """Add two numbers."""
    if a < 0:
        raise ToolError("a must not be negative")
    return {"sum": a + b}


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def targets(row):
    return [row.tokens[position] for position in row.targets]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("smollm2", '<tool_call>{"name":"add","arguments":{"a":20,"b":22}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name":"add","arguments":{"a":20,"b":22}}</tool_call>'),
        ("llama3_2", '{"name":"add","parameters":{"a":20,"b":22}} '),
    ],
)
def test_training_sees_the_sampled_ids_and_no_tool_result(template_of, converse, name, written):
    template = template_of(name)
    spelt_out = [token for letter in "hello" for token in template.encode(letter)]
    assert spelt_out != template.encode("hello")
    first = [*spelt_out, *template.encode(" " + written), template.end_of_turn]
    second = [*spelt_out, template.end_of_turn]
    ending, episode, policy = converse(template, [first, second], lambda chat: chat.use_tools([add]))
    [row] = turn_rows(episode.turns)
    assert (ending, results(episode)) == ("answered", ['{"sum": 42}'])
    assert targets(row) == first + second
    assert row.tokens == policy.prompts[1] + second
    assert "42" in template.decode(row.tokens)


def test_each_qwen3_reply_trains_in_the_context_that_it_was_sampled_in(template_of, converse):
    template = template_of("qwen3")
    replies = [f"<think>\nThought {n}.\n</think>\n\nAnswer {n}." for n in range(3)]

    async def talk(chat):
        for _ in replies:
            await chat.reply()
            chat.user("More.")

    _, episode, policy = converse(template, replies, talk)
    rows = turn_rows(episode.turns)
    assert [row.tokens[: row.targets[0]] for row in rows] == policy.prompts
    assert [template.decode(targets(row)) for row in rows] == [f"{reply}<|im_end|>" for reply in replies]
    last_prompt = template.decode(policy.prompts[2])
    assert "Thought" not in last_prompt and "Answer 1." in last_prompt


@pytest.mark.parametrize("name", ["smollm2", "gemma"])
@pytest.mark.parametrize("early", [{"stop": ["ö\n"]}, {"until": lambda text: text.count("\n") == 2}])
def test_a_complete_reply_stops_at_once_and_the_next_prompt_extends_it(template_of, converse, name, early):
    template = template_of(name)

    async def talk(chat):
        said = await chat.reply(**early)
        chat.user("More.")
        await chat.reply()
        return said

    said, episode, policy = converse(template, ["one\ntwö\nthree and on", "ok"], talk)
    [row] = turn_rows(episode.turns)
    assert said == "one\ntwö\n" and not episode.truncated
    assert policy.sampled == len(row.targets) == len(said.encode()) + 3
    assert f"twö\n{template.decode([template.end_of_turn])}" in template.decode(row.tokens)


def test_the_models_mistakes_are_told_to_it(template_of, converse):
    replies = [call("sub"), call(a="x"), call(a=1, c=2), call(a=-1), call(a="3"), "Three."]
    _, episode, _ = converse(template_of("smollm2"), replies, lambda chat: chat.use_tools([add]))
    unknown, mistyped, extra, refused, right = results(episode)
    assert "no tool 'sub'" in unknown and mistyped.startswith("Error: a:") and extra.startswith("Error: c:")
    assert (refused, right) == ("Error: a must not be negative", '{"sum": 3}')
    assert episode.example.tools == [tool_schema(add)]


def test_a_tool_that_breaks_leaves_the_episode_ungraded(template_of, converse):
    async def fetch(url: str) -> str:
        raise ConnectionError("down")

    with pytest.raises(Ungraded, match="'fetch' raised ConnectionError: down"):
        converse(template_of("smollm2"), [call("fetch", url="x")], lambda chat: chat.use_tools([fetch]))


@pytest.mark.parametrize(
    ("caps", "ending", "answered"),
    [
        ({"max_turns": 2}, "turns", 4),
        ({"max_calls": 3}, "calls", 3),
        ({"max_tokens": 20}, "tokens", 0),
        ({"max_total_tokens": 150}, "tokens", 2),
        ({"done": lambda: True}, "done", 2),
    ],
)
def test_caps_end_the_episode(template_of, converse, caps, ending, answered):
    replies = [call(a=1) + call(a=1)] * 9
    ended, episode, policy = converse(
        template_of("qwen3"), replies, lambda chat: chat.use_tools([add], **caps)
    )
    assert (ended, results(episode).count('{"sum": 1}')) == (ending, answered)
    assert episode.truncated == (ending == "tokens")
    assert policy.sampled <= caps.get("max_total_tokens", 1000)
    assert len(results(episode)) == sum(len(m.get("tool_calls", ())) for m in episode.messages)


def test_only_a_first_prompt_that_is_too_long_is_ungraded(template_of, converse):
    def play(context_length):
        template = template_of("smollm2", context_length)
        return converse(template, [call(a=1)] * 9, lambda chat: chat.use_tools([add]))

    with pytest.raises(ContextFull):
        play(50)
    ending, episode, _ = play(500)
    assert ending == "tokens" and episode.truncated and results(episode)


def test_a_schema_comes_from_the_signature_and_the_docstring():
    def search(title: str, order: Literal["new", "top"] = "new") -> list[str]:
        """Find posts.

        Args:
            title (str): Words to look for,
                in any order.

        Returns:
            The posts.
        """

    assert tool_schema(search)["function"] == {
        "name": "search",
        "description": "Find posts.",
        "parameters": {
            "type": "object",
            "properties": {
                "title": {"type": "string", "description": "Words to look for, in any order."},
                "order": {"type": "string", "enum": ["new", "top"], "default": "new"},
            },
            "required": ["title"],
        },
    }
    with pytest.raises(InputError, match="needs a type"):
        tool_schema(lambda x: x)
