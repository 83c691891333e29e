"""JSON fields that quote the user's message. A small model misspells a rare word that it is free to spell."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from tunewright.base.episodes import Message
from tunewright.base.text import UNSPACED
from tunewright.chat.calls import Tools
from tunewright.chat.constraints import Constraint, JsonSchema, ToolCalls

QUOTE: Mapping[str, Any] = {"type": "string", "x-quote": True}
"""The schema of a string that is some consecutive words of the last user message."""
# In a script without spaces, a quote may begin and end at any character.
WORD = regex.compile(rf"[\w--[{UNSPACED}]]+|(?=\S)\X", regex.VERSION1)
# The pattern grows with the product of these two.
LONGEST_QUOTE, LONGEST_SOURCE = 24, 200


def quoted_text(messages: Sequence[Message]) -> str:
    """The text that quotes come from: the last user message."""
    content = next((m.get("content") for m in reversed(messages) if m["role"] == "user"), None) or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def is_quote(value: str, source: str) -> bool:
    """Whether the value is a few whole words of the source, exactly as they stand there."""
    words = WORD.findall(value)
    if not (0 < len(words) <= _longest_quote(source) and value == value.strip() and value in source):
        return False
    return f" {' '.join(words)} " in f" {' '.join(WORD.findall(source))} "


def for_messages(
    constraint: Constraint | None, messages: Sequence[Message], tools: Tools = ()
) -> Constraint | None:
    """The constraint, held to these messages' words and to these tools. A long message takes any quote."""
    if isinstance(constraint, ToolCalls):
        return constraint.of(tools)
    if not isinstance(constraint, JsonSchema) or not constraint.has_quotes:
        return constraint
    source = quoted_text(messages)
    ends = [word.end() for word in WORD.finditer(source)]
    if not 0 < len(ends) <= LONGEST_SOURCE:
        return constraint
    spaced = [source[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    spans, longest = [], _longest_quote(source)
    for first, word in enumerate(spaced):
        rest = spaced[first + 1 : first + longest]
        spans.append(
            escape_pattern(word.lstrip()) + "".join(f"({escape_pattern(w)}" for w in rest) + ")?" * len(rest)
        )
    quote = {"pattern": f"^({'|'.join(spans)})$"}

    def held(schema: dict[str, Any]) -> dict[str, Any]:
        if schema.pop("x-quote", None) is not True:
            return schema
        if not {"type", "anyOf", "oneOf"} & set(schema):
            schema["type"] = "string"
        return {"allOf": [schema, quote]} if "pattern" in schema else schema | quote

    return constraint.rewritten(held)


def escape_pattern(text: str) -> str:
    """A pattern that matches the text. `re.escape` also escapes characters that llguidance wants bare."""
    return re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)


def _longest_quote(source: str) -> int:
    """Twice as many characters as words, where each character counts as a word."""
    return 2 * LONGEST_QUOTE if regex.search(f"[{UNSPACED}]", source) else LONGEST_QUOTE
