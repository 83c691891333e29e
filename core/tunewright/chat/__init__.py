"""Conversations: chat templates, transcripts, tool calls and constraints."""
