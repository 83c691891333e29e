"""Tasks, rewards and sandboxes. The names here, which read answers out of text, are public."""

from tunewright.base.final_answer import final_answer, is_formula, marked_answer
from tunewright.base.numbers import DecimalMark, find_decimal_mark, read_number
from tunewright.base.text import fold_items, fold_label
from tunewright.base.words import count_words, split_words
from tunewright.play.json_values import json_fields, read_json, unfenced
from tunewright.play.rewards import TargetReward

__all__ = ["json_fields", "read_json", "unfenced",
    "DecimalMark", "TargetReward", "count_words", "final_answer", "find_decimal_mark", "fold_items",
    "fold_label", "is_formula", "marked_answer", "read_number", "split_words",
]  # fmt: skip
