"""Transcripts to training rows. Only the model's own tokens are targets."""

from collections.abc import Sequence

from tunewright.base.episodes import Demonstration, Turn
from tunewright.chat.template import Template
from tunewright.compute.policy import Row


def turn_rows(turns: Sequence[Turn]) -> list[Row]:
    """Turn an episode's sampled turns into training rows.

    Turns share a row as long as each prompt extends the previous turn. A new row starts wherever the chat
    template rewrote the history.
    """
    rows: list[Row] = []
    for turn in turns:
        tokens = turn.prompt + turn.tokens
        targets = list(range(len(turn.prompt), len(tokens)))
        if rows and turn.prompt[: len(rows[-1].tokens)] == rows[-1].tokens:
            targets = [*rows.pop().targets, *targets]
        rows.append(Row(tokens, targets))
    return [row for row in rows if row.targets]


def demonstration_rows(template: Template, demonstration: Demonstration) -> list[Row]:
    """Tokenise a demonstration into training rows, as if the model had sampled its replies."""
    if demonstration.text is not None:
        tokens = list(template.tokenizer.encode(demonstration.text, verbose=False))
        if tokens[-1:] != [template.tokenizer.eos_token_id]:
            tokens.append(template.tokenizer.eos_token_id)
        return [Row(tokens, range(1, len(tokens)))]
    messages, tools = demonstration.messages, demonstration.tools
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant" and message.get("weight", 1):
            prompt, text = template.prompt(messages[:index], tools, turns[-1] if turns else None)
            reply = template.reply_text(messages[: index + 1], tools)
            turns.append(Turn(prompt, template.encode_continuation(reply), [], text + reply))
    return turn_rows(turns)
