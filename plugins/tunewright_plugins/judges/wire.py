"""Turning a provider's HTTP response into a reply or an error."""

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

from tunewright import InputError, JudgeUnavailable, Reply, RunError, TunewrightError, Ungraded

LONGEST_DETAIL = 300
# Providers send these with a status that says little: 400 at Anthropic and Groq, 429 at OpenAI.
NO_CREDIT = re.compile(
    r"insufficient_quota|billing_hard_limit|credit balance is too low|specified \w* ?API usage limits"
    r"|blocked_api_access"
)
NO_MODEL = re.compile(r"model_(decommissioned|not_found|terms_required)|has been decommissioned")


def chat_reply(body: Mapping[str, Any]) -> Reply:
    """Read OpenAI's chat completion, which Groq and compatible servers also speak."""
    choice, usage = body["choices"][0], body.get("usage") or {}
    message, reason = choice["message"], choice.get("finish_reason")
    refused = message.get("refusal") or reason == "content_filter"
    finish: Any = "refusal" if refused else "length" if reason == "length" else "stop"
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    return Reply(text, finish, _count(usage, "prompt_tokens"), _count(usage, "completion_tokens"))


def messages_reply(body: Mapping[str, Any]) -> Reply:
    """Read Anthropic's message."""
    endings = {"refusal": "refusal", "max_tokens": "length", "model_context_window_exceeded": "length"}
    finish: Any = endings.get(body.get("stop_reason") or "", "stop")
    text, usage = "".join(b["text"] for b in body["content"] if b["type"] == "text"), body.get("usage") or {}
    return Reply(text, finish, _count(usage, "input_tokens"), _count(usage, "output_tokens"))


def _count(usage: Mapping[str, Any], name: str) -> int | None:
    return count if isinstance(count := usage.get(name), int) else None


@dataclass(frozen=True)
class Service:
    """A provider's server. None of the errors that it makes holds the key."""

    name: str
    variable: str
    key: str | None = field(repr=False)
    parse: Callable[[Mapping[str, Any]], Reply] = chat_reply

    def read(self, response: Any) -> Reply:
        """The reply in an HTTP response. A failure raises the error that says what to do about it."""
        if response.status_code != 200:
            raise self._error(response)
        try:
            return self.parse(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JudgeUnavailable(f"{self.name} sent something that is not a model's reply") from None

    def unreachable(self, timed_out: bool) -> JudgeUnavailable:
        """The error for a call that got no response."""
        return JudgeUnavailable(f"{self.name} {'timed out' if timed_out else 'could not be reached'}")

    def _error(self, response: Any) -> TunewrightError:
        status = response.status_code
        # Servers quote parts of a wrong key, so their words are left out here.
        if status in (401, 403):
            remedy = (
                f"Check {self.variable}, and that it may use this model."
                if self.key
                else f"Set {self.variable}."
            )
            return InputError(f"{self.name} refused the API key (HTTP {status}). {remedy}")
        said = f"{self.name} answered HTTP {status}{self._detail(response)}"
        if status in (404, 405) or 300 <= status < 400:
            return InputError(f"{said}. Check the model's name and the server's URL.")
        if status == 402 or NO_CREDIT.search(response.text):
            return RunError(f"{said}. Add credit to the account, or raise its spending limit.")
        if NO_MODEL.search(response.text):
            return InputError(f"{said}. Pick another model with --judge.")
        if status in (400, 422) and re.search(r"reasoning.effort|config.effort|effort param", response.text):
            return InputError(f"{said}. Change judge.reasoning_effort, or leave it out.")
        # One request that exceeds a whole minute's tokens is refused however long it waits.
        if status in (413, 429) and "Request too large" in response.text:
            return Ungraded(f"{said}. Shorten the text or lower judge.max_tokens")
        if status in (408, 409, 429) or status >= 500:
            return JudgeUnavailable(said, _retry_after(response.headers), rate_limited=status == 429)
        return Ungraded(said)

    def _detail(self, response: Any) -> str:
        try:
            error = response.json()["error"]
            text = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, LookupError, TypeError):
            return ""
        text = text.replace(self.key, "[key]") if self.key else text
        text = " ".join(text.split())[:LONGEST_DETAIL].rstrip(". ")
        return text and f": {text}"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for. Retry-After is a number or a date; OpenAI also gives ms."""
    if re.fullmatch(r"\d+(\.\d+)?", exact := headers.get("retry-after-ms", "")):
        return float(exact) / 1000
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None
