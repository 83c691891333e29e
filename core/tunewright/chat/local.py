"""A token-level policy, spoken to in messages."""

import copy
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.checks import check_base, check_fit
from tunewright.adapters.store import load_adapter
from tunewright.base.cache import AnswerCache, digest
from tunewright.base.episodes import Turn
from tunewright.base.errors import InputError
from tunewright.chat.arguments import THINKING, Arguments
from tunewright.chat.batcher import Batcher
from tunewright.chat.constraints import Constraint, ToolCalls, write_constraint
from tunewright.chat.decoding import constrained
from tunewright.chat.guides import Guides
from tunewright.chat.model import ChatRequest, Completion, ContextFull
from tunewright.chat.quotes import for_messages
from tunewright.chat.template import Template
from tunewright.chat.thoughts import tagged_thought
from tunewright.compute.policy import Event, Policy, Request

log = logging.getLogger(__name__)


class ReplyCache:
    """A base model's replies on disk, so that a second evaluation need not sample them again."""

    def __init__(self, folder: Path, model: Any) -> None:
        """`model` is a JSON value that changes with anything that could change the model's replies."""
        self._answers = AnswerCache(folder)
        self._model = digest(model)

    def key(self, request: Request, constraint: Constraint | None) -> str:
        return digest([self._model, vars(request), write_constraint(constraint)])

    def get(self, key: str) -> list[Event]:
        """The stored events, without their masks, which only training reads."""
        return [Event(-1, *event) for event in self._answers.get(key) or ()]

    def put(self, key: str, events: Sequence[Event]) -> None:
        self._answers.put(key, [[event.token, event.logprob, event.finish] for event in events])


class LocalModel:
    """A `ChatModel` that runs on this machine: a token-level `Policy` together with its chat template."""

    def __init__(
        self, name: str, policy: Policy, template: Template, overrides: Arguments | None = None
    ) -> None:
        """`overrides` are template arguments that hold for adapters too, whatever those were trained with."""
        self.name = name
        self.policy = policy
        self.template = template
        self.batcher = Batcher(policy)
        self.guides = Guides(template)
        self.replies: ReplyCache | None = None  # where replies without an adapter are kept, if anywhere
        self._overrides = overrides or {}
        self._adapter_guides: dict[str | None, Guides] = {}

    def add_adapter(self, name: str, source: str) -> None:
        """Load the adapter at `source`, check that it fits this model, and offer it under `name`."""
        self.attach(name, load_adapter(source), source)

    def attach(self, name: str, adapter: Adapter, source: str) -> None:
        """As `add_adapter`, for an adapter that has been read already."""
        check_base(adapter, self.name, source)
        check_fit(adapter, self.policy.linear_shapes(), source)
        template = self.template.of_adapter(adapter, self._overrides)
        trained = adapter.record.template_arguments
        for key in [key for key in trained if trained[key] != template.arguments.get(key, trained[key])]:
            log.warning(f"{source} runs with {key}={template.arguments[key]}, not as it was trained to.")
        self.policy.add_adapter(name, adapter)
        self._adapter_guides[name] = self.guides if template is self.template else Guides(template)

    def guides_for(self, adapter: str | None) -> Guides:
        """The constraints' guides for an adapter, whose `template` is the one that it was trained with."""
        return self._adapter_guides.get(adapter, self.guides)

    def without_thinking(self) -> "LocalModel":
        """The same weights and batch, with a base model that answers at once."""
        terse = copy.copy(self)
        terse.template = self.template.with_arguments({**self.template.arguments, THINKING: False})
        terse.guides = self.guides if terse.template is self.template else Guides(terse.template)
        return terse

    def token_request(self, request: ChatRequest) -> tuple[Request, str]:
        """Render a chat request into the token-level `Request`, and also return its prompt as text."""
        template = self.guides_for(request.adapter).template
        if template.far_too_long(request.messages, request.tools):
            raise ContextFull(
                f"the prompt is far longer than the {template.context_length} tokens that the model "
                "reads; shorten it or pick a model with a longer context"
            )
        prompt, text = template.prompt(request.messages, request.tools, request.previous)
        room = template.context_length - len(prompt)
        if room <= 0:
            raise ContextFull(
                f"the prompt has {len(prompt)} tokens and the model reads {template.context_length}; "
                "shorten it or pick a model with a longer context"
            )
        sampling = request.sampling
        return Request(
            prompt,
            min(sampling.max_tokens, room),
            template.stop_tokens,
            sampling.temperature,
            sampling.top_p,
            request.seed,
            request.adapter,
        ), text

    def stream(
        self, request: Request, constraint: Constraint | None = None, shares: dict[str, float] | None = None
    ) -> AsyncGenerator[Event, None]:
        """The reply's tokens as they come. Closing the generator frees its place in the batch."""
        if constraint is None or not self.guides_for(request.adapter).can_follow(constraint):
            return self.batcher.stream(request)
        if not getattr(self.policy, "obeys_constraints", False):
            raise InputError("This backend cannot obey a constraint. Use --backend torch or mlx.")
        guide = self.guides_for(request.adapter).start(constraint)
        return constrained(self.batcher.stream, request, guide, shares)

    async def complete(self, request: ChatRequest) -> Completion:
        """Sample one reply. Concurrent calls share a batch."""
        token_request, prompt_text = self.token_request(request)
        shares: dict[str, float] = {}
        if request.probabilities:
            events = await self._sample(token_request, request, shares)
        else:
            events = await self._recall_or_sample(token_request, request)
        tokens, logprobs = [event.token for event in events], [event.logprob for event in events]
        masks = [event.mask for event in events if event.mask is not None]
        finish = "stop" if self._is_complete(tokens, request) else events[-1].finish or "stop"
        guides = self.guides_for(request.adapter)
        template = guides.template
        said = template.decode(tokens[:-1] if tokens[-1] in template.stop_tokens else tokens)
        said = said.removeprefix(guides.opening) if request.constraint else tagged_thought(said, prompt_text)
        turn = Turn(
            list(token_request.prompt), tokens, logprobs, prompt_text + template.decode(tokens), masks
        )
        message = template.parse_reply(
            said, request.tools, request.seed, isinstance(request.constraint, ToolCalls)
        )
        return Completion(message, finish, turn, probabilities=shares or None)

    async def _recall_or_sample(self, token_request: Request, request: ChatRequest) -> list[Event]:
        if (cache := self.replies) is None or request.adapter is not None:
            return await self._sample(token_request, request)
        events = cache.get(key := cache.key(token_request, request.constraint))
        # The stored reply may have been ended early by another rule than this request's.
        tokens = []
        for event in events:
            tokens.append(event.token)
            if event.finish or self._is_complete(tokens, request):
                return events[: len(tokens)]
        cache.put(key, events := await self._sample(token_request, request))
        return events

    async def _sample(
        self, token_request: Request, request: ChatRequest, shares: dict[str, float] | None = None
    ) -> list[Event]:
        events, tokens, constraint = [], [], for_messages(request.constraint, request.messages, request.tools)
        async with aclosing(self.stream(token_request, constraint, shares)) as stream:
            async for event in stream:
                events.append(event)
                tokens.append(event.token)
                if self._is_complete(tokens, request):
                    break
        return events

    def _is_complete(self, tokens: list[int], request: ChatRequest) -> bool:
        template = self.guides_for(request.adapter).template
        if request.stop:
            # A token has at least one byte, so a stop text that has just appeared lies within this tail.
            tail = template.decode(tokens[-max(len(stop.encode()) for stop in request.stop) - 1 :])
            if any(stop in tail for stop in request.stop):
                return True
        return request.until is not None and bool(request.until(template.decode(tokens)))
