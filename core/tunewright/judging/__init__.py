"""Judges: models that grade other models' episodes."""
