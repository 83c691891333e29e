"""Conversations: chat templates, transcripts, tool calls and constraints. These names are public."""

from tunewright.chat.constraints import (
    Choices,
    Constraint,
    JsonSchema,
    Regex,
    constraint_instructions,
    read_constraint,
)
from tunewright.chat.ollama import check_whole_prompt
from tunewright.chat.openai import plain_message
from tunewright.chat.quotes import QUOTE, escape_pattern, for_messages, is_quote, quoted_text
from tunewright.chat.thoughts import may_open_thought, tagged_thought

__all__ = [
    "QUOTE",
    "Choices",
    "Constraint",
    "JsonSchema",
    "Regex",
    "check_whole_prompt",
    "constraint_instructions",
    "escape_pattern",
    "for_messages",
    "is_quote",
    "may_open_thought",
    "plain_message",
    "quoted_text",
    "read_constraint",
    "tagged_thought",
]
