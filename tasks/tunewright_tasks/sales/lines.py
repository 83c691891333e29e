"""What prospects and the demonstrated seller say."""

# ruff: noqa: SIM905
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tunewright import Split
from tunewright_tasks.sales.moves import Action

Wordings = Mapping[str, list[str]]  # by what they mean
TURNS: tuple[Split, ...] = ("train", "train", "validation", "train", "test", "train")

# No company is in two splits, whatever the seed.
BRANDS: dict[Split, list[str]] = {
    "train": "Birch Delta Harbor Summit Maple Atlas Pioneer Granite Silver Union Beacon Prairie".split(),
    "validation": "Cedar Orbit Valley Crown Copper Falcon Meadow Liberty Anchor Aurora Ridge Coral".split(),
    "test": "Willow Vertex Canyon Royal Amber Eagle Forest Horizon Compass Nova River Marble".split(),
}
TRADES = "Freight Foods Labs Health Steel Media Energy Travel Farms Motors Legal Books".split()
NAMES = (
    "Ana Ben Carla Dev Emma Felix Grace Hugo Ida Jon Kim Leo "
    "Maya Noah Olga Paul Rosa Sam Tara Omar Vera Will Yuki Zoe"
).split()

STRANGER = "Sorry, who is this?"
OFF_TOPIC = "Hold on."
UNREADABLE = "(Use the two lines.)"

SELLER = {
    Action.PROSPECT: "Hello there.",
    Action.QUALIFY: "Budget and buyer?",
    Action.PRESENT: "We fix that.",
    Action.HANDLE_OBJECTION: "No problem.",
    Action.OFFER_DEMO: "Watch this.",
    Action.NEGOTIATE: "Here is a discount.",
    Action.CLOSE: "Shall we sign?",
    Action.FOLLOW_UP: "Still there?",
    Action.DISQUALIFY: "Thanks anyway.",
}


@cache
def wordings(split: Split | None) -> Wordings:
    """A split's own wordings, which no other split has. None gives only the few that training starts with."""
    file = tomllib.loads(Path(__file__).with_name("wordings.toml").read_text(encoding="utf-8"))
    found = {}
    for meaning in file["few"]:
        few, more = (re.split(r" \| |\n", file[table][meaning].strip()) for table in ("few", "more"))
        own = [line for place, line in enumerate(more) if TURNS[place % len(TURNS)] == split]
        found[meaning] = few + own if split in (None, "train") else own
    return found
