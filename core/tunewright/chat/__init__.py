"""Conversations: chat templates, transcripts, tool calls and constraints. These names are public."""

from tunewright.chat.constraints import Choices, Constraint, JsonSchema, Regex, read_constraint
from tunewright.chat.ollama import check_whole_prompt

__all__ = ["Choices", "Constraint", "JsonSchema", "Regex", "check_whole_prompt", "read_constraint"]
