"""One adapter, answering examples as it was trained to, with its confidence."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunewright.adapters.store import load_adapter
from tunewright.base.episodes import Example, Message
from tunewright.base.errors import InputError, TunewrightError, Ungraded
from tunewright.base.process import map_bounded
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.constraints import Choices, Constraint
from tunewright.chat.model import ChatRequest, Sampling
from tunewright.host.context import Context
from tunewright.host.interface import apply_interface, obeyed, opening_prompt, recorded_interface
from tunewright.host.job import Job
from tunewright.play.json_values import read_json
from tunewright.play.task import Task
from tunewright.tuned.calibration import valid_threshold

log = logging.getLogger(__name__)

NAME = "tuned"
CONCURRENCY = 64
MAX_TOKENS = 512


@dataclass(frozen=True)
class Prediction:
    """An adapter's answer to one input."""

    text: str | None
    """The reply, or None if there is none."""
    value: Any = None
    """What the reply means: the label, the parsed JSON, the tool calls, or else the text."""
    confidence: float | None = None
    """The probability of the reply under the adapter's constraint."""
    accepted: bool | None = None
    """Whether the reply can be relied on, by the adapter's threshold. None before `calibrate`."""
    error: str | None = None
    """Why there is no reply, or no whole one."""
    message: Message | None = None
    """The reply as a chat message."""


class Answerer:
    """Answers with one adapter. It checks the adapter at once, and loads the weights in `load`."""

    def __init__(self, context: Context, source: str, max_tokens: int | None = None) -> None:
        settings = context.settings
        if not context.backend().local:
            raise InputError("This backend gives no confidence. Use --backend torch or mlx.")
        context.check_adapter(source)
        self.context, self.source = context, source
        self.adapter = load_adapter(source)
        self.task = _trained_task(context)
        self.sampling = Sampling(max_tokens or MAX_TOKENS)
        self.threshold: float | None = None
        interface = apply_interface(self.adapter, settings)
        self.is_as_trained = (
            interface == recorded_interface(self.adapter) and not settings.template_overrides()
        )
        self.system_prompt = interface.system_prompt
        # What `serve` does too, so that one threshold holds for both: only a recorded constraint counts.
        constraint = obeyed(interface.constraint, context)
        self.constraint: Constraint | None = None if constraint == "auto" else constraint
        trained = self.adapter.record.settings
        self._replaces_prompts = bool(settings.system_prompt or trained.get("system_prompt"))

    def load(self) -> None:
        self.model = self.context.load_model()
        self.model.add_adapter(NAME, self.source)

    def use_threshold(self) -> None:
        """Say of each answer from now on whether it is accepted. Call it after `load`."""
        if self.is_as_trained:
            self.threshold = valid_threshold(self.adapter, self.context, self.source)
        elif self.adapter.record.calibration:
            log.warning(
                "The threshold holds only for the adapter's own prompt and constraint, so it is not used."
            )

    def ask(self, text: str) -> Example:
        """A text as the adapter's task poses it."""
        return self.task.ask(text) if self.task else Example("typed", [{"role": "user", "content": text}])

    def messages(self, example: Example) -> list[Message]:
        keeps_own = opening_prompt(example) is not None and not self._replaces_prompts
        return with_system_prompt(example.messages, None if keeps_own else self.system_prompt)

    def answer(self, examples: Sequence[Example]) -> list[Prediction]:
        return self.context.wait(map_bounded(self._answer, examples, CONCURRENCY))

    def failure(self, error: str) -> Prediction:
        return Prediction(None, accepted=None if self.threshold is None else False, error=error)

    async def _answer(self, example: Example) -> Prediction:
        constraint = None if example.tools else self.constraint  # it would leave no way to call a tool
        request = ChatRequest(
            self.messages(example), self.sampling, 0, NAME, example.tools, constraint=constraint
        )
        try:
            reply = await self.model.complete(request)
        except (Ungraded, InputError) as error:
            return self.failure(str(error))
        text, whole = str(reply.message.get("content") or ""), reply.finish == "stop"
        accepted = None if self.threshold is None else whole and (reply.confidence or 0) >= self.threshold
        cut = None if whole else f"the reply was cut off after {reply.length} tokens; raise --max-tokens"
        value = reply.message.get("tool_calls") or self._value(text)
        return Prediction(text, value, reply.confidence, accepted, cut, reply.message)

    def _value(self, text: str) -> Any:
        if self.task and (value := self.task.reply_value(text)) is not None:
            return value
        with suppress(ValueError):
            if not isinstance(self.constraint, Choices) and isinstance(value := read_json(text), dict | list):
                return value
        return text


def _trained_task(context: Context) -> Task | None:
    if context.settings.task is None:
        return None
    try:
        return Job(context).task
    except TunewrightError as error:
        log.warning(f"Texts reach the adapter as they are, since its task did not load: {error}")
        return None
