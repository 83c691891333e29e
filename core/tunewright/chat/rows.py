"""Transcripts to training rows. Only the model's own tokens are targets."""

from collections.abc import Sequence

from tunewright.base.episodes import Demonstration, Turn
from tunewright.chat.template import Template
from tunewright.compute.masks import Mask, is_forced
from tunewright.compute.policy import Row


def turn_rows(turns: Sequence[Turn]) -> list[Row]:
    """Turn an episode's sampled turns into training rows.

    Turns share a row as long as each prompt extends the previous turn. A new row starts wherever the chat
    template rewrote the history. A token that a constraint forced is no target.
    """
    rows: list[tuple[list[int], dict[int, Mask | None]]] = []
    for turn in turns:
        masks: Sequence[Mask | None] = turn.masks or [None] * len(turn.tokens)
        targets = {at: m for at, m in enumerate(masks, len(turn.prompt)) if m is None or not is_forced(m)}
        if rows and turn.prompt[: len(rows[-1][0])] == rows[-1][0]:
            targets = rows.pop()[1] | targets
        rows.append((turn.prompt + turn.tokens, targets))
    return [
        Row(tokens, list(targets), masks=list(targets.values()) if any(targets.values()) else None)
        for tokens, targets in rows
        if targets
    ]


def demonstration_rows(template: Template, demonstration: Demonstration) -> list[Row]:
    """Tokenise a demonstration into training rows, as if the model had sampled its replies."""
    if demonstration.text is not None:
        tokens = template.encode_document(demonstration.text)
        return [Row(tokens, range(1, len(tokens)))]
    messages, tools = demonstration.messages, demonstration.tools
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant" and message.get("weight", 1):
            prompt, text = template.prompt(messages[:index], tools, turns[-1] if turns else None)
            reply = template.reply_text(messages[: index + 1], tools)
            turns.append(Turn(prompt, template.encode_continuation(reply), [], text + reply))
    return turn_rows(turns)
