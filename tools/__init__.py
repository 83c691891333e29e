"""Programs for working on Tunewright. They are not part of the distribution."""
