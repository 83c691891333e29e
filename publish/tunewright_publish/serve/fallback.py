"""The larger model: telling it the job, reading its answer, and keeping that for training."""

import asyncio
import inspect
import json
import logging
import re
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from tunewright import Choices, Context, InputError, JsonSchema, Message, Reply, TunewrightError
from tunewright.base.text import fold_answer, fold_label, split_thought
from tunewright.chat.constraints import Constraint, constraint_instructions
from tunewright.chat.local import LocalModel
from tunewright.chat.openai import plain_message
from tunewright.play.json_values import read_json
from tunewright.providers.client import ProviderClient
from tunewright.providers.provider import Role
from tunewright_publish.serve.options import ServeOptions

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CALLER_WAITS = {"retries": 1, "max_wait": 2}  # and its client tries again by itself


class FallbackDown(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    text: str  # in the adapter's own spelling, if it fits
    fits: bool  # whether it is whole, and one that the constraint allows
    reply: Reply


class Fallback:
    """The larger model, whose answers are never cached."""

    def __init__(self, context: Context, options: ServeOptions) -> None:
        self.name = str(options.fallback)
        role, values = Role("fallback", options.fallback_url), context.settings.section("fallback")
        self._client = client = context.provider(ProviderClient, self.name, role, CALLER_WAITS | values)
        self._provider, self._timeout = client.provider, client.options.timeout
        self._slots = asyncio.Semaphore(client.options.concurrency)
        self._record = options.record
        if options.record:
            _open_record(options.record)

    def load(self, model_thread: Executor) -> None:
        """Load a local model, in the thread that runs models."""
        if isinstance(model := getattr(self._provider, "model", None), LocalModel):
            model.batcher.executor = model_thread

    async def answer(self, messages: Sequence[Message], constraint: Constraint | None) -> Answer:
        asked = list(map(plain_message, messages))
        if constraint:  # the adapter learned the job, and the larger model must be told it
            own = [asked.pop(0)["content"]] if asked[0]["role"] == "system" else []
            asked.insert(
                0, {"role": "system", "content": "\n\n".join([*own, constraint_instructions(constraint)])}
            )
        # With a back-off of its own, one caller's failure makes no other wait.
        client = ProviderClient(self.name, self._provider, self._client.options, self._client.usage)
        try:
            async with asyncio.timeout(self._timeout), self._slots:
                reply = await client.send({"messages": asked})
        except TimeoutError:
            raise FallbackDown("it timed out (fallback.timeout)") from None
        except TunewrightError as error:
            raise FallbackDown(str(error).rstrip(".")) from None
        text = split_thought(reply.text)[1].strip()
        fitted = _fitted(text, constraint) if reply.finish == "stop" and text else None
        return Answer(text if fitted is None else fitted, fitted is not None, reply)

    def keep(self, messages: Sequence[Message], answer: Answer, facts: dict[str, Any]) -> None:
        """Append a row that `train` reads. One with the score 0 is not learned from."""
        if self._record is None:
            return
        now = datetime.now(UTC).isoformat(timespec="seconds")
        row = {
            "messages": [
                *map(plain_message, messages),
                {"role": "assistant", "content": answer.text or "(none)"},
            ],
            "score": int(answer.fits),
            "label_source": "model-labelled",
            "metadata": {"format_version": FORMAT_VERSION, "labelled_by": self.name, "time": now, **facts},
        }
        try:
            with self._record.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
        except OSError as error:
            log.warning(f"An answer was not recorded, as {self._record} cannot be written: {error.strerror}.")

    async def close(self) -> None:
        """Its connections belong to the server's event loop, and must be closed there."""
        if inspect.isawaitable(closing := getattr(self._provider, "close", lambda: None)()):
            await closing


def _fitted(text: str, constraint: Constraint | None) -> str | None:
    """The reply as the adapter would write it, or None if the constraint rules it out."""
    if constraint is None:
        return text
    if isinstance(constraint, Choices):
        labels = {fold_label(label): label for label in constraint.labels}
        return text if text in constraint.labels else labels.get(fold_answer(text, labels))
    with suppress(ValueError, re.error, jsonschema.ValidationError, jsonschema.SchemaError, Unresolvable):
        if not isinstance(constraint, JsonSchema):
            return text if re.fullmatch(constraint.pattern, text) else None
        # With a registry of its own, a reference in a client's schema is never fetched.
        jsonschema.validate(value := read_json(text), constraint.schema, registry=Registry())
        return json.dumps(value, ensure_ascii=False)
    return None


def _open_record(path: Path) -> None:
    """Refuse a file that something else wrote, and drop a last line that a kill cut short."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            if (first := file.readline()) and not (
                first.startswith(b'{"messages"') and b'"label_source"' in first
            ):
                raise InputError(
                    f"{path} was not written by --record, so nothing is added to it. Name another."
                )
            whole = len(first) * first.endswith(b"\n") + sum(
                len(line) for line in file if line.endswith(b"\n")
            )
            file.truncate(whole)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Pick another --record.") from error
