"""Conversations: chat templates, token-exact transcripts, tool calls and batching."""
