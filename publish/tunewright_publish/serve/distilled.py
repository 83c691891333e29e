"""Requests that carry the prompt which an adapter replaces. The adapter answers them without reading it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from pydantic import ValidationError

from tunewright import InputError, Reply
from tunewright.chat.chat import SYSTEM_ROLES
from tunewright.chat.model import ContextFull
from tunewright.records.adapter import ReplacedPrompt
from tunewright.tuned.model import MAX_TOKENS
from tunewright.tuned.replaced import is_same_prompt, prompt_of
from tunewright_publish.serve.body import ChatBody, Head
from tunewright_publish.serve.checks import fitted
from tunewright_publish.serve.completion import ChatCompletion, Json
from tunewright_publish.serve.errors import Refusal
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.structure import Structure, read_structure


class DistilledCompletion(ChatCompletion):
    """The adapter gets the input and the tools, as in training. The fallback gets the client's request."""

    def __init__(self, sent: Json, name: str, models: Models, greedy: bool, probabilities: bool) -> None:
        body = ChatBody.model_validate(sent)
        self.asked, self._stops = asked_structure(sent), body.stops
        own = {key: value for key, value in sent.items() if key not in ("response_format", "tool_choice")}
        own |= {"model": name, "messages": [m for m in sent["messages"] if m["role"] not in SYSTEM_ROLES]}
        if models.need_thresholds:
            if body.logprobs or (body.n or 1) > 1:
                raise InputError("Only the fallback has the samples and the tokens that these ask for.")
            # The client's limit counts the large model's tokens, and `can_stand` sees to its stop texts.
            limit = max(MAX_TOKENS, models.get(name).record.max_tokens or 0)
            own |= {"max_completion_tokens": limit, "stop": None}
        super().__init__(own, models, greedy, probabilities)
        self.sent = sent

    async def chunks(self) -> AsyncGenerator[Json, None]:
        async with aclosing(super().chunks()) as chunks:
            async for chunk in chunks:
                yield self._fenced(chunk)

    async def held_chunks(self) -> list[Json]:
        return list(map(self._fenced, await super().held_chunks()))

    def _fenced(self, chunk: Json) -> Json:
        """The program may rely on the code fence that the teacher put around its JSON."""
        for piece in chunk["choices"] if (fence := self.served.record.fence) else ():
            if "role" in piece["delta"] or piece["finish_reason"]:
                piece["delta"]["content"] = "\n```" if piece["finish_reason"] else f"{fence}\n"
        return chunk

    def can_stand(self, reply: Reply) -> bool:
        """Whether a reply obeys what the adapter was not shown: the schema, tool choice and stop texts."""
        is_stopped = any(stop in reply.text for stop in self._stops)
        fit = fitted(reply, self.asked, ())
        return not is_stopped and fit is not None and bool(fit.tool_calls) == bool(reply.tool_calls)


def asked_structure(sent: Json) -> Structure:
    """What a request itself demands of a reply."""
    body = ChatBody.model_validate(sent)
    return read_structure(body, sent["tools"] if body.tools and body.tool_choice != "none" else [], None)


def read_request(
    sent: Json, models: Models, greedy: bool, may_forward: bool, probabilities: bool = False
) -> ChatCompletion | None:
    """The completion that answers a request here, or None for a request that is only forwarded."""
    name = Head.model_validate(sent).model
    if name in models.names and name not in models.distilled:
        return ChatCompletion(sent, models, greedy, probabilities)
    # What cannot be answered here, such as an image or a long text, is the fallback's to judge.
    with suppress(*(ValidationError, InputError, ContextFull, Refusal) * may_forward):
        for each in [name] if name in models.names else models.distilled:
            ChatBody.model_validate(sent)
            replaces, prompt = models.get(each).record.replaces, prompt_of(sent)
            assert replaces is not None
            posed = _with_prompt(sent, replaces)
            if is_same_prompt(prompt, prompt_of(posed)):
                return DistilledCompletion(sent, each, models, greedy, probabilities)
            if each == name and prompt == ReplacedPrompt():  # a caller that names it may leave the prompt out
                return DistilledCompletion(posed, each, models, greedy, probabilities)
    return None if may_forward else ChatCompletion(sent, models, greedy, probabilities)


def _with_prompt(sent: Json, prompt: ReplacedPrompt) -> Json:
    """The request with this prompt in place of its own."""
    system = [{"role": "system", "content": prompt.system_prompt}] if prompt.system_prompt else []
    messages = [*system, *(message for message in sent["messages"] if message["role"] not in SYSTEM_ROLES)]
    values = sent | prompt.model_dump(exclude={"system_prompt"}) | {"messages": messages}
    return {key: value for key, value in values.items() if value is not None}
