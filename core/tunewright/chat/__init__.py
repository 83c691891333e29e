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

__all__ = [
    "Choices",
    "Constraint",
    "JsonSchema",
    "Regex",
    "check_whole_prompt",
    "constraint_instructions",
    "plain_message",
    "read_constraint",
]
