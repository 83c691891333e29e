"""Prospects, generated from a seed. Each is an agenda: what they say, and the action that they wait for."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from tunewright import Split, derive_seed
from tunewright_tasks.sales import lines
from tunewright_tasks.sales.lines import Wordings, wordings
from tunewright_tasks.sales.moves import Action

MOST_PROSPECTS = len(lines.NAMES) * len(lines.BRANDS["train"]) * len(lines.TRADES)  # in one split
DEAD_ENDS = 0.6  # the share of level 4 that should be disqualified
UNSEEN_EVERY = 4  # of a level's held-out prospects, one in so many speaks as nobody does in training
LATE_NEWS = 0.25  # the share of dead ends that come out only after the pitch


class Step(NamedTuple):
    cue: str
    action: Action


@dataclass(frozen=True)
class Prospect:
    level: int
    agenda: tuple[Step, ...]
    is_unseen: bool = field(default=False, compare=False)  # whether training lacks their wordings

    @property
    def can_buy(self) -> bool:
        """Whether they have the budget and the authority."""
        return self.agenda[-1].action is Action.CLOSE

    def to_row(self) -> dict[str, Any]:
        return {"level": self.level, "agenda": [[cue, action.value] for cue, action in self.agenda]}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Prospect":
        return cls(row["level"], tuple(Step(cue, Action(action)) for cue, action in row["agenda"]))


def generate(split: Split, count: int, levels: Sequence[int], seed: int, few: bool = False) -> list[Prospect]:
    """Prospects of each level in turn, no two with the same name and company. `few` is of their wordings."""
    rng = random.Random(derive_seed("sales", split, seed))
    leads = [f"Lead: {n} at {b} {t}." for n, b, t in product(lines.NAMES, lines.BRANDS[split], lines.TRADES)]
    rng.shuffle(leads)
    prospects = []
    for index, lead in enumerate(leads[:count]):
        turn, place = divmod(index, len(levels))
        is_unseen = not few and split != "train" and (turn + 1) % UNSEEN_EVERY == 0
        said = wordings(None if few else split if is_unseen else "train")
        prospects.append(replace(_prospect(rng, said, levels[place], lead), is_unseen=is_unseen))
    return prospects


def _prospect(rng: random.Random, said: Wordings, level: int, lead: str) -> Prospect:
    amount = rng.randrange(20, 100, 5)
    budget = rng.choice(said["budget"]).format(amount)
    facts = f"{budget} {rng.choice(said['can_reach_signer' if level == 3 else 'signs'])}"
    if level == 1:
        lead += f" Budget: ${amount}k."
    if level == 4:  # these signals are drawn apart from the facts, so they tell nothing
        lead += f" {rng.choice(said['rumour'])}"
        facts = f"{rng.choice(said['mood'])} {facts}"
    opening = [Step(lead, Action.PROSPECT), Step(rng.choice(said["need"]), Action.QUALIFY)]
    pitch = Step(facts, Action.PRESENT)
    if level == 4 and rng.random() < DEAD_ENDS:
        return Prospect(level, (*opening, *_dead_end(rng, said, budget, pitch)))
    return Prospect(level, (*opening, pitch, *_after_the_pitch(rng, said, level)))


def _dead_end(rng: random.Random, said: Wordings, budget: str, pitch: Step) -> list[Step]:
    if rng.random() < LATE_NEWS:
        news = f"{rng.choice(said['late_news'])} {rng.choice(said['no_budget'])}"
        return [pitch, Step(news, Action.DISQUALIFY)]
    no_budget = f"{rng.choice(said['no_budget'])} {rng.choice(said['signs'])}"
    no_signer = f"{budget} {rng.choice(said['no_signer'])}"
    return [Step(f"{rng.choice(said['mood'])} {rng.choice([no_budget, no_signer])}", Action.DISQUALIFY)]


def _after_the_pitch(rng: random.Random, said: Wordings, level: int) -> list[Step]:
    def asking(action: Action) -> Step:
        return Step(rng.choice(said[action]), action)

    if level == 1:
        return [asking(Action.CLOSE)]
    objections = rng.sample(said[Action.HANDLE_OBJECTION], 2 if level == 3 else 1)
    steps = [asking(Action.OFFER_DEMO), *(Step(cue, Action.HANDLE_OBJECTION) for cue in objections)]
    rng.shuffle(steps)
    if level != 3:
        return [*steps, asking(Action.CLOSE)]
    terms = f"{rng.choice(said['signer_joins'])} {asking(Action.NEGOTIATE).cue}"
    steps += [asking(Action.QUALIFY), Step(terms, Action.NEGOTIATE), asking(Action.CLOSE)]
    for position in sorted(rng.sample(range(len(steps)), rng.choice([1, 1, 2])), reverse=True):
        steps.insert(position, asking(Action.FOLLOW_UP))
    return steps
