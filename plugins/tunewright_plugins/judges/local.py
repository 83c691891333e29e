"""A judge on our own backend. It uses no adapter, and shares the weights if the run has the same model."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from tunewright import Context, InputError, JsonSchema, JudgeOptions, Message, Reply, Row, derive_seed
from tunewright.adapters.models import find_model
from tunewright.base.arrays import Floats
from tunewright.base.errors import Ungraded
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatRequest, Sampling
from tunewright.chat.quotes import for_messages
from tunewright.host.context import default_backend
from tunewright.providers.provider import Choice
from tunewright.train.microbatch import micro_batches


class LocalOptions(JudgeOptions):
    """The options of the local judge."""

    max_tokens: PositiveInt = 256
    """The longest text that it writes. Scores and labels are read from probabilities, and need none."""
    concurrency: PositiveInt = 32
    """Questions in one batch."""
    timeout: PositiveFloat | None = None
    """Seconds for one call. By default there is no limit."""
    token_budget: PositiveInt = 2048
    """Tokens in one pass through the model."""


class LocalJudge:
    """A judge that runs on this machine, and reads scores and labels from token probabilities."""

    def __init__(self, options: LocalOptions, context: Context) -> None:
        if options.role.url:
            flag = f"--{options.role.name}-url"
            raise InputError(
                f"A local model has no server. Leave out {flag}, or use openai-compatible:MODEL."
            )
        self.options = options
        self.context = context
        self.name = context.settings.locate(options.model)
        info = find_model(self.name)
        self.identity = [info.revision or info.fingerprint(), context.settings.section("backend")]
        self._waiting: list[tuple[list[Row], asyncio.Future[list[Floats]]]] = []

    @cached_property
    def model(self) -> LocalModel:
        """The judge's model, which is loaded on first use."""
        context = self.context
        runs_here = context.backend().local and not context.backend().hosted
        model = context.load_model(self.name, None if runs_here else default_backend())
        if not isinstance(model, LocalModel):
            raise InputError("A local judge needs a backend that runs models here. Pick one with --backend.")
        return model.without_thinking()  # a score is read from the reply's first token

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Write a reply."""
        return await self.send({"messages": self._fit(messages, self.options.max_tokens)[0]})

    async def send(self, request: Mapping[str, Any]) -> Reply:
        """Answer a whole request, under its schema."""
        limit = request.get("max_completion_tokens") or request.get("max_tokens") or self.options.max_tokens
        sampling = Sampling(limit, request.get("temperature") or self.options.temperature)
        form = (request.get("response_format") or {}).get("json_schema")
        messages = request["messages"]
        schema = for_messages(JsonSchema(form["schema"]), messages) if form else None
        if schema:  # compiling can take a second, and a server goes on
            await asyncio.to_thread(self.model.guides.start, schema)
        seed, tools = derive_seed(messages), request.get("tools") or ()
        completion = await self.model.complete(
            ChatRequest(messages, sampling, seed, None, tools, constraint=schema)
        )
        assert completion.turn is not None
        counts = len(completion.turn.prompt), len(completion.turn.tokens)
        functions = [call["function"] for call in completion.message.get("tool_calls", ())]
        calls = [(function["name"], function["arguments"]) for function in functions]
        return Reply(completion.message.get("content") or "", completion.finish, *counts, calls)

    async def choose(self, messages: Sequence[Message], options: Sequence[str]) -> Choice:
        """The probability of each option as the reply, normalised over the options."""
        template = self.model.template
        answers = [template.encode(option) for option in options]
        # An answer that begins another must also end the turn, or it could never be the less likely one.
        answers = [
            [*answer, template.end_of_turn]
            if sum(o[: len(answer)] == answer for o in answers) > 1
            else answer
            for answer in answers
        ]
        _, prompt = self._fit(messages, max(map(len, answers)))
        rows = [Row(prompt + answer, range(len(prompt), len(prompt) + len(answer))) for answer in answers]
        totals = np.array([logprobs.sum() for logprobs in await self._logprobs(rows)], dtype=np.float64)
        return Choice(np.exp(totals - np.logaddexp.reduce(totals)).tolist(), len(prompt))

    async def _logprobs(self, rows: list[Row]) -> list[Floats]:
        """Questions that arrive together go through the model together, and share the rubric's prefix."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(0.001, self._answer_waiting)
        result: asyncio.Future[list[Floats]] = loop.create_future()
        self._waiting.append((rows, result))
        return await result

    def _answer_waiting(self) -> None:
        waiting, self._waiting = [entry for entry in self._waiting if not entry[1].cancelled()], []
        policy, group = self.model.policy, [row for rows, _ in waiting for row in rows]
        batches = micro_batches([group], self.options.token_budget, shares_prefix=policy.shares_prefix)
        try:
            values = [logprobs for batch in batches for logprobs in policy.logprobs(batch, None)]
        except Exception as error:
            for _, result in waiting:
                result.set_exception(error)
            return
        by_row = dict(zip(group, values, strict=True))
        for rows, result in waiting:
            result.set_result([by_row[row] for row in rows])

    def _fit(self, messages: Sequence[Message], reserved: int) -> tuple[list[Message], list[int]]:
        """The messages as the model can read them, and their tokens. It judges no text in part."""
        template = self.model.template
        fitted = [{**message, "content": self._defuse(message["content"])} for message in messages]
        if not self._takes_system_prompt and fitted[0]["role"] == "system":
            fitted[:2] = [{**fitted[1], "content": f"{fitted[0]['content']}\n\n{fitted[1]['content']}"}]
        room = template.context_length - reserved
        if len(prompt := template.prompt(fitted)[0]) > room:
            said = f"judge reads {template.context_length} tokens, too few for"
            if len(template.prompt([*fitted[:-1], {**fitted[-1], "content": ""}])[0]) > room:
                raise InputError(
                    f"The {said} the rubric and a reply. "
                    "Shorten the rubric, lower judge.max_tokens or pick another judge."
                )
            raise Ungraded(f"the {said} this text")
        return fitted, prompt

    def _defuse(self, text: str) -> str:
        """Judged text that spells out a control token must not end the judge's turn."""
        return self._control_tokens.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        added = self.model.template.tokenizer.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    @cached_property
    def _takes_system_prompt(self) -> bool:
        try:
            probe = [{"role": "system", "content": "RUBRIC"}, {"role": "user", "content": "Hi"}]
            return "RUBRIC" in self.model.template.render(probe)
        except InputError:
            return False
