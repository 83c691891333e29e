"""The task: its generated prompts, its reward and the examples for the rival `prompted`."""

import random
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from pydantic import PositiveInt

from tunewright import (
    Context,
    Demonstration,
    Episode,
    Example,
    Message,
    Options,
    Reward,
    Score,
    Split,
    Task,
    derive_seed,
    per_episode,
)
from tunewright_tasks.instructions.checks import CASES, CHECKS, ENDINGS, dealt, find_fault, listed

# Every prompt names a word to use, so that no one reply fits two, and adds one or two other checks.
OTHERS = [kind for kind in CHECKS if kind != "use"]
COMBINATIONS = [kinds for count in (1, 2) for kinds in combinations(OTHERS, count)]
HELD_OUT = [("avoid", "ending"), ("first", "length"), ("length", "case")]
# A model seldom tries lower case or an exclamation mark, and cannot be paid for what it does not try. So
# training asks for them more often, and for lower case mostly together with the first word.
MORE_IN_TRAINING = [("first", "case")] * 3 + [("case",)] + [("ending",)] * 3
COMMON_OPENERS = ["the", "the", "a", "my"]
LENGTHS = [("at most", 7), ("at most", 8), ("at most", 10), ("at least", 7), ("at least", 8)]
SHOTS: list[tuple[dict[str, Any], str]] = [
    ({"use": "kettle", "first": "Oddly"}, "Oddly, the kettle was already warm."),
    ({"use": "goat", "case": "lower", "ending": "!"}, "a goat ate my lunch!"),
    ({"use": "tunnel", "length": ("at most", 7)}, "The tunnel was cold and dark."),
    ({"use": "wagon", "avoid": "the", "case": "sentence"}, "Our wagon lost a wheel."),
    ({"use": "violin", "length": ("at least", 8), "ending": "."}, "She played her old violin in the hall."),
    ({"use": "spider", "first": "Twice", "ending": "!"}, "Twice a spider fell on my desk!"),
    ({"use": "lantern", "avoid": "was", "case": "lower"}, "we hung a lantern by the gate."),
]


class InstructionsOptions(Options):
    train_prompts: PositiveInt = 2000
    """The number of prompts to generate for training."""
    validation_prompts: PositiveInt = 200
    """The number of prompts to generate for validation."""
    test_prompts: PositiveInt = 300
    """The number of prompts to generate for the test."""


class Instructions(Task):
    metric = "accuracy"
    max_tokens = 24

    def __init__(self, options: InstructionsOptions, context: Context) -> None:
        self.options = options
        self.seed = context.settings.seed

    def examples(self, split: Split) -> Sequence[Example]:
        rng = random.Random(derive_seed("instructions", split, self.seed))
        allowed = [kinds for kinds in COMBINATIONS if split == "test" or kinds not in HELD_OUT]
        values: dict[str, Sequence[Any]] = {
            "use": dealt("nouns", split),
            "avoid": listed("avoided"),
            "first": dealt("openers", split),
            "length": LENGTHS,
            "case": list(CASES),
            "ending": list(ENDINGS),
        }
        if split == "train":
            allowed += MORE_IN_TRAINING
            values |= {"case": ["lower", *CASES], "ending": ["!", *ENDINGS]}
        examples = []
        for index in range(getattr(self.options, f"{split}_prompts")):
            kinds = allowed[index % len(allowed)]
            checks = {kind: rng.choice(values[kind]) for kind in rng.sample(["use", *kinds], len(kinds) + 1)}
            if checks.get("case") == "lower" and "first" in checks:
                is_common = split == "train" and rng.random() < 0.6
                checks["first"] = (rng.choice(COMMON_OPENERS) if is_common else checks["first"]).lower()
            slices = {"combination": "unseen" if kinds in HELD_OUT else "seen"}
            examples.append(Example(f"{split}-{index}", [prompt(checks)], row=checks, slices=slices))
        return examples

    def rewards(self) -> Sequence[Reward]:
        return [per_episode(obedience)]

    def shots(self) -> Sequence[Demonstration]:
        return [Demonstration([prompt(c), {"role": "assistant", "content": reply}]) for c, reply in SHOTS]


def prompt(checks: Mapping[str, Any]) -> Message:
    asked = " ".join(CHECKS[kind].wording(value) for kind, value in checks.items())
    return {"role": "user", "content": f"Write one sentence. {asked}"}


def obedience(episode: Episode) -> Score:
    """Half for the share of checks passed, and half for passing all. What is no sentence earns nothing."""
    # A leading space is a fault: a model that may write one takes to it, and then ignores the case asked for.
    reply, checks = episode.completion.lstrip("\n").rstrip(), episode.example.row
    if reply[:1] == reply[-1:] == '"':  # a chat model's habit, which breaks no instruction
        reply = reply[1:-1]
    if fault := find_fault(reply, checks["use"]):
        return Score(0.0, {"accuracy": 0, "sentence": 0}, f"The reply does not count: {fault}.")
    passed = {kind: CHECKS[kind].passes(reply, value) for kind, value in checks.items()}
    missed = " ".join(CHECKS[kind].wording(checks[kind]) for kind in checks if not passed[kind])
    metrics = {"accuracy": not missed, "sentence": 1} | {f"check_{kind}": ok for kind, ok in passed.items()}
    return Score((fmean(passed.values()) + (not missed)) / 2, metrics, missed and f"Not obeyed: {missed}")
