"""A token-level policy, spoken to in messages."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from tunewright.adapters.checks import check_base, check_fit
from tunewright.adapters.store import load_adapter
from tunewright.base.episodes import Finish, Turn
from tunewright.base.errors import InputError
from tunewright.chat.batcher import Batcher
from tunewright.chat.constraints import Constraint
from tunewright.chat.decoding import constrained
from tunewright.chat.guides import Guides
from tunewright.chat.model import ChatRequest, Completion, ContextFull
from tunewright.chat.template import Template
from tunewright.compute.masks import Mask
from tunewright.compute.policy import Event, Policy, Request


class LocalModel:
    """A `ChatModel` that runs on this machine: a token-level `Policy` together with its chat template."""

    def __init__(self, name: str, policy: Policy, template: Template) -> None:
        self.name = name
        self.policy = policy
        self.template = template
        self.batcher = Batcher(policy)
        self.guides = Guides(template)

    def add_adapter(self, name: str, source: str) -> None:
        """Load the adapter at `source`, check that it fits this model, and offer it under `name`."""
        adapter = load_adapter(source)
        check_base(adapter, self.name, source)
        check_fit(adapter, self.policy.linear_shapes(), source)
        self.policy.add_adapter(name, adapter)

    def token_request(self, request: ChatRequest) -> tuple[Request, str]:
        """Render a chat request into the token-level `Request`, and also return its prompt as text."""
        if self.template.far_too_long(request.messages, request.tools):
            raise ContextFull(
                f"the prompt is far longer than the {self.template.context_length} tokens that the model "
                "reads; shorten it or pick a model with a longer context"
            )
        prompt, text = self.template.prompt(request.messages, request.tools, request.previous)
        room = self.template.context_length - len(prompt)
        if room <= 0:
            raise ContextFull(
                f"the prompt has {len(prompt)} tokens and the model reads {self.template.context_length}; "
                "shorten it or pick a model with a longer context"
            )
        sampling = request.sampling
        return Request(
            prompt,
            min(sampling.max_tokens, room),
            self.template.stop_tokens,
            sampling.temperature,
            sampling.top_p,
            request.seed,
            request.adapter,
        ), text

    def stream(self, request: Request, constraint: Constraint | None = None) -> AsyncGenerator[Event, None]:
        """The reply's tokens as they come. Closing the generator frees its place in the batch."""
        if constraint is None:
            return self.batcher.stream(request)
        if not getattr(self.policy, "obeys_constraints", False):
            raise InputError("This backend cannot obey a constraint. Use --backend torch or mlx.")
        return constrained(self.batcher.stream, request, self.guides.start(constraint))

    async def complete(self, request: ChatRequest) -> Completion:
        """Sample one reply. Concurrent calls share a batch."""
        token_request, prompt_text = self.token_request(request)
        tokens: list[int] = []
        logprobs: list[float] = []
        masks: list[Mask] = []
        finish: Finish = "stop"
        async with aclosing(self.stream(token_request, request.constraint)) as stream:
            async for event in stream:
                tokens.append(event.token)
                logprobs.append(event.logprob)
                masks += [] if event.mask is None else [event.mask]
                if self._is_complete(tokens, request):
                    break
                finish = event.finish or finish
        template = self.template
        said = template.decode(tokens[:-1] if tokens[-1] in template.stop_tokens else tokens)
        said = said.removeprefix(self.guides.opening) if request.constraint else said
        turn = Turn(
            list(token_request.prompt), tokens, logprobs, prompt_text + template.decode(tokens), masks
        )
        return Completion(template.parse_reply(said, request.tools, request.seed), finish, turn)

    def _is_complete(self, tokens: list[int], request: ChatRequest) -> bool:
        if request.stop:
            # A token has at least one byte, so a stop text that has just appeared lies within this tail.
            tail = self.template.decode(tokens[-max(len(stop.encode()) for stop in request.stop) - 1 :])
            if any(stop in tail for stop in request.stop):
                return True
        return request.until is not None and bool(request.until(self.template.decode(tokens)))
