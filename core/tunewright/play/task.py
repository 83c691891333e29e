"""The base class of tasks. One definition drives SFT, RL, prompt optimisation and evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tunewright.base.episodes import Demonstration, Episode, Example, Message, Preference, Split
from tunewright.chat.chat import Chat
from tunewright.chat.constraints import Constraint
from tunewright.play.rewards import Reward
from tunewright.play.shape import Shape


class Task(ABC):
    """The base class of tasks. A task defines examples, how one is played, and how it is graded.

    Only `examples` is required. A task works with messages and never sees tokens.
    """

    metric: str = "reward"  # the headline: "reward", or a metric that the rewards report
    lower_is_better: Collection[str] = ()  # the metrics, such as an error, of which less is better
    uses_judge: bool = False  # whether its own rewards ask the judge; if not, --judge takes their place
    slice_metrics: Sequence[str] = ()  # shown for each slice, besides the headline
    max_tokens: int = 256  # for one reply, unless the user says otherwise
    shape: Shape | None = None  # of its answers. It brings its metrics, rivals and tables to an evaluation.

    @abstractmethod
    def examples(self, split: Split) -> Sequence[Example]:
        """Return the examples of a split.

        They must be the same on every call and have unique ids, and no two splits may share a problem.
        """

    async def play(self, example: Example, chat: Chat) -> None:
        """Play one episode. `chat` already holds the example's messages."""
        await chat.reply()

    def ask(self, text: str) -> Example:
        """Turn the text that a person typed for `generate` into an example in the task's usual form."""
        return Example("typed", [{"role": "user", "content": text}])

    def ask_row(self, row: Mapping[str, Any]) -> Example | None:
        """Turn a row that `predict` read, which need have no answer, into an example. May raise BadRow.

        With None, the row is read as in the `dataset` task, and a plain text is passed to `ask`.
        """
        return None

    def reply_value(self, reply: str) -> Any:
        """What a reply means to a program, as `Prediction.value` gives it. With None, its text or JSON."""
        return None

    def constraint(self, example: Example) -> Constraint | None:
        """Which replies are possible: `Choices`, a `JsonSchema` or a `Regex`. By default, any."""
        return None

    def rewrite_request(self, messages: Sequence[Message]) -> Sequence[Message] | None:
        """A request that `serve` received, posed as the task poses its own examples. None leaves it as it is.

        It is called with the options of the adapter's training, and without `prepare`.
        """
        return None

    def rewards(self) -> Sequence[Reward | str]:
        """The rewards to use unless the user names others: objects, or specs such as "exact@0.5"."""
        return ()

    def reward_options(self, name: str) -> Mapping[str, Any]:
        """The options of that reward that fit the task's examples. The user's own take their place."""
        return {}

    def demonstration(self, example: Example) -> Demonstration | None:
        """Return the conversation that SFT should imitate. By default, a text target is the reply."""
        if not isinstance(example.target, str):
            return None
        reply = {"role": "assistant", "content": example.target}
        return Demonstration([*example.messages, reply], example.tools)

    def preference(self, example: Example) -> Preference | None:
        """Return the chosen and rejected replies that DPO should learn from, if the example has them."""
        return None

    def counterexamples(self, split: Split) -> Sequence[Example]:
        """Examples whose demonstration is a reply to avoid, for methods such as KTO. None is evaluated."""
        return ()

    def curriculum(
        self, examples: Sequence[Example], history: Sequence[Mapping[str, Any]]
    ) -> Sequence[Example]:
        """The examples that the next GRPO step may draw from, given the metrics of the steps so far."""
        return examples

    def classify(self, episode: Episode) -> tuple[str, str] | None:
        """The expected and the predicted label, for macro-F1, recall and the confusion matrix."""
        return None

    def fields(self, episode: Episode) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
        """The expected and the predicted fields of a structured reply, for `field_f1`."""
        return None

    def shots(self) -> Sequence[Demonstration]:
        """Worked examples for the rival `prompted`. By default it uses training examples."""
        return ()

    def baselines(self, examples: Sequence[Example]) -> Mapping[str, Sequence[float]]:
        """Return, for each trivial rule, its score on the headline metric for every example."""
        return {}

    def summarize(self, episodes: Sequence[Episode]) -> Mapping[str, float]:
        """Metrics of one model's graded episodes that are not plain means, such as pass@k."""
        return {}

    def unfairness(self, played: Mapping[str, Sequence[Episode]]) -> str | None:
        """Why these models' episodes cannot be compared, if so. No verdict is then given."""
        return None

    async def prepare(self) -> None:
        """Check what playing needs, such as a sandbox or a server. Runs before any weights load."""
        return

    async def close(self) -> None:
        """Release what the task holds."""
        return
