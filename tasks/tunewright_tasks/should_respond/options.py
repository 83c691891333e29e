"""The task's options."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from tunewright_tasks.shares import ShareOptions
from tunewright_tasks.should_respond.prompt import HISTORY_WORDS


class ShouldRespondOptions(ShareOptions):
    template: Path | None = None
    """An elizaOS template with {{agentName}} and {{providers}}, in place of the built-in prompt."""
    agent: str = "Bot"
    """The agent's name in a chat that is typed for `generate`."""
    placeholders: bool = True
    """The built-in prompt calls the agent Bot and the others A, B, C. False keeps their names."""
    history_words: PositiveInt = HISTORY_WORDS
    """The built-in prompt cuts each earlier message to this many words, and the names in the rest."""
    live_messages: PositiveInt = 5
    """How many of the latest messages in a live elizaOS prompt the adapter is shown."""
    cues: bool = True
    """The built-in prompt says whom the last message names, or whom its speaker was talking with."""
    open_calls: bool = False
    """Whether a call for help to the whole room means RESPOND."""
    action_aliases: dict[str, Literal["RESPOND", "IGNORE", "STOP"]] = {}
    """Other words to accept for an action, such as {"REPLY": "RESPOND"}."""
    rename_check: bool = True
    """In evaluation, ask again with everyone renamed, and report how often the answer flips."""
    train_rows: PositiveInt = 1500
    """Rows to generate for training, where no file is given."""
    validation_rows: PositiveInt = 150
    """Rows to generate for validation."""
    test_rows: PositiveInt = 300
    """Rows to generate for the test."""
    right: float = 1.0
    """The reward for the right action."""
    wrong: float = -0.3
    """The reward for any other reply."""
    ignored_stop: float = 0.3
    """The reward for IGNORE where STOP was due, which at least stays quiet."""
    well_formed: float = 0.2
    """Added for a <response> block that holds a known action."""
    no_action: float = -0.5
    """Added for a reply without a known action."""
