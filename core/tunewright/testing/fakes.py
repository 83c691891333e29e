"""Stand-ins for a model and a task."""

from collections.abc import Callable, Sequence

from tunewright.base.episodes import Example, Message, Score, Split
from tunewright.chat.model import ChatRequest, Completion
from tunewright.host.plugin import Plugin
from tunewright.host.registry import Registry
from tunewright.play.function_reward import per_episode
from tunewright.play.rewards import Reward
from tunewright.play.task import Task


class ScriptedModel:
    """A ChatModel that answers with `script(request)`: a text or a whole message."""

    def __init__(self, script: Callable[[ChatRequest], str | Message], name: str = "scripted") -> None:
        self.name = name
        self.script = script
        self.adapters: dict[str, str] = {}
        self.requests: list[ChatRequest] = []

    def add_adapter(self, name: str, source: str) -> None:
        """Note the adapter in `adapters`, without loading it."""
        self.adapters[name] = source

    async def complete(self, request: ChatRequest) -> Completion:
        """Note the request in `requests`, and answer it with the script."""
        self.requests.append(request)
        said = self.script(request)
        return Completion({"role": "assistant", "content": said} if isinstance(said, str) else said, "stop")


class EchoTask(Task):
    """A toy task for tests, in which the model must repeat the prompt's last letter.

    Its reward also pays a little for any letters, so that a random model gets a learning signal.
    """

    metric = "accuracy"
    max_tokens = 4

    def examples(self, split: Split) -> Sequence[Example]:
        numbers = {"train": range(100, 164), "validation": range(200, 216), "test": range(300, 340)}[split]
        return [
            Example(str(n), [{"role": "user", "content": f"{n} {'ab'[n % 2]}"}], "ab"[n % 2]) for n in numbers
        ]

    def rewards(self) -> Sequence[Reward]:
        def echo(completion: str, target: str) -> Score:
            letters = sum("a" <= character <= "z" for character in completion) / max(len(completion), 1)
            return Score(letters + (completion == target), {"accuracy": completion == target})

        return [per_episode(echo)]


def echo_registry() -> Registry:
    """Return a registry with the installed plugins and `EchoTask`, under the name `echo`."""
    registry = Registry.discover()
    registry.add("task", Plugin("echo", lambda options, context: EchoTask()))
    return registry
