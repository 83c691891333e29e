"""Playing a task's examples with one model."""

from dataclasses import dataclass

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import Ungraded
from tunewright.base.process import map_bounded
from tunewright.base.seeds import derive_seed
from tunewright.chat.chat import Chat, with_system_prompt
from tunewright.chat.model import ChatModel, Sampling
from tunewright.play.task import Task


@dataclass(frozen=True)
class Player:
    """Plays a task's examples with one model, adapter, system prompt and way of sampling."""

    task: Task
    model: ChatModel
    sampling: Sampling
    adapter: str | None = None
    system_prompt: str | None = None
    fixed_prompt: bool = False  # whether the examples' own system messages are dropped
    unread_is_wrong: bool = False  # grade a prompt that is too long for the model as an empty reply

    async def play(self, example: Example, seed: int, sample: int = 0) -> Episode:
        """Play one example and return the episode, not yet graded.

        The result depends on the seed, the example and `sample`, and not on what else is being played.
        """
        messages = with_system_prompt(example.messages, self.system_prompt, self.fixed_prompt)
        episode = Episode(example, messages, sample)
        chat = Chat(episode, self.model, self.sampling, derive_seed(seed, example.id, sample), self.adapter)
        chat.unread_is_empty = self.unread_is_wrong
        if self.sampling.constraint == "auto":
            chat.constraint = self.task.constraint(example)
        try:
            await self.task.play(example, chat)
        except Ungraded as error:
            episode.error = str(error)
        return episode

    async def play_group(self, example: Example, seed: int, size: int) -> list[Episode]:
        """Play one example `size` times, concurrently."""
        return await map_bounded(lambda sample: self.play(example, seed, sample), range(size), size)
