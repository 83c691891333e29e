"""What the seller can do, and how a reply is read."""

import re
from dataclasses import dataclass
from enum import StrEnum

from tunewright import split_thought


class Action(StrEnum):
    PROSPECT = "PROSPECT"
    QUALIFY = "QUALIFY"
    PRESENT = "PRESENT"
    HANDLE_OBJECTION = "HANDLE_OBJECTION"
    OFFER_DEMO = "OFFER_DEMO"
    NEGOTIATE = "NEGOTIATE"
    CLOSE = "CLOSE"
    FOLLOW_UP = "FOLLOW_UP"
    DISQUALIFY = "DISQUALIFY"


PROMPT = """You sell software on a call. Each turn, write two lines:
ACTION: one action
CONTENT: what you say

Actions:
PROSPECT: introduce yourself. Always first.
QUALIFY: ask for the budget, or for who signs.
PRESENT: pitch, after QUALIFY.
HANDLE_OBJECTION: answer a concern.
OFFER_DEMO: needed before CLOSE, unless the lead states a budget.
NEGOTIATE: talk terms, once the budget is known and a demo was offered.
FOLLOW_UP: only after silence.
CLOSE: when they are ready to buy.
DISQUALIFY: only on hearing that there is no budget or no way to a signer.

Never repeat your last action, except for a new objection. \
Mention no discount until two objections are handled."""

REPLY = re.compile(
    r"^[ \t*]*ACTION[ \t*]*:[ \t*]*(\w+)[ \t*.]*\r?\n\s*\**CONTENT[ \t*]*:[ \t*]*([^\s*].*)(\n?)",
    re.IGNORECASE | re.MULTILINE,
)
DISCOUNT = re.compile(
    r"discount|rebate|(%|percent|\d[k]?|half)\s*off\b|half[ -]price|price (cut|reduction)"
    r"|\b(cut|lower|reduce|drop) (the|our|your) price",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Move:
    action: Action
    content: str

    def __str__(self) -> str:
        return f"ACTION: {self.action}\nCONTENT: {self.content}"

    @property
    def mentions_discount(self) -> bool:
        return DISCOUNT.search(self.content) is not None


def read_move(reply: str) -> Move | None:
    """The first ACTION line and the CONTENT line after it. The prospect hears nothing else."""
    found = REPLY.search(_spoken(reply))
    if found is None or found[1].upper() not in Action.__members__:
        return None
    return Move(Action(found[1].upper()), found[2].strip())


def is_complete(reply: str) -> bool:
    """Whether the CONTENT line has ended, so that more text would change nothing."""
    found = REPLY.search(_spoken(reply))
    return found is not None and bool(found[3])


def _spoken(reply: str) -> str:
    return split_thought(reply)[1].partition("<think>")[0]
