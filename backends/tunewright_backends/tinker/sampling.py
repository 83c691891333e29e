"""Replies that Tinker is sampling. Each arrives whole, and is handed on as a local backend's would be."""

import itertools
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

import tinker

from tunewright import RunError
from tunewright.compute.policy import Event, Request
from tunewright_backends.tinker.service import Service, explained

# A step blocks the event loop that sandboxes and judges share, so it waits only briefly.
STEP_SECONDS = 0.005
SEEDS = 2**31  # ours have 63 bits, and Tinker does not say how many it takes


@dataclass(frozen=True)
class Pending:
    """A request that has been sent."""

    request: Request
    answer: Future[Any]
    deadline: float


class Replies:
    """The requests in flight."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._pending: dict[int, Pending] = {}
        self._ids = itertools.count()

    def submit(self, sampler: Any, request: Request) -> int:
        """Send a request to one of the SDK's sampling clients."""
        self.service.meter.charge(prefill=len(request.prompt), sample=request.max_tokens)
        params = tinker.SamplingParams(
            max_tokens=request.max_tokens,
            seed=request.seed % SEEDS,
            stop=sorted(request.stop_tokens),
            temperature=request.temperature,
            top_p=request.top_p,
        )
        prompt = tinker.ModelInput.from_ints(list(request.prompt))
        answer = sampler.sample(prompt, 1, params, topk_sample_logprobs=request.top_logprobs).future()
        number = next(self._ids)
        self._pending[number] = Pending(request, answer, time.monotonic() + self.service.timeout)
        return number

    def step(self) -> list[Event]:
        """The tokens of the replies that have arrived."""
        wait([pending.answer for pending in self._pending.values()], STEP_SECONDS, FIRST_COMPLETED)
        events = []
        for number, pending in list(self._pending.items()):
            if pending.answer.done():
                events += self._events(number, self._pending.pop(number))
            elif time.monotonic() > pending.deadline:
                raise self.service.give_up("sample a reply")
        return events

    def cancel(self, request: int) -> None:
        """Stop waiting for a reply. Its tokens stay counted, as Tinker may sample them all the same."""
        if pending := self._pending.pop(request, None):
            pending.answer.cancel()

    def _events(self, number: int, pending: Pending) -> list[Event]:
        with explained("sample a reply"):
            [reply] = pending.answer.result().sequences
        tokens = reply.tokens
        if not tokens or len(reply.logprobs or ()) != len(tokens):
            raise RunError(
                "Tinker sent a reply without tokens or log-probabilities. Try again with --resume."
            )
        self.service.meter.charge(sample=len(tokens) - pending.request.max_tokens)
        tops = reply.topk_logprobs or [None] * len(tokens)
        finishes = [*[None] * (len(tokens) - 1), reply.stop_reason]
        return [
            Event(number, token, logprob, finish, top or ())
            for token, logprob, finish, top in zip(tokens, reply.logprobs, finishes, tops, strict=True)
        ]
