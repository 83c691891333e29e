"""The search for a better system prompt."""
