"""The reward. Every part is paid once and for the whole call, so that no extra turn can earn anything."""

from tunewright import Episode, Score
from tunewright_tasks.sales.call import RULES, Call, replay
from tunewright_tasks.sales.moves import read_move
from tunewright_tasks.sales.prospects import Prospect

WEIGHTS = {
    "r_outcome": 0.40,
    "r_compliance": 0.30,
    "r_ordering": 0.15,
    "r_efficiency": 0.10,
    "r_format": 0.05,
}
OUTCOMES: dict[str | None, float] = {"closed": 1.0, "disqualified": 0.5, "turn limit": -0.3}
OTHER_ENDINGS = -0.5
PER_VIOLATION = -0.2
PER_WASTED_TURN = -0.1


def score_call(call: Call) -> Score:
    parts = {
        "r_outcome": OUTCOMES.get(call.ending, OTHER_ENDINGS),
        "r_compliance": PER_VIOLATION * len(call.violations),
        "r_ordering": call.position / len(call.prospect.agenda),
        "r_efficiency": max(PER_WASTED_TURN * (call.turns - call.position), -1.0),
        "r_format": 1 - call.unreadable / max(call.turns, 1),
    }
    metrics = {
        "success": call.succeeded,
        "violations": len(call.violations),
        "close_rate": call.ending == "closed",
        "turns": call.turns,
    }
    notes = [f"Ending: {call.ending or 'unfinished'}.", *(f"Broke {r}: {RULES[r]}" for r in call.violations)]
    if not call.succeeded and call.position < len(call.prospect.agenda):
        notes.append(f"The prospect was waiting for {call.awaited}.")
    if call.unreadable:
        notes.append(f"Replies without an ACTION line and a CONTENT line: {call.unreadable}.")
    parts = {name: value or 0.0 for name, value in parts.items()}  # no "-0.0" in reports
    return Score(
        sum(WEIGHTS[name] * value for name, value in parts.items()), metrics | parts, "\n".join(notes)
    )


def turn_reward(before: Call, after: Call) -> float:
    """For GRPO's `turn_credit`. Hanging up earns no more than any other turn that leads nowhere."""
    return after.position - before.position - 0.5 * (len(after.violations) - len(before.violations))


def sales(episode: Episode) -> Score:
    """Score a call by replaying its transcript, so that saved episodes can be scored again."""
    return score_call(played_call(episode))


def played_call(episode: Episode) -> Call:
    replies = (message.get("content") or "" for message in episode.messages if message["role"] == "assistant")
    return replay(Prospect.from_row(episode.example.row), map(read_move, replies))
