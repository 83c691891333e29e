"""A live elizaOS prompt becomes the prompt that the task trains on. The layouts are elizaOS 1.7.2's."""

import json
from pathlib import Path

import pytest

from tunewright import Context, InputError, Job, Settings
from tunewright_tasks.should_respond import build_messages

TEMPLATE = Path(__file__).parents[2] / "examples/elizaos/should-respond.txt"
SAID = [("Ann Lee", "Vega, hi"), ("Vega", "Hello!"), ("Bo", "lunch?"), ("Ann Lee", "two # lines: (really)")]
HISTORY = [{"speaker": speaker, "text": text} for speaker, text in SAID]
MESSAGES = """# Conversation Messages
09:00 (2 hours ago) [a1] Ann Lee: Vega, hi
 (Attachments: [7 - photo (file.png)]
Description: Vega at the beach)
09:00 (2 hours ago) [v1] Vega: Hello!
(Vega's internal thought: be
kind)
 (Vega's actions: REPLY)
10:58 (2 minutes ago) [b1] Bo: lunch?
(Vega's internal thought: Not for me.)
10:58 (2 minutes ago) [v1] (Vega's actions: IGNORE)
11:00 (just now) [a1] Ann Lee: two

# lines: (really)
"""
POSTS = "# Posts in Thread\n" + "\n".join(
    f"Name: {speaker} (@{speaker} EntityID:1)\nMessageID: 2\n{reply}"
    f"Source: discord\nDate: just now\nText:\n{text}\n"
    for (speaker, text), reply in zip(
        [*SAID[:3], ("Vega", "undefined"), SAID[3]], ["", "In reply to: 2\n", "", "", ""], strict=True
    )
)


def own_template(history):
    received = "# Received Message\nAnn Lee: two\n\n# lines: (really)\n\n\n# Focus your response\nOn that.\n"
    return (
        "<task>Decide on behalf of Vega whether they should speak.</task>\n\n<providers>\n"
        f"# About Vega\nYou are kind.\n\n{history}\n\n{received}\n</providers>\n\n"
        "<instructions>Stop.</instructions>"
    )


def our_template(history):
    return TEMPLATE.read_text().replace("{{recentMessages}}", history).replace("{{agentName}}", "Vega")


def rewrite(prompt, **settings):
    with Context(Settings(task="should-respond", **settings)) as context:
        return Job(context).task.rewrite_request([{"role": "user", "content": prompt}])


@pytest.mark.parametrize(
    "prompt",
    [
        own_template(MESSAGES),
        own_template(MESSAGES).replace("\n", "\r\n"),
        [{"type": "text", "text": own_template(MESSAGES)}],
        own_template(POSTS),
        own_template(MESSAGES + "11:00 (just now) [v1] Vega: I spoke meanwhile.\n"),
        our_template(MESSAGES),
    ],
    ids=["own template", "CRLF", "content parts", "thread", "a later message", "our template"],
)
def test_a_live_prompt_becomes_the_compact_one(prompt):
    assert rewrite(prompt) == build_messages("Vega", HISTORY)


def test_the_options_of_training_shape_the_prompt():
    prompt = own_template(MESSAGES)
    options = {"live_messages": 2, "placeholders": False}
    assert rewrite(prompt, options=options) == build_messages("Vega", HISTORY[-2:], placeholders=False)
    as_trained = build_messages("Vega", HISTORY, template=TEMPLATE.read_text())
    assert rewrite(prompt, options={"template": str(TEMPLATE)}) == as_trained


def test_aliases_arrive_on_a_last_line():
    prompt = our_template("# Conversation Messages\n11:00 (just now) [a1] Ann: Vee, help\n")
    [_, user] = rewrite(prompt + '\nAlso called: ["Vee"]')
    assert user["content"] == "Last message:\nA: @Bot, help\n(calls you)"


def test_other_requests_are_left_alone():
    assert rewrite("Summarise this.") is None
    assert rewrite(build_messages("Vega", [{"speaker": "Ann", "text": MESSAGES}])[-1]["content"]) is None


def test_an_adapter_that_learned_whole_elizaos_prompts_gets_them_whole(tmp_path):
    prompt, data = own_template(MESSAGES), tmp_path / "rows.jsonl"
    answer = {"role": "assistant", "content": "<response><action>IGNORE</action></response>"}
    data.write_text(json.dumps({"messages": [{"role": "user", "content": prompt}, answer]}))
    assert rewrite(prompt, data=str(data)) is None
    data.write_text(json.dumps({"agent": "Vega", "history": HISTORY, "action": "IGNORE"}))
    compact = rewrite(prompt, data=str(data))
    assert compact == build_messages("Vega", HISTORY)
    data.unlink()  # as on another machine, where the recorded system prompt tells
    assert rewrite(prompt, data=str(data), system_prompt=compact[0]["content"]) == compact
    assert rewrite(prompt, data=str(data)) is None


def test_a_prompt_that_names_no_agent_is_refused():
    prompt = "# Conversation Messages\n11:00 (just now) [a1] Ann: Vega, help\n\nNow decide."
    pytest.raises(InputError, rewrite, prompt).match("You are {{agentName}}")
    expected = build_messages("Vega", [{"speaker": "Ann", "text": "Vega, help"}])
    assert rewrite(prompt, options={"agent": "Vega"}) == expected
