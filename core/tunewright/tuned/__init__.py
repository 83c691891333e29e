"""A base model with an adapter, spoken to as it was trained. Every command that takes an adapter uses it."""
