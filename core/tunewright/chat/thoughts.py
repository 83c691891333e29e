"""A model's reasoning. In a message it stands between <think> tags, however the template writes it."""

import re

from tunewright.base.episodes import Message
from tunewright.base.text import split_thought

OPENING, CLOSING = "<think>\n", "\n</think>\n\n"
# gpt-oss reasons and answers in two channels.
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = re.compile(r"(<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def thought_and_answer(message: Message) -> tuple[str, str]:
    thought, answer = split_thought(message.get("content") or "")
    return thought or str(message.get("reasoning_content") or "").strip(), answer


def may_open_thought(beginning: str) -> bool:
    """Whether a reply that begins so may yet turn out to begin with reasoning, or with a channel."""
    return any(
        mark.startswith(beginning.lstrip()) for mark in ("<think>", ANALYSIS, "<|channel|>final<|message|>")
    )


def tagged_thought(reply: str, prompt: str) -> str:
    """What a model wrote after `prompt`, with any reasoning between <think> tags."""
    if opens_thought(prompt):
        return OPENING + reply
    if reply.startswith(ANALYSIS):
        return OPENING + FINAL.sub(CLOSING, reply.removeprefix(ANALYSIS), count=1)
    return reply[final.end() :] if (final := FINAL.match(reply)) else reply
