"""The `sales` task."""

import logging
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from tunewright import (
    Chat,
    Choices,
    Context,
    Demonstration,
    Example,
    Options,
    Regex,
    Reward,
    Split,
    Task,
    derive_seed,
    per_episode,
)
from tunewright_tasks.sales.call import MAX_TURNS, Call, replay
from tunewright_tasks.sales.lines import SELLER
from tunewright_tasks.sales.moves import PROMPT, Action, Move, is_complete, read_move
from tunewright_tasks.sales.prospects import MOST_PROSPECTS, Prospect, generate
from tunewright_tasks.sales.reward import played_call, sales, turn_reward

log = logging.getLogger(__name__)

Count = Annotated[int, Field(ge=1, le=MOST_PROSPECTS)]

MOVE = Regex(rf"ACTION: ({'|'.join(Action)})\nCONTENT: [^\s*][^\n]*\n?")
FIXED_MOVES = Choices([str(Move(action, line)) for action, line in SELLER.items()])
DEAF_SELLERS = {
    "fixed script": "PROSPECT QUALIFY PRESENT HANDLE_OBJECTION OFFER_DEMO CLOSE",
    "always disqualify": "PROSPECT QUALIFY DISQUALIFY",
}


class SalesOptions(Options):
    levels: list[Annotated[int, Field(ge=1, le=4)]] = Field(default=[1, 2, 3, 4], min_length=1)
    """The levels to draw prospects from, in equal shares."""
    train_prospects: Count = 2000
    """The number of prospects to generate for training."""
    validation_prospects: Count = 100
    """The number of prospects to generate for validation."""
    test_prospects: Count = 100
    """The number of prospects to generate for the test."""
    wordings: Literal["many", "few"] = "many"
    """With `many`, a quarter of the held-out prospects use wordings that training lacks. With `few`, all
    splits share a handful of wordings for each meaning.
    """
    fixed_lines: bool = False
    """The seller only picks the action, and says that action's fixed line."""
    remembers: bool = True
    """The seller reads the whole call. Otherwise it reads only its rules and the prospect's last line."""
    forgetful_steps: NonNegativeInt = 0
    """For so many steps of GRPO, the seller reads only the last line. One that reads the whole call from the
    start learns the usual order of actions, and stops listening.
    """
    rehearsal_steps: NonNegativeInt = 0
    """For so many steps of GRPO, the prospect moves on whatever the seller does, and only `turn_credit` tells
    right from wrong. A new seller would seldom reach the end of a long call.
    """
    demonstrations: Literal["expert", "random"] = "expert"
    """The actions in the calls that SFT imitates. Random ones teach the format and nothing else."""
    curriculum: bool = True
    """GRPO adds the next level whenever recent success reaches `promote_at`."""
    first_level: int = Field(default=1, ge=1, le=4)
    """The curriculum starts with the levels up to this one."""
    promote_at: float = Field(default=0.5, ge=0, le=1)
    """The success rate at which the curriculum adds the next level."""
    window: PositiveInt = 1
    """The steps over which recent success is averaged."""


class SalesTask(Task):
    metric = "success"
    lower_is_better = ("violations", "turns")
    max_tokens = 64

    def __init__(self, options: SalesOptions, context: Context) -> None:
        self.options = options
        self.levels = sorted(set(options.levels))
        self.seed = context.settings.seed
        self._announced = max(self.levels[0], options.first_level)

    def examples(self, split: Split) -> Sequence[Example]:
        count = getattr(self.options, f"{split}_prospects")
        prospects = generate(split, count, self.levels, self.seed, few=self.options.wordings == "few")
        return [
            Example(
                f"{split}-{index}",
                self.ask(prospect.agenda[0].cue).messages,
                row=prospect.to_row(),
                slices={"level": str(prospect.level), "wordings": "unseen" if prospect.is_unseen else "seen"},
            )
            for index, prospect in enumerate(prospects)
        ]

    def ask(self, text: str) -> Example:
        return Example("typed", [{"role": "system", "content": PROMPT}, {"role": "user", "content": text}])

    def constraint(self, example: Example) -> Regex | Choices:
        return FIXED_MOVES if self.options.fixed_lines else MOVE

    async def play(self, example: Example, chat: Chat) -> None:
        call = Call(Prospect.from_row(example.row))
        rules, remembers = chat.messages[:-1], example.row.get("remembers", self.options.remembers)
        while call.ending is None:
            shown = None if remembers else [*rules, chat.messages[-1]]
            before, call = call, call.after(read_move(await chat.reply(until=is_complete, shown=shown)))
            chat.reward_turn(turn_reward(before, call), state=before.awaited)
            if example.row.get("rehearsal"):
                call = before.after(*scripted([before.awaited]))
            chat.user(call.answer)
        call = played_call(chat.episode)  # a rehearsal went on as if each move had been right
        chat.info.update(
            ending=call.ending, actions=list(map(str, call.actions)), rules=list(call.violations)
        )

    def rewards(self) -> Sequence[Reward]:
        return [per_episode(sales)]

    def demonstration(self, example: Example) -> Demonstration:
        rng = random.Random(derive_seed("sales", example.id, self.seed))
        if self.options.demonstrations == "expert":
            call = expert_call(example)
        else:
            call = shown_call(example, rng.choices(list(Action), k=MAX_TURNS))
        if self.options.remembers and not self.options.forgetful_steps:
            return call
        rules, *said = call.messages
        turn = rng.randrange(0, len(said), 2)
        return Demonstration([rules, *said[turn : turn + 2]])

    def shots(self) -> Sequence[Demonstration]:
        if self.options.demonstrations == "expert":
            return ()
        # Random calls would make a straw man of the rival `prompted`.
        return [expert_call(example) for example in self.examples("train")[: len(self.levels)]]

    def curriculum(
        self, examples: Sequence[Example], history: Sequence[Mapping[str, Any]]
    ) -> Sequence[Example]:
        if len(history) < self.options.forgetful_steps:
            examples = [replace(example, row={**example.row, "remembers": False}) for example in examples]
        if len(history) < self.options.rehearsal_steps:
            examples = [replace(example, row={**example.row, "rehearsal": True}) for example in examples]
        if not self.options.curriculum:
            return examples
        levels = sorted({example.row["level"] for example in examples})
        ahead = [level for level in levels if level >= self.options.first_level] or levels[-1:]
        top = ahead[min(self._promotions(history), len(ahead) - 1)]
        if top > self._announced:
            self._announced = top
            log.info(f"sales: level {top} joins at step {len(history) + 1}")
        # Levels that are mastered give tied groups, so together they get no more than half of the draws.
        newest = [example for example in examples if example.row["level"] == top]
        return newest + [example for example in examples if example.row["level"] < top][: len(newest)]

    def baselines(self, examples: Sequence[Example]) -> Mapping[str, Sequence[float]]:
        prospects = [Prospect.from_row(example.row) for example in examples]
        scripts = {name: scripted(map(Action, actions.split())) for name, actions in DEAF_SELLERS.items()}
        return {name: [replay(p, moves).succeeded for p in prospects] for name, moves in scripts.items()}

    def _promotions(self, history: Sequence[Mapping[str, Any]]) -> int:
        """Derive the curriculum's progress from the history, so that a resumed run is at the same level."""
        window, promotions = self.options.window, 0
        recent: list[float] = []
        for step in history:
            # With the user's own rewards there is no `success` to wait for.
            if "success" in step or "reward" in step:
                recent.append(step.get("success", 1.0))
            if len(recent) >= window and fmean(recent[-window:]) >= self.options.promote_at:
                promotions, recent = promotions + 1, []
        return promotions


def expert_call(example: Example) -> Demonstration:
    return shown_call(example, [step.action for step in Prospect.from_row(example.row).agenda])


def shown_call(example: Example, actions: Iterable[Action]) -> Demonstration:
    call, messages = Call(Prospect.from_row(example.row)), list(example.messages)
    for move in scripted(actions):
        if call.ending is None:
            call = call.after(move)
            messages += [
                {"role": "assistant", "content": str(move)},
                {"role": "user", "content": call.answer},
            ]
    return Demonstration(messages[:-1])


def scripted(actions: Iterable[Action]) -> list[Move]:
    return [Move(action, SELLER[action]) for action in actions]
