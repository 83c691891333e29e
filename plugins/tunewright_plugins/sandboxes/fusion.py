"""A client for a SandboxFusion server. Isolation, and the limit on processes, are the server's."""

import asyncio
import http.client
import ipaddress
import os
from contextlib import closing
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from pydantic_core import to_json

from tunewright import Context, InputError, Limits, Options, Program, ProgramResult, Ungraded

LANGUAGES = {"javascript": "nodejs"}
# The server applies a memory limit to the address space and to each thread's stack alike, so a runtime that
# starts threads cannot start under any limit. Such a program is left to the server's own limits.
THREADED = ("nodejs", "julia")
MAX_REPLY_BYTES = 32 << 20
GRACE_SECONDS = 30  # for the server's queue, beyond the program's own time


class FusionOptions(Options):
    url: str | None = None
    """By default $SANDBOX_FUSION_ENDPOINT, else http://localhost:8080."""
    allow_remote: bool = False
    """Send the model's code to a server that is not on this machine."""
    workers: PositiveInt = 8
    """Programs that run at once."""
    retries: NonNegativeInt = 2
    """Further tries after the server fails."""


class CommandResult(BaseModel):
    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None
    execution_time: float | None = None


class RunCodeResponse(BaseModel):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str | None = None
    compile_result: CommandResult | None = None
    run_result: CommandResult | None = None


class SandboxFusion:
    def __init__(self, options: FusionOptions, context: Context) -> None:
        url = options.url or os.environ.get("SANDBOX_FUSION_ENDPOINT") or "http://localhost:8080"
        try:
            self.url = urlsplit(url)
            host, self.port = self.url.hostname, self.url.port
        except ValueError:
            host = None
        if not host or self.url.scheme not in ("http", "https"):
            raise InputError(f"'{url}' is not a URL. Write sandbox.url as http://localhost:8080.")
        if not options.allow_remote and not _is_loopback(host):
            raise InputError(
                f"The SandboxFusion server {host} is not on this machine. "
                "To send the model's code there, add -o sandbox.allow_remote=true."
            )
        self.host = host
        self.retries = options.retries
        self.slots = asyncio.Semaphore(options.workers)

    async def run(self, program: Program, limits: Limits) -> ProgramResult:
        for attempt in range(self.retries + 1):
            await asyncio.sleep(0.25 * (2**attempt - 1))
            try:
                async with self.slots:
                    return await asyncio.to_thread(self._run, program, limits)
            except ValidationError:
                cause = "its reply is not SandboxFusion's"
            except (OSError, http.client.HTTPException, Ungraded) as error:
                cause = str(error) or type(error).__name__
        raise Ungraded(f"the SandboxFusion server at {self.url.netloc.rpartition('@')[2]} failed ({cause})")

    def _run(self, program: Program, limits: Limits) -> ProgramResult:
        language = LANGUAGES.get(program.language, program.language)
        request = {
            "code": program.source.encode(errors="replace").decode(),
            "language": language,
            "stdin": program.stdin,
            "run_timeout": limits.seconds,
            **({} if language in THREADED else {"memory_limit_MB": limits.memory_mb}),
        }
        # http.client follows no redirect and uses no proxy, so the code goes only where it was allowed to.
        connect = http.client.HTTPSConnection if self.url.scheme == "https" else http.client.HTTPConnection
        with closing(connect(self.host, self.port, timeout=limits.seconds + GRACE_SECONDS)) as connection:
            path = f"{self.url.path.rstrip('/')}/run_code"
            connection.request("POST", path, to_json(request), {"Content-Type": "application/json"})
            response = connection.getresponse()
            body = response.read(MAX_REPLY_BYTES + 1)
        if response.status != 200:
            raise Ungraded(f"HTTP {response.status}")
        if len(body) > MAX_REPLY_BYTES:
            return ProgramResult("output")
        return _result(RunCodeResponse.model_validate_json(body), limits)


def _result(reply: RunCodeResponse, limits: Limits) -> ProgramResult:
    step = reply.run_result or reply.compile_result
    if reply.status == "SandboxError" or step is None or step.status == "Error":
        raise Ungraded((reply.message or "it ran nothing")[:200])
    streams = [(text or "").encode() for text in (step.stdout, step.stderr)]
    stdout, stderr = (stream[: limits.output_bytes].decode(errors="replace") for stream in streams)
    seconds = step.execution_time or 0.0
    if max(map(len, streams)) > limits.output_bytes:
        return ProgramResult("output", None, stdout, stderr, seconds)
    if step.status == "TimeLimitExceeded":
        return ProgramResult("timeout", None, stdout, stderr, seconds)
    if step.return_code is None:
        raise Ungraded("it gave no exit code")
    return ProgramResult("exited", step.return_code, stdout, stderr, seconds)


def _is_loopback(host: str) -> bool:
    """Whether the host is this machine.

    Names are not looked up: what one resolves to may change between the check and the request.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
