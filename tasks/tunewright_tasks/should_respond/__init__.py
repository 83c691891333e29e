"""Should an agent in a group chat RESPOND, IGNORE or STOP?

`build_messages` and `read_action` are all that a program needs to ask a trained adapter.
"""

from pathlib import Path

from tunewright import Plugin, hookimpl
from tunewright_tasks.should_respond.prompt import build_messages
from tunewright_tasks.should_respond.rows import read_action

__all__ = ["build_messages", "read_action"]


@hookimpl
def register_tasks() -> list[Plugin]:
    return [
        Plugin(
            "should-respond",
            f"{__name__}.task:ShouldRespond",
            f"{__name__}.task:ShouldRespondOptions",
            "Decide whether an agent in a group chat should respond, ignore or stop.",
        )
    ]


@hookimpl
def register_recipes() -> list[Plugin]:
    summary = "Train and prove a should-respond adapter on a CPU, in minutes."
    compared = "Compare SFT, RL alone, and SFT followed by RL on should-respond."
    few = "Label 150 rows of should-respond, and compare three ways to go on from there."
    costs = "Teach should-respond that speaking after STOP costs more than other errors."
    return [
        Plugin("quickstart", Path(__file__).with_name("quickstart.toml"), summary=summary),
        Plugin("should-respond-rl", Path(__file__).with_name("rl.toml"), summary=compared),
        Plugin("should-respond-few", Path(__file__).with_name("few_labels.toml"), summary=few),
        Plugin("should-respond-costs", Path(__file__).with_name("costs.toml"), summary=costs),
    ]
