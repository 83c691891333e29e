"""The file of `--record`: the fallback's answers as rows for `train` and `distill`."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tunewright import InputError, Reply
from tunewright.base.files import OWNER_ONLY
from tunewright.base.journal import Journal
from tunewright.chat.openai import normalize
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ROW_START = b'{"messages": [{'
MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id")
PROMPT_KEYS = ("tools", "tool_choice", "response_format")
UNSAFE = r"[^\w-]"  # in a file's name


class Record:
    """Appends whole rows only, to a file that is its owner's alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._journal = Journal(path, ensure_ascii=False, mode=OWNER_ONLY)
        self._jobs: dict[object, Record] = {}
        self._names: dict[str, Record] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(OWNER_ONLY)
            self._repair()
            path.chmod(OWNER_ONLY)
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}. Pick another --record.") from error

    def of(self, name: str, tuned: TunedModel) -> "Record":
        """The record of a served name. The first job gets this file, and each other one a file beside it."""
        if name not in self._names:
            replaces = tuned.record.replaces
            job = replaces.model_dump_json() if replaces else (tuned.system_prompt, tuned.reply_constraint)
            if job not in self._jobs:
                beside = self.path.with_stem(f"{self.path.stem}.{re.sub(UNSAFE, '_', name)}")
                self._jobs[job] = Record(beside) if self._jobs else self
                log.info(f"The fallback's answers for '{name}' are recorded in {self._jobs[job].path}.")
            self._names[name] = self._jobs[job]
        return self._names[name]

    def append(self, request: Mapping[str, Any], reply: Reply, fits: bool, facts: dict[str, Any]) -> None:
        """Keep a request with the fallback's answer. One that does not fit is not learned from."""
        if not all(isinstance(_parsed(arguments), dict) for _, arguments in reply.tool_calls):
            reply, fits = replace(reply, tool_calls=()), False
        answer = reply.message() | ({} if reply.text or reply.tool_calls else {"content": "(none)"})
        now = datetime.now(UTC).isoformat(timespec="seconds")
        tokens = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
        row = {
            "messages": [
                {k: m[k] for k in MESSAGE_KEYS if k in m}
                for m in map(normalize, [*request["messages"], answer])
            ],
            **{key: request[key] for key in PROMPT_KEYS if request.get(key)},
            "score": int(fits),
            "label_source": "model-labelled",
            "metadata": {"format_version": FORMAT_VERSION, "time": now, **tokens, **facts},
        }
        try:
            self._journal.append(row)
        except OSError as error:
            log.warning(f"An answer was not recorded, as {self.path} cannot be written: {error.strerror}.")

    def audits(self, bound: str) -> Iterator[bool]:
        """Whether each recorded audit of this bound found a disagreement."""
        facts = (row.get("metadata", {}) for row in self._journal.stream())
        return (each["disagrees"] for each in facts if each.get("bound") == bound)

    def _repair(self) -> None:
        """Refuse a file that something else wrote, and drop the rows that were cut short."""
        with self.path.open("rb") as file:
            first = file.readline()
            begins = ROW_START.startswith(first[: len(ROW_START)])
            is_cut = not first.endswith(b"\n") and not _whole(first)
            if not (begins and (is_cut or b'"label_source"' in first)):
                raise InputError(
                    f"{self.path} was not written by --record, so nothing is added to it. Name another."
                )
            file.seek(0)
            if any(line.rfind(ROW_START) > 0 or not line.endswith(b"\n") for line in file):
                file.seek(0)
                self._journal.replace(filter(None, map(_whole, file)))


def _whole(line: bytes) -> Any:
    """A line's row, or the one that was glued to a cut row. None if there is no whole one."""
    for start in (0, line.rfind(ROW_START)):
        if (row := _parsed(line[start:])) is not None:
            return row
    return None


def _parsed(text: str | bytes) -> Any:
    with suppress(ValueError):
        return json.loads(text)
