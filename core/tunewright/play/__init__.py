"""Tasks, rewards and sandboxes. The names here help a reward function to read a reply."""

from tunewright.base.final_answer import final_answer
from tunewright.base.numbers import read_number

__all__ = ["final_answer", "read_number"]
