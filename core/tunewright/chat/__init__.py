"""Conversations: chat templates, token-exact transcripts, tool calls and batching."""

from tunewright.chat.ollama import check_whole_prompt

__all__ = ["check_whole_prompt"]
