"""Playing system prompts on examples. Each prompt plays an example once, with a fixed seed."""

from collections.abc import Sequence
from statistics import fmean

from tunewright.base.episodes import Episode, Example
from tunewright.chat.model import Sampling
from tunewright.evaluate.scoring import headline
from tunewright.host.job import Job
from tunewright.play.groups import check_ungraded, failures
from tunewright.play.player import Player
from tunewright.prompts.options import PromptOptions

# Stands for the prompt that the job has already, which may be none, or differ between examples.
ORIGINAL = ""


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
