"""One episode's conversation, as a task sees it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from tunewright.base.episodes import Episode, Message
from tunewright.base.errors import InputError
from tunewright.base.seeds import derive_seed
from tunewright.chat.constraints import Constraint
from tunewright.chat.model import ChatModel, ChatRequest, Completion, ContextFull, Sampling
from tunewright.chat.openai import calls_of, normalize
from tunewright.chat.tools import Tool

# Why `use_tools` returned: a reply without a call, the task's `done`, or the cap that was reached.
Ending = Literal["answered", "done", "turns", "calls", "tokens"]
SYSTEM_ROLES = ("system", "developer")


def with_system_prompt(messages: Sequence[Message], prompt: str | None, alone: bool = False) -> list[Message]:
    """Return a copy of `messages` with `prompt` as the system prompt. None keeps their own.

    With `alone`, every system message of theirs is dropped, so that None leaves them with none.
    """
    if alone:
        messages = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    if prompt is None:
        return list(messages)
    rest = messages[1:] if messages and messages[0]["role"] in SYSTEM_ROLES else messages
    return [{"role": "system", "content": prompt}, *rest]


def system_texts(messages: Sequence[Message]) -> list[str]:
    """The text of each system message."""
    return [normalize(message)["content"] for message in messages if message["role"] in SYSTEM_ROLES]


class Chat:
    """The conversation of one episode. A task's `play` method talks to the model through it."""

    def __init__(
        self, episode: Episode, model: ChatModel, sampling: Sampling, seed: int, adapter: str | None = None
    ) -> None:
        self.episode = episode
        self.model = model
        self.sampling = sampling
        self.seed = seed
        self.adapter = adapter
        self.constraint: Constraint | None = None  # the task's, for each reply that names no other
        self.unread_is_empty = False  # whether a first prompt that is too long gets an empty reply
        self.tokens = 0  # written by the model so far
        self._cut_short = False  # whether the last reply ran into its limit

    @property
    def messages(self) -> list[Message]:
        """The conversation so far, as OpenAI-style messages."""
        return self.episode.messages

    @property
    def info(self) -> dict[str, Any]:
        """Notes for the rewards, saved with the episode."""
        return self.episode.info

    def user(self, text: str) -> None:
        """Add a user message to the conversation."""
        self.messages.append({"role": "user", "content": text})

    async def reply(
        self,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        until: Callable[[str], object] | None = None,
        constraint: Constraint | None = None,
        shown: Sequence[Message] | None = None,
    ) -> str:
        """Let the model speak once, and return its text.

        The reply ends early once it holds a `stop` text, or `until(text)` is true. Remote models ignore
        `until`, so read their replies in a way that allows for more text.

        `constraint` is this turn's, in place of the example's. The user can replace or drop either.
        `shown` is what the model reads, in place of the whole conversation, which the episode still keeps.
        """
        episode = self.episode
        limit = min(max_tokens or self.sampling.max_tokens, self.sampling.max_tokens)
        chosen = self.sampling.constraint
        request = ChatRequest(
            list(self.messages if shown is None else shown),
            replace(self.sampling, max_tokens=limit),
            derive_seed(self.seed, len(self.messages)),
            self.adapter,
            episode.example.tools,
            episode.turns[-1] if episode.turns else None,
            [stop] if isinstance(stop, str) else stop,
            until,
            (constraint or self.constraint) if chosen == "auto" else chosen,
        )
        try:
            completion = await self.model.complete(request)
        except ContextFull as error:
            if self.tokens or not self.unread_is_empty:
                raise
            episode.info["unread"] = str(error)
            completion = Completion({"role": "assistant", "content": ""}, "length", tokens=0)
        self.messages.append(completion.message)
        self.tokens += completion.length
        self._cut_short = completion.finish == "length"
        episode.truncated |= self._cut_short
        if completion.turn is not None:
            episode.turns.append(completion.turn)
        return str(completion.message.get("content") or "")

    def reward_turn(self, reward: float, state: Hashable = None) -> None:
        """Pay for the last reply alone, for GRPO's option `turn_credit`. The episode's score does not change.

        The reward is compared with those of the step's other turns in the same `state`, which must not depend
        on the reply. Without a state, those are the turns with the same prompt.
        """
        if not math.isfinite(reward):
            raise ValueError(f"a turn's reward must be finite, not {reward}")
        if turns := self.episode.turns:
            turns[-1] = replace(turns[-1], reward=float(reward), state=state)

    async def use_tools(
        self,
        functions: Sequence[Callable[..., Any]],
        *,
        max_turns: int = 8,
        max_calls: int = 8,
        max_tokens: int | None = None,
        max_total_tokens: int | None = None,
        stop: Sequence[str] = (),
        done: Callable[[], object] | None = None,
    ) -> Ending:
        """Let the model reply and run its calls, until it makes none, `done()` is true or a cap is reached.

        `max_tokens` caps each reply, and `max_total_tokens` all that the model writes in the episode.
        """
        tools = {tool.name: tool for tool in map(Tool, functions)}
        if len(tools) < len(functions):
            raise InputError("Two tools have the same name. Rename one of the functions.")
        if not self.episode.example.tools:
            self.episode.example = replace(self.episode.example, tools=[t.schema for t in tools.values()])
        calls_left = max_calls
        for turn in range(max_turns):
            limit = min(max_tokens or self.sampling.max_tokens, self.sampling.max_tokens)
            if max_total_tokens is not None:
                limit = min(limit, max_total_tokens - self.tokens)
            if not await self._reply_within(limit, stop, first=turn == 0):
                return "tokens"
            try:
                message = normalize(self.messages[-1])
            except InputError:
                # A server can pass on arguments that are not JSON: the model's mistake, not the user's.
                return "answered"
            if "tool_calls" not in message:
                return "tokens" if self._cut_short else "answered"
            calls_left = await self._run_calls(message, tools, calls_left)
            if done is not None and done():
                return "done"
            if calls_left < 0:
                return "calls"
        return "turns"

    async def _reply_within(self, limit: int, stop: Sequence[str], first: bool) -> bool:
        """Let the model reply, or return False if there is no room left.

        A context that the model's own turns have filled is not an outage.
        """
        try:
            if limit > 0:
                await self.reply(max_tokens=limit, stop=stop)
                return True
        except ContextFull:
            if first:
                raise
        self.episode.truncated = True
        return False

    async def _run_calls(self, message: Message, tools: Mapping[str, Tool], calls_left: int) -> int:
        """Answer every call, in order, and return how many are left: below zero if one was refused."""
        for entry, (name, arguments) in zip(message["tool_calls"], calls_of(message), strict=True):
            calls_left -= 1
            if calls_left < 0:
                result = "Error: no tool calls are left."
            elif name in tools:
                result = await tools[name](arguments)
            else:
                result = f"Error: there is no tool '{name}'. The tools are: {', '.join(tools)}."
            self.messages.append(
                {"role": "tool", "tool_call_id": entry["id"], "name": name, "content": result}
            )
        return calls_left
