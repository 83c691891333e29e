"""Keeping control tokens out of users' text, so that `<|im_end|>` in a message does not end a turn.

Before the template runs, a break goes inside every control token that a message spells. The text is then
tokenised on each side of the breaks, so the model reads the token's characters and not the token.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tunewright.base.episodes import Message
from tunewright.chat.dialect import REPLY, SYSTEM, TOOLS, USER, Dialect, calling
from tunewright.chat.openai import normalize

BREAK = "\ufdd0\ufdd1"  # noncharacters, which Unicode keeps for use inside programs
# Some tokenizers do not call their control tokens special, but write them so.
LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+[|｜]>")
BRACKETED = re.compile(r"<.+>|\[.+\]")
REPLY_MARKUP = re.compile(r"\W+(?:think|thinking|tool_calls?|python_tag)\W+", re.IGNORECASE)


class ControlTokens:
    """The tokens that give a conversation its structure: the special ones, and those the template writes.

    Replies keep the tokens that a model writes itself, for reasoning and for tool calls.
    """

    def __init__(self, dialect: Dialect, stop_tokens: Collection[int]) -> None:
        added = dialect.tokenizer.added_tokens_decoder
        names = {token.content for token in added.values() if len(token.content) > 1}
        stops = {token.content for id, token in added.items() if id in stop_tokens}
        talk = dialect.attempt([SYSTEM, USER, REPLY, USER]) or dialect.attempt([USER, REPLY, USER])
        structure = stops | {name for name in names if name in talk and BRACKETED.fullmatch(name)}
        asked = dialect.attempt([USER], TOOLS)
        called = dialect.attempt([USER, calling("PROBE_WORD") | {"reasoning_content": "PROBE"}], TOOLS)
        markup = {name for name in names - structure if called.count(name) > asked.count(name)}
        markup |= set(filter(REPLY_MARKUP.fullmatch, names))
        control = {token.content for token in added.values() if token.special} & names
        control |= set(filter(LOOKS_LIKE_CONTROL.fullmatch, names)) | (structure - markup)
        self._anywhere, self._in_replies = _first_characters(control), _first_characters(control - markup)

    def escape_messages(self, messages: Sequence[Message]) -> list[Message]:
        """The messages with a break in each control token, wherever in them it stands."""
        plain = map(normalize, messages)  # this joins content parts, which may each hold half of a token
        return [_escape(m, self._in_replies if m["role"] == "assistant" else self._anywhere) for m in plain]

    def escape(self, value: Any) -> Any:
        """A text or a JSON value, such as tool schemas, with a break in each control token."""
        return _escape(value, self._anywhere)


def _escape(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(_with_break, value)
    if isinstance(value, Mapping):
        return {_escape(key, pattern): _escape(inner, pattern) for key, inner in value.items()}
    return [_escape(inner, pattern) for inner in value] if isinstance(value, list | tuple) else value


def _with_break(found: re.Match[str]) -> str:
    return found[0] + BREAK


def _first_characters(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches only the first character of each token, so that a token inside another is found too."""
    rests = defaultdict(list)
    for token in sorted(tokens):
        rests[token[0]].append(re.escape(token[1:]))
    return re.compile("|".join(f"{re.escape(c)}(?={'|'.join(rest)})" for c, rest in rests.items()) or "(?!)")
