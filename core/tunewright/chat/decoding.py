"""Sampling a reply under a constraint, on top of a policy's plain requests."""

import heapq
import itertools
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from tunewright.base.episodes import Finish
from tunewright.base.seeds import derive_seed
from tunewright.chat.grammar import ConstraintFailed
from tunewright.chat.guides import Branch, LabelGuide, ReplyGuide
from tunewright.compute.masks import FORCED
from tunewright.compute.policy import Event, Request

Stream = Callable[[Request], AsyncGenerator[Event, None]]


LEAST_EXPLORED = 0.01  # labels that together are less likely than this share their probability evenly


async def constrained(
    stream: Stream, request: Request, guide: ReplyGuide, shares: dict[str, float] | None = None
) -> AsyncGenerator[Event, None]:
    """The reply's tokens as they come. Forced ones are fed as prompt, and have the log-probability 0.

    For a greedy choice among labels, `shares` is filled with the probability of each.
    """
    if isinstance(guide, LabelGuide) and not request.temperature:
        events = _replay(await likeliest_label(stream, request, guide, shares))
    else:
        events = _sample(stream, request, guide)
    count = 0
    async with aclosing(events):
        async for event in events:
            count += 1
            full = count == request.max_tokens
            finish: Finish | None = (
                "stop" if event.token in request.stop_tokens else "length" if full else None
            )
            yield replace(event, finish=finish)
            if finish:
                return


async def likeliest_label(
    stream: Stream, request: Request, guide: LabelGuide, shares: dict[str, float] | None = None
) -> list[Event]:
    """Best-first search. A prefix is at least as likely as its labels, so the first whole one is the best.

    The model is asked only where labels part ways: for a trained adapter, once or twice.
    """
    order = itertools.count()
    frontier: list[tuple[float, int, Branch, list[Event]]] = [(0.0, next(order), guide.at, [])]
    best: list[Event] = []
    while frontier and (not best or shares is not None):
        cost, _, at, events = heapq.heappop(frontier)
        events = events + _take_forced(here := LabelGuide(at))
        if not (at := here.at).children or (best and math.exp(-cost) < LEAST_EXPLORED):
            best = best or events
            if shares is not None:
                shares |= dict.fromkeys(at.labels, math.exp(-cost) / len(at.labels))
            continue
        prompt = [*request.prompt, *(event.token for event in events)]
        question = replace(request, prompt=prompt, max_tokens=1, top_logprobs=len(at.children), guide=here)
        [answer] = [event async for event in stream(question)]
        for token, logprob in answer.top:
            step = replace(answer, token=token, logprob=logprob, top=answer.top[: request.top_logprobs])
            heapq.heappush(frontier, (cost - logprob, next(order), at.children[token], [*events, step]))
    return best


async def _sample(stream: Stream, request: Request, guide: ReplyGuide) -> AsyncGenerator[Event, None]:
    tokens: list[int] = []
    while True:
        for event in _take_forced(guide):
            tokens.append(event.token)
            yield event
        rest = replace(
            request, prompt=[*request.prompt, *tokens], max_tokens=request.max_tokens - len(tokens)
        )
        seed = derive_seed(request.seed, len(tokens)) if tokens else request.seed
        async with aclosing(stream(replace(rest, seed=seed, guide=guide))) as sampled:
            async for event in sampled:
                _check(guide)
                tokens.append(event.token)
                yield event


def _take_forced(guide: ReplyGuide) -> list[Event]:
    tokens = guide.forced()
    for token in tokens:
        guide.take(token)
    _check(guide)
    return [Event(-1, token, 0.0, mask=FORCED) for token in tokens]


def _check(guide: ReplyGuide) -> None:
    """A failed matcher allows only the end of the turn, which would pass for a whole reply."""
    if guide.failure:
        raise ConstraintFailed(f"The constraint failed during the reply ({guide.failure}). Simplify it.")


async def _replay(events: Sequence[Event]) -> AsyncGenerator[Event, None]:
    for event in events:
        yield event
