"""Putting an adapter to work on new texts and rows."""
