"""The prompt search. GEPA picks which prompt to rewrite and on which examples; this module does the rest.

The rewriter sees training episodes only, the winner is picked on validation examples, and the test
examples play no part.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import RunError, Ungraded
from tunewright.base.options import Options
from tunewright.chat.model import Sampling
from tunewright.evaluate.results import headline
from tunewright.host.job import Job
from tunewright.judging.client import JudgeClient
from tunewright.play.groups import check_ungraded, failures
from tunewright.play.player import Player
from tunewright.prompts.rewriter import rewrite

log = logging.getLogger(__name__)

# Stands for the prompt that the job has already, which may be none, or differ between examples.
ORIGINAL = ""

PART = "system"  # GEPA's candidates are dicts of named texts
REJECTED_SHOWN = 3
FAILURES_IN_A_ROW = 3


class PromptOptions(Options):
    """The options of `optimize-prompt`."""

    budget: PositiveInt = 600
    """The most episodes that the search may play. The final test is not counted."""
    rounds: PositiveInt = 20
    """The most rewrites to ask for."""
    validation_limit: PositiveInt = 50
    """Prompts are compared on one seeded sample of this many validation examples."""
    batch_size: PositiveInt = 8
    """Training examples from which each rewrite is made. It must score higher on them to be validated."""
    temperature: NonNegativeFloat = 0.0
    """The temperature at which the model replies."""
    max_tokens: PositiveInt | None = None
    """The longest reply. By default the task decides."""
    concurrency: PositiveInt = 64
    """Episodes in play at once."""
    max_ungraded: float = Field(default=0.1, ge=0, le=1)
    """Stop when more than this share of the episodes could not be graded."""


class Trials:
    """The episodes of one search, by prompt and example."""

    def __init__(self, job: Job, options: PromptOptions) -> None:
        self.job = job
        self.options = options
        self.sampling = Sampling(options.max_tokens or job.task.max_tokens, options.temperature)
        self.pairwise = job.rewards.is_pairwise
        self._played: dict[tuple[str, int], Episode] = {}  # by identity, as two splits may use the same ids

    @property
    def episodes(self) -> list[Episode]:
        """Every episode played so far."""
        return list(self._played.values())

    def round_cost(self, batch: int, validation: int) -> int:
        """The most episodes in one round: a prompt and its rewrite on a batch, then the validation."""
        return (3 if self.pairwise else 2) * batch + validation

    def play(self, prompt: str, examples: Sequence[Example]) -> list[Episode]:
        """A graded episode of `prompt` for each example. Only those not played before are played now."""
        if self.pairwise and prompt != ORIGINAL:
            self.play(ORIGINAL, examples)
        job = self.job
        system_prompt = prompt or job.settings.system_prompt
        player = Player(job.task, job.context.load_model(), self.sampling, system_prompt=system_prompt)

        def original(example: Example) -> list[Episode] | None:
            return [played] if (played := self._played.get((ORIGINAL, id(example)))) else None

        new = {id(example): example for example in examples if (prompt, id(example)) not in self._played}
        groups = job.play(
            player,
            list(new.values()),
            job.settings.seed,
            concurrency=self.options.concurrency,
            baseline=original,
        )
        self._played |= {(prompt, key): episode for key, [episode] in zip(new, groups, strict=True)}
        causes, remedy = failures(self.episodes), "Fix that and search again."
        check_ungraded(causes, len(self._played), self.options.max_ungraded, "episodes of the search", remedy)
        return [self._played[prompt, id(example)] for example in examples]


def mean(episodes: Sequence[Episode], metric: str = "reward") -> float | None:
    """The mean of a metric over the graded episodes, or None if there are none."""
    values = [value for episode in episodes if (value := headline(episode, metric)) is not None]
    return fmean(values) if values else None


def gain(before: Sequence[Episode], after: Sequence[Episode], metric: str = "reward") -> float:
    """The mean difference on the examples that were graded both times, or 0 if there are none."""
    pairs = [(headline(a, metric), headline(b, metric)) for a, b in zip(before, after, strict=True)]
    differences = [b - a for a, b in pairs if a is not None and b is not None]
    return round(fmean(differences), 9) if differences else 0.0


@dataclass
class Round:
    """The record of one rewrite. It is `validated` only if it first scored higher on its training batch."""

    number: int
    parent: int  # the round whose prompt was rewritten; 0 is the original
    outcome: Literal["failed", "repeated", "no gain", "validated"] = "failed"
    prompt: str | None = None
    error: str | None = None
    batch_gain: float | None = None
    validation: dict[str, float | None] | None = None


class Search:
    """One search and its history. GEPA uses it as its adapter and its acceptance criterion."""

    def __init__(
        self,
        trials: Trials,
        judge: JudgeClient,
        original: str | None,
        validation: Sequence[Example],
        on_change: Callable[["Search"], None],
    ) -> None:
        self.trials = trials
        self.options = trials.options
        self.judge = judge
        self.original = original
        self.validation = validation
        self.on_change = on_change
        self.rounds: list[Round] = []
        self.baseline = trials.play(ORIGINAL, validation)
        metric = trials.job.task.metric
        rises = metric not in trials.job.task.lower_is_better  # the search looks for the highest
        self.metric = metric if rises and mean(self.baseline, metric) is not None else "reward"
        self._validated: dict[str, list[Episode]] = {}
        self._batch: list[Example] = []
        self._fatal: Exception | None = None

    def run(self, train: Sequence[Example]) -> None:
        """Rewrite prompts until the rounds or the budget are used up."""
        import gepa

        log.info(f"The original prompt: {self._describe(self.baseline)}")
        size = min(self.options.batch_size, len(train))
        last_start = self.options.budget - self.trials.round_cost(size, len(self.validation))

        def should_stop(state: Any) -> bool:
            self.on_change(self)
            if self._fatal is not None:
                raise self._fatal
            # Batches with nothing to learn from ask for no rewrite, and are free once they repeat.
            stalled = state.i > self.options.budget
            return (
                len(self.rounds) >= self.options.rounds or len(self.trials.episodes) > last_start or stalled
            )

        gepa.optimize(
            {PART: ORIGINAL},
            list(train),
            list(self.validation),
            adapter=self,
            acceptance_criterion=self,
            stop_callbacks=should_stop,
            reflection_minibatch_size=size,
            skip_perfect_score=False,
            track_best_outputs=False,
            logger=SimpleNamespace(log=log.debug),
            seed=self.trials.job.settings.seed,
        )
        if self.rounds and all(entry.outcome == "failed" for entry in self.rounds):
            raise self._no_rewrites()

    def best(self) -> Round | None:
        """The round that gained most in the headline metric, then in reward. None if none gained."""
        best, most = None, (0.0, 0.0)
        for entry in self.rounds:
            if entry.validation is not None and entry.prompt is not None:
                episodes = self._validated[entry.prompt]
                gains = gain(self.baseline, episodes, self.metric), gain(self.baseline, episodes)
                ungraded = sum(episode.value is None for episode in episodes) / len(episodes)
                if gains > most and ungraded <= self.options.max_ungraded + 1e-9:
                    best, most = entry, gains
        return best

    def scores(self, episodes: Sequence[Episode]) -> dict[str, float | None]:
        """The episodes' mean headline metric and reward, and how many were graded."""
        graded = sum(episode.value is not None for episode in episodes)
        return {self.metric: mean(episodes, self.metric), "reward": mean(episodes), "graded": graded}

    def evaluate(
        self, batch: list[Example], candidate: Mapping[str, str], capture_traces: bool = False
    ) -> Any:
        """For GEPA: play a prompt on a batch of examples."""
        from gepa import EvaluationBatch

        episodes = self.trials.play(candidate[PART], batch)
        self._batch = batch
        # NaN beats nothing and loses to nothing, so an ungraded episode moves no prompt onto the front.
        values = [math.nan if episode.value is None else episode.value for episode in episodes]
        return EvaluationBatch(episodes, values, episodes)

    def make_reflective_dataset(self, _candidate: Any, played: Any, _parts: Any) -> dict[str, Any]:
        """For GEPA: the graded episodes from which a rewrite is made."""
        return {PART: [{"episode": episode} for episode in played.outputs if episode.value is not None]}

    def propose_new_texts(
        self, candidate: Mapping[str, str], dataset: Mapping[str, Any], _parts: Any
    ) -> dict[str, str]:
        """For GEPA: ask the judge for a rewrite. The result is empty if there is none to try."""
        episodes = [record["episode"] for record in dataset[PART]]
        if not self._can_teach(episodes):
            return {}
        try:
            prompt = self._rewrite(candidate[PART], episodes)
        except Exception as error:
            # GEPA would log it and ask again, which is wrong for a bad key or a spent cap.
            self._fatal, prompt = error, None
        return {PART: prompt} if prompt else {}

    def should_accept(self, proposal: Any, _state: Any) -> bool:
        """For GEPA: whether a rewrite beat its parent on the batch. If so, it is validated."""
        entry, prompt = self.rounds[-1], proposal.candidate[PART]
        parent = self.rounds[entry.parent - 1].prompt if entry.parent else None
        before, after = (self.trials.play(text, self._batch) for text in (parent or ORIGINAL, prompt))
        entry.batch_gain = gain(before, after)
        if entry.batch_gain <= 0:
            log.info(f"Rewrite {entry.number}: no gain on its batch")
            return False
        episodes = self._validated[prompt] = self.trials.play(prompt, self.validation)
        entry.outcome, entry.validation = "validated", self.scores(episodes)
        log.info(f"Rewrite {entry.number}: {self._describe(episodes)}")
        return True

    def _rewrite(self, parent: str, episodes: Sequence[Episode]) -> str | None:
        validated = {entry.prompt: entry.number for entry in self.rounds if entry.validation is not None}
        rejected = [entry.prompt for entry in self.rounds if entry.outcome == "no gain" and entry.prompt]
        entry = Round(len(self.rounds) + 1, validated.get(parent, 0))
        self.rounds.append(entry)
        asking = rewrite(self.judge, parent or self.original, episodes, rejected[-REJECTED_SHOWN:])
        try:
            entry.prompt = self.trials.job.context.wait(asking)
        except Ungraded as error:
            entry.error = str(error)
            log.warning(f"Rewrite {entry.number} failed: {error}.")
            if [last.outcome for last in self.rounds[-FAILURES_IN_A_ROW:]] == ["failed"] * FAILURES_IN_A_ROW:
                raise self._no_rewrites() from None
            return None
        if entry.prompt == (self.original or "").strip() or entry.prompt in validated:
            entry.outcome = "repeated"
            log.info(f"Rewrite {entry.number}: the same as an earlier prompt")
            return None
        entry.outcome = "no gain"
        return entry.prompt

    def _can_teach(self, episodes: Sequence[Episode]) -> bool:
        """False for a batch that has the top reward throughout, while other episodes fall short of it."""
        seen = {episode.value for episode in self.trials.episodes if episode.value is not None}
        return bool(episodes) and (len(seen) == 1 or any(e.value != max(seen) for e in episodes))

    def _no_rewrites(self) -> RunError:
        return RunError(
            f"The judge writes no usable prompt: {self.rounds[-1].error}. Fix that, or pick another judge."
        )

    def _describe(self, episodes: Sequence[Episode]) -> str:
        value = mean(episodes, self.metric)
        figure = "ungraded" if value is None else f"{self.metric} {value:.3f}"
        return f"{figure} on {len(episodes)} validation examples"
