import json

import pytest

from tunewright import Demonstration, InputError, tool_call, tool_schema
from tunewright.chat.rows import demonstration_rows

STYLES = {
    "smollm2": "text",
    "gemma": "text",
    "gemma3": "text",
    "llama3": "text",
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "llama3_1": "llama",
    "llama3_2": "llama",
    "qwen3_coder": "xml",
    "qwen3_5_nothink": "xml",
}


def weather(city: str, days: int = 1) -> str:
    """Look up the forecast."""


TOOLS = [tool_schema(weather)]


def conversation(arguments, content=None, second_call=False):
    calls = [{"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}]
    results = [{"role": "tool", "tool_call_id": "a", "content": "Drizzle"}]
    if second_call:
        calls.append(tool_call("weather", {"city": "Lima"}, "b"))
        results.append({"role": "tool", "tool_call_id": "b", "content": "Fog"})
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rain in Malmö?"}]},
        {"role": "assistant", "content": content, "tool_calls": calls},
        *results,
        {"role": "assistant", "content": "Take a coat.", "tool_calls": None},
    ]


@pytest.mark.parametrize(("name", "style"), STYLES.items())
def test_a_template_calls_tools_in_its_own_style_or_in_the_text_form(template_of, name, style):
    assert template_of(name).dialect.style.name == style


@pytest.mark.parametrize("name", STYLES)
def test_string_and_object_arguments_render_alike(template_of, name):
    template, arguments = template_of(name), {"city": "Malmö", "days": 2}
    text = template.render(conversation(arguments), TOOLS)
    assert text == template.render(conversation(json.dumps(arguments, separators=(",", ":"))), TOOLS)
    assert "None" not in text


@pytest.mark.parametrize("name", STYLES)
def test_nothing_in_a_tool_conversation_is_dropped(template_of, name):
    messages = conversation({"city": "Oslo"}, "Let me look.", second_call=True)
    messages += [{"role": "system", "content": "Now in French."}, {"role": "user", "content": "And then?"}]
    text = template_of(name).render(messages, TOOLS)
    expected = ["Be brief.", "Look up the forecast.", "Rain in Malmö?", "Let me look.", "Oslo", "Lima"]
    for piece in [*expected, "Drizzle", "Fog", "Take a coat.", "Now in French.", "And then?"]:
        assert text.count(piece) == 1, piece


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("content", [None, "Let me look."])
def test_a_demonstrated_call_is_read_back_as_that_call(template_of, name, content):
    template, arguments = template_of(name), {"city": '7 "a"\n</b>', "days": 7}
    messages = conversation(arguments, content, second_call=content is not None)
    reply = template.reply_text(messages[:3], TOOLS).removesuffix(template.decode([template.end_of_turn]))
    message = template.parse_reply(reply, TOOLS)
    called = [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]]
    assert called == [arguments, {"city": "Lima"}][: 2 if content else 1]
    assert (message["content"] or "").split("</think>")[-1].strip() == (content or "")
    assert len({call["id"] for call in message["tool_calls"]}) == len(called)


@pytest.mark.parametrize("name", STYLES)
def test_demonstrations_train_on_calls_and_not_on_results(template_of, name):
    template = template_of(name)
    rows = demonstration_rows(template, Demonstration(conversation({"city": "Oslo"}), TOOLS))
    trained = "".join(template.decode([row.tokens[i] for i in row.targets]) for row in rows)
    assert "Oslo" in trained and "Take a coat." in trained
    assert "Drizzle" not in trained and "forecast" not in trained


def test_a_system_prompt_that_a_template_would_skip_goes_to_the_user(template_of):
    skipping = (
        "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert template_of(skipping).render(messages) == "user:Be brief.\n\nHi<|im_end|>"


def test_a_tokenizers_response_template_reads_other_styles(template_of):
    from trl.chat_template_utils import glm4moe_template

    template = template_of("glm4moe")
    template.tokenizer.response_template = glm4moe_template
    reply = "<tool_call>weather\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"
    [call] = template.parse_reply(reply, TOOLS)["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"days": 3}'}


def test_calls_that_cannot_be_read_back_fall_to_the_text_form_with_a_warning(template_of, caplog):
    assert "You can call these tools" in template_of("glm4moe").render(conversation({}), TOOLS)
    assert "text form" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "weather", "arguments": {"city": </tool_call>',
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {}}',
        "<tool_call>" + "[" * 5000,
        "It will rain.",
    ],
    ids=range(5),
)
def test_a_malformed_call_stays_text(template_of, text):
    assert template_of("smollm2").parse_reply(text, TOOLS) == {"role": "assistant", "content": text}


def test_arguments_may_hold_the_closing_tag_and_raw_line_breaks(template_of):
    text = '<tool_call>{"name": "weather", "arguments": {"city": "a\n</tool_call>"}}</tool_call>'
    [call] = template_of("qwen3").parse_reply(text, TOOLS)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "a\n</tool_call>"}


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([{"role": "narrator", "content": "Hi"}], "narrator"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "image_url"),
        (conversation("{city"), "JSON object"),
    ],
)
def test_what_cannot_be_shown_is_refused(template_of, messages, complaint):
    with pytest.raises(InputError, match=complaint):
        template_of("qwen3").render(messages)


def test_dropped_reasoning_is_reported(template_of, caplog):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "reasoning_content": "Hmm."}]
    assert "Hmm." in template_of("qwen3").render(messages, for_reply=False) and not caplog.text
    template_of("smollm2").render(messages)
    assert "reasoning_content" in caplog.text
