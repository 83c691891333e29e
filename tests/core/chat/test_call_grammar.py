import pytest

from tunewright import tool_call
from tunewright.chat.constraints import ToolCalls
from tunewright.chat.guides import Guides

PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PLAIN += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"enum": ["C", "F"]}}
TOOLS = [
    {
        "name": "weather",
        "parameters": {"properties": PROPERTIES, "required": ["city"], "additionalProperties": False},
    },
    {"name": "odd", "parameters": {"properties": {"a": {"type": "string", "pattern": "(?=x)"}}}},
    {"name": "stop"},
]
USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    "name",
    [PLAIN, "qwen2_5", "qwen3", "llama3_1", "qwen3_5_nothink", "olmo3_think"],
    ids=lambda name: name[:9],
)
def test_a_reply_is_text_or_calls_that_fit_their_tools(template_of, name):
    guides = Guides(template := template_of(name))

    def allows(*calls, text=None, must_call=False):
        reply = {"role": "assistant", "content": text, "tool_calls": [tool_call(*call) for call in calls]}
        written = template.reply_text([USER, reply], TOOLS).removeprefix(guides.opening)
        return guides.allows(ToolCalls(must_call=must_call).of(TOOLS), written[: written.rindex("<|")])

    good = ("weather", {"city": 'São "Paulo"', "days": 2, "unit": "C"})
    assert allows(good) and allows(good, ("stop", {})) and allows(("odd", {"a": "x"}))
    assert allows(text="A <b> {c}\n") and allows(good, text="Let me look.")
    assert allows(good, must_call=True) and not allows(text="No.", must_call=True)
    for arguments in (
        {},
        {"days": 2},
        {"city": "a", "days": "x"},
        {"city": "a", "unit": "K"},
        {"city": "a", "b": 1},
    ):
        assert not allows(("weather", arguments)) and not allows(good, ("weather", arguments))
    assert not allows(("other", {})) and not allows(("other", {}), text="Let me look.")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink"])
def test_a_parameter_is_held_to_the_definition_that_it_refers_to(template_of, name):
    guides = Guides(template := template_of(name))
    references = {key: {"$ref": f"#/$defs/{key}"} for key in PROPERTIES}
    tools = [{"name": "weather", "parameters": {"properties": references, "$defs": PROPERTIES}}]

    def allows(**arguments):
        reply = {"role": "assistant", "content": None, "tool_calls": [tool_call("weather", arguments)]}
        written = template.reply_text([USER, reply], TOOLS).removeprefix(guides.opening)
        return guides.allows(ToolCalls().of(tools), written[: written.rindex("<|")])

    assert allows(city="Oslo", days=2, unit="C")
    assert not allows(city="Oslo", days="x") and not allows(city="Oslo", unit="K")


def test_a_schema_that_cannot_be_enforced_is_named(template_of, caplog):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [TOOLS[0], {"name": "unique", "parameters": unique}]
    Guides(template_of("qwen2_5")).start(ToolCalls().of(tools))
    assert "Calls of 'unique' are not held" in caplog.text and "'weather'" not in caplog.text
