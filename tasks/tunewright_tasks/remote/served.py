"""Any task as an OpenEnv environment. The task plays as it always does, with the client as its model."""

import asyncio
from collections.abc import Sequence
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tunewright import Episode, InputError, Job, Message, Split
from tunewright.base.access import Listener
from tunewright.chat.model import ChatRequest, Completion, Sampling
from tunewright.play.player import Player
from tunewright_tasks.remote.environment import SPLITS


class TextAction(Action):  # type: ignore[misc]
    text: str = Field(description="The model's reply.")


class TextObservation(Observation):  # type: ignore[misc]
    text: str = Field(default="", description="What is said to the model.")
    system_prompt: str | None = Field(default=None, description="The task's rules, after a reset.")


class Client:
    """A ChatModel whose replies arrive as steps."""

    name = "client"

    def __init__(self) -> None:
        self.requests: asyncio.Queue[ChatRequest | None] = asyncio.Queue()  # None ends the episode
        self.replies: asyncio.Queue[str] = asyncio.Queue()

    def add_adapter(self, name: str, source: str) -> None:
        raise InputError("A served task has no model to adapt.")

    async def complete(self, request: ChatRequest) -> Completion:
        if request.tools:
            raise InputError("This task uses tools, and only text can be served. Pick a task such as sales.")
        self.requests.put_nowait(request)
        text = await self.replies.get()
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        return Completion({"role": "assistant", "content": text[: min(ends, default=None)]}, "stop")


class TaskEnvironment(Environment):  # type: ignore[misc]
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self._state = State()
        self._client = Client()
        self._playing: asyncio.Task[Episode] | None = None

    async def reset_async(
        self, seed: int | None = None, episode_id: str | None = None, split: Split | None = None, **_: Any
    ) -> TextObservation:
        """The seed is the example's number in `split`. Without one, it names both, as our client's does."""
        number = seed or 0
        if split is None:
            number, side = divmod(number, len(SPLITS))
            split = SPLITS[side]
        if split not in SPLITS:
            raise ValueError(f"split must be one of {', '.join(SPLITS)}")
        examples = self.job.examples(split)
        example = examples[number % len(examples)]
        self.close()
        self._state = State(episode_id=episode_id or example.id)
        self._client = client = Client()
        self._playing = asyncio.create_task(self._play(example, client))
        self._playing.add_done_callback(lambda _: client.requests.put_nowait(None))
        return await self._observe()

    async def step_async(self, action: TextAction, **_: Any) -> TextObservation:
        if self._playing is None:
            raise ValueError("no episode is running; reset first, on the same WebSocket")
        self._state.step_count += 1
        self._client.replies.put_nowait(action.text)
        return await self._observe()

    def reset(self, *_: Any, **__: Any) -> TextObservation:
        raise NotImplementedError("use reset_async")

    def step(self, *_: Any, **__: Any) -> TextObservation:
        raise NotImplementedError("use step_async")

    @property
    def state(self) -> Any:
        return self._state

    def get_metadata(self) -> Any:
        summary = self.job.context.plugin("task", self.job.name).summary
        return EnvironmentMetadata(name=self.job.name, description=summary)

    def close(self) -> None:
        """End the episode. The server calls this from another thread."""
        playing, self._playing = self._playing, None
        if playing is not None and not playing.done():
            playing.get_loop().call_soon_threadsafe(playing.cancel)

    async def _play(self, example: Any, client: Client) -> Episode:
        job = self.job
        player = Player(job.task, client, Sampling(job.task.max_tokens), None, job.settings.system_prompt)
        episode = await player.play(example, job.settings.seed)
        await job.rewards.grade([episode])
        return episode

    async def _observe(self) -> TextObservation:
        if request := await self._client.requests.get():
            if self._state.step_count:
                return TextObservation(text=_since_last_reply(request.messages))
            return _opening(request.messages)
        playing, self._playing = self._playing, None
        assert playing is not None
        episode = playing.result()
        assert episode.score is not None
        if episode.score.error is not None:
            raise RuntimeError(episode.score.error)
        notes = {"metrics": dict(episode.score.metrics), "feedback": episode.score.feedback}
        text = _since_last_reply(episode.messages)
        return TextObservation(text=text, reward=episode.value, done=True, metadata=notes)


def _opening(messages: Sequence[Message]) -> TextObservation:
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    rest = [message for message in messages if message["role"] != "system"]
    lines = [f"{m['role']}: {m['content']}" if len(rest) > 1 else m["content"] for m in rest]
    return TextObservation(text="\n\n".join(lines), system_prompt=system or None)


def _since_last_reply(messages: Sequence[Message]) -> str:
    last = max((index for index, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    return "\n\n".join(m["content"] for m in messages[last + 1 :] if m["role"] != "system")


async def check_servable(job: Job) -> None:
    environment = TaskEnvironment(job)
    await environment.reset_async()
    environment.close()


def build_app(job: Job, sessions: int) -> Any:
    return create_fastapi_app(
        lambda: TaskEnvironment(job), TextAction, TextObservation, sessions, env_name=job.name
    )


def guarded(app: ASGIApp, listener: Listener) -> ASGIApp:
    """The app, for the requests and WebSockets that the listener lets in."""

    async def admit(scope: Scope, receive: Receive, send: Send) -> None:
        answer, headers = app, Headers(raw=scope.get("headers", []))
        if cause := listener.foreign(headers):
            answer = JSONResponse({"detail": cause}, 403)
        elif not listener.has_key(headers) and scope.get("path", "/health") != "/health":
            answer = JSONResponse({"detail": "Send the server's key as `Authorization: Bearer KEY`."}, 401)
        if answer is not app and scope["type"] == "websocket":
            answer = WebSocketClose()
        await answer(scope, receive, send)

    return admit
