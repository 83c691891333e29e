"""The back-off that all callers of one model share.

After a failed call everybody waits. After a rate limit, or a second failure in a row, calls also go out one
at a time, and each answer lets one more run at once. A limit thus slows a run and piles up no refusals.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tunewright.providers.provider import CallOptions, JudgeUnavailable

# A rate limit may last a whole minute, but a server that is down should be noticed sooner than that.
DOUBLINGS_IN_AN_OUTAGE = 3


class Backoff:
    """Decides when the next call may start."""

    def __init__(self, options: CallOptions) -> None:
        self.options = options
        self.failures = 0  # since the last answer; calls that were in flight together count as one
        self.rate_limits = 0  # how many of those were rate limits
        self._wait: float | None = None  # seconds that must pass before the next call
        self._allowed = options.concurrency
        self._in_flight = 0
        self._queue = asyncio.Lock()
        self._call_ended = asyncio.Event()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait until a call may start. The call is in flight until the block ends."""
        async with self._queue:
            while self._in_flight >= self._allowed or self._wait is not None:
                if self._in_flight >= self._allowed:
                    self._call_ended.clear()
                    await self._call_ended.wait()
                else:
                    await self._sleep()
            self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._call_ended.set()

    def answered(self) -> None:
        """Record that a call got an answer."""
        self.failures = self.rate_limits = 0
        self._allowed = min(self._allowed + 1, self.options.concurrency)

    def rejected(self) -> None:
        """Record that the server rejected a call, which no wait would change."""
        self.failures += 1

    def unavailable(self, error: JudgeUnavailable) -> None:
        """Record a rate limit or an outage, and make every caller wait."""
        if self._wait is None or not self.failures:
            self.failures += 1
            self.rate_limits += error.rate_limited
        if error.rate_limited or self.failures > 1:
            self._allowed = 1
        self._wait = max(self._wait or 0.0, self._seconds(error))

    def skip_wait(self) -> None:
        """Let the waiting callers through, so that they learn that the command is stopping."""
        self._wait = None

    async def _sleep(self) -> None:
        slept = self._wait or 0.0
        await asyncio.sleep(slept)
        # A call that was still in flight may have been told to wait longer.
        self._wait = self._wait - slept if self._wait and self._wait > slept else None

    def _seconds(self, error: JudgeUnavailable) -> float:
        if error.retry_after is not None and self.rate_limits <= 1:
            return error.retry_after
        doublings = (
            self.rate_limits - 1 if error.rate_limited else min(self.failures - 1, DOUBLINGS_IN_AN_OUTAGE)
        )
        own = self.options.backoff * 2.0**doublings * random.uniform(0.75, 1.25)
        return max(min(own, self.options.max_wait), error.retry_after or 0.0)
