"""One reply, from the batch's tokens to OpenAI's choices."""

import math
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from tunewright import Example, InputError, Message, tool_call
from tunewright.base.text import split_thought
from tunewright.chat.constraints import Constraint
from tunewright.chat.model import Sampling
from tunewright.chat.thoughts import may_open_thought, tagged_thought
from tunewright.compute.policy import Event, Request
from tunewright.tuned.calibration import accepts
from tunewright.tuned.model import Prediction, TunedModel
from tunewright_publish.serve.body import ChatBody
from tunewright_publish.serve.structure import Structure

BROKEN = "\ufffd"  # what half of a character decodes to
CALL_OPENING = re.compile(r"[<{\[]|\Z")
LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChoiceSampler:
    """Samples one of a chat completion's choices, and gives it as deltas."""

    def __init__(
        self,
        index: int,
        model: TunedModel,
        request: Request,
        prompt: str,
        body: ChatBody,
        structure: Structure,
        constraint: Constraint | None,
        threshold: float | None,
    ) -> None:
        self.index = index
        self.model = model
        self.structure, self.constraint = structure, constraint
        self.threshold = threshold
        self.guides = model.guides
        self.template = self.guides.template
        self.prompt = prompt
        self.request = request
        self.body = body
        self.length = 0  # in tokens, the one that ends the turn included
        self._events: list[Event] = []
        self._finish = "stop"
        self._logprob = 0.0

    async def deltas(self, live: bool) -> AsyncGenerator[dict[str, Any], None]:
        """The choice in pieces, of which the last has the verdict. If `live`, text comes as it is written."""
        sent = reported = 0

        def piece(delta: Message, finish: str | None = None) -> dict[str, Any]:
            nonlocal reported
            logprobs, reported = self._logprobs(reported), len(self._events)
            return {"index": self.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

        yield piece({"role": "assistant", "content": ""}) | {"logprobs": None}
        async with aclosing(self._sample()) as steps:
            async for _ in steps:
                if live and (new := self._settled_text()[sent:]):
                    if not sent and (thought := self._thought_and_answer()[0]):
                        yield piece({"reasoning_content": thought})
                    sent += len(new)
                    yield piece({"content": new})
        message, finish = self._outcome()
        for delta in last_deltas(message, sent):
            yield piece(delta)
        confidence = math.exp(self._logprob)
        accepted = accepts(self.threshold, confidence, self._finish == "stop")
        yield piece({}, finish) | {"confidence": confidence, "accepted": accepted}

    async def _sample(self) -> AsyncGenerator[None, None]:
        async with aclosing(self.model.stream(self.request, self.constraint)) as stream:
            async for event in stream:
                self.length += 1
                self._logprob += event.logprob
                if event.token not in self.template.stop_tokens:
                    self._events.append(event)
                if self.body.stops and self._text()[1]:
                    return
                self._finish = event.finish or self._finish
                yield

    def _text(self) -> tuple[str, bool]:
        """The reply up to its first stop text, and whether it has one."""
        text = self.template.decode([event.token for event in self._events])
        if self.constraint:
            opening = self.guides.opening
            text = "" if opening.startswith(text) else text.removeprefix(opening)
        else:
            text = tagged_thought(text, self.prompt)
        end = min((text.index(stop) for stop in self.body.stops if stop in text), default=None)
        return text[:end], end is not None

    def _thought_and_answer(self) -> tuple[str, str]:
        text = self._text()[0]
        if self.constraint or not text.lstrip().startswith("<think>"):
            return "", text
        thought, closed, answer = text.partition("</think>")  # the first, so that a stream can settle
        return split_thought(thought + closed)[0], answer.lstrip()

    def _settled_text(self) -> str:
        """The start of the reply that no later token can turn into a stop text, a call or another letter."""
        text = self._thought_and_answer()[1].rstrip(BROKEN)
        if self.structure.forced or may_open_thought(text):
            return ""
        starts = (stop[:size] for stop in self.body.stops for size in range(1, len(stop)))
        text = text[: len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)]
        if not self.structure.tools:
            return text
        # The text beside a call is stripped, so white space at either end waits too.
        return "" if text[:1].isspace() else CALL_OPENING.split(text, maxsplit=1)[0].rstrip()

    def _outcome(self) -> tuple[Message, str]:
        (thought, text), seed = self._thought_and_answer(), self.request.seed
        if not self.structure.forced:
            message = self.template.parse_reply(text, self.structure.tools, seed)
        elif call := self.structure.read_call(text):
            message = {"content": None, "tool_calls": [tool_call(*call, f"call_{seed:016x}")]}
        else:
            message = {"content": text}
        if thought:
            message["reasoning_content"] = thought
        if "tool_calls" not in message:
            return message, self._finish
        if self.body.parallel_tool_calls is False:
            del message["tool_calls"][1:]
        return message, "length" if self._finish == "length" else "tool_calls"

    def _logprobs(self, start: int) -> dict[str, Any] | None:
        if not self.body.logprobs:
            return None
        content = [
            self._token(event.token, event.logprob)
            | {"top_logprobs": [self._token(*top) for top in event.top or self._only(event)]}
            for event in self._events[start:]
        ]
        return {"content": content, "refusal": None}

    def _only(self, event: Event) -> list[tuple[int, float]]:
        """A token that the constraint forced has no rival."""
        return [(event.token, event.logprob)] if self.body.top_logprobs else []

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        # Some tokenizers drop the space before a token that is decoded alone.
        anchor = [self.template.end_of_turn]
        text = self.template.decode([*anchor, token]).removeprefix(self.template.decode(anchor))
        encoded = None if BROKEN in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": encoded}


@dataclass
class WholeChoice:
    """A choice that comes in one piece: an encoder's answer, or a label with the probability of each."""

    index: int
    model: TunedModel
    example: Example
    sampling: Sampling
    body: ChatBody
    constraint: Constraint | None
    prediction: Prediction | None = None
    length = 1

    async def deltas(self, live: bool) -> AsyncGenerator[dict[str, Any], None]:
        """As `ChoiceSampler.deltas`."""
        has_new_tools = self.example.tools and self.model.threshold_for(self.example, self.constraint) is None
        if has_new_tools or self.constraint != self.model.constraint_for(self.example):
            raise InputError(
                "An encoder gives only its own kind of answer. Leave out the tools and the format."
            )
        self.prediction = found = await self.model.reply(self.example, self.sampling, self.constraint)
        text = found.text or ""
        for stop in self.body.stops:
            text = text.partition(stop)[0]
        verdict = {"confidence": found.confidence, "accepted": None if self.body.stops else found.accepted}
        piece = {"index": self.index, "logprobs": None, "finish_reason": None, **verdict}
        yield piece | {"delta": {"role": "assistant", "content": ""}}
        yield piece | {"delta": {"content": text}, "logprobs": self._logprobs(found)}
        yield piece | {"delta": {}, "finish_reason": "length" if found.error else "stop"}

    def _logprobs(self, found: Prediction) -> dict[str, Any] | None:
        """The whole answer counts as one token, and the other labels as its rivals."""
        if not self.body.logprobs:
            return None
        tokens = [
            {
                "token": text,
                "logprob": math.log(share) if share else LOWEST_LOGPROB,
                "bytes": [*text.encode()],
            }
            for text, share in (found.probabilities or {found.text or "": found.confidence or 0}).items()
        ]
        return {
            "content": [tokens[0] | {"top_logprobs": tokens[: self.body.top_logprobs or 0]}],
            "refusal": None,
        }


def last_deltas(message: Message, sent: int = 0) -> Iterator[Message]:
    """What is left of a finished message once `sent` characters of its text have been streamed."""
    for key in ("reasoning_content", "refusal"):
        if not sent and message.get(key):
            yield {key: message[key]}
    if rest := (message.get("content") or "")[sent:]:
        yield {"content": rest}
    for index, call in enumerate(message.get("tool_calls") or ()):
        yield {"tool_calls": [{"index": index, **call}]}
