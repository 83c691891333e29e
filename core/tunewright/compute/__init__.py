"""Tokens, losses and processes: what a backend is written against. These names are public."""

from tunewright.compute.requests import Generation, RequestTable

__all__ = ["Generation", "RequestTable"]
