"""How many replies fit in a device's memory."""

from collections.abc import Mapping
from typing import Any

FEWEST_REPLIES, MOST_REPLIES = 8, 512
TYPICAL_TOKENS = 1024  # of a prompt and its reply


def replies_that_fit(config: Mapping[str, Any], free_memory: int) -> int:
    """How many replies to sample at once on a GPU, so that their keys and values take a quarter of it."""
    config = config.get("text_config", config)
    heads = config.get("num_attention_heads") or 1
    size = config.get("head_dim") or (config.get("hidden_size") or 1024) // heads
    numbers = (
        2 * (config.get("num_hidden_layers") or 24) * (config.get("num_key_value_heads") or heads) * size
    )
    fitting: int = free_memory // 4 // (2 * numbers * TYPICAL_TOKENS)
    return min(max(fitting, FEWEST_REPLIES), MOST_REPLIES)
