"""A loopback server that speaks the judges' wire formats."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Answer:
    text: str = ""
    ending: str = "stop"  # or "length" or "refusal"
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: object = None  # in place of the usual one
    usage: bool = True
    calls: tuple = ()  # each tool's name and arguments


def chat_completion(answer):
    refused = answer.ending == "refusal"
    message = {"role": "assistant", "content": None if refused else answer.text, "refusal": refused and "No."}
    for number, (name, arguments) in enumerate(answer.calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        message.setdefault("tool_calls", []).append(
            {"id": f"c{number}", "type": "function", "function": function}
        )
    choice = {"index": 0, "message": message, "finish_reason": "stop" if refused else answer.ending}
    usage = (
        {"usage": {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}} if answer.usage else {}
    )
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], **usage}


def anthropic_message(answer):
    reason = {"stop": "end_turn", "length": "max_tokens", "refusal": "refusal"}[answer.ending]
    usage = {"usage": {"input_tokens": 11, "output_tokens": 7}} if answer.usage else {}
    content = [{"type": "text", "text": answer.text}]
    content += [{"type": "tool_use", "id": "c", "name": name, "input": given} for name, given in answer.calls]
    return {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": reason,
        **usage,
    }


def error(status, message, **fields):
    """An error in the form that all the providers use."""
    return Answer(status=status, body={"type": "error", "error": {"message": message, **fields}})


class TokenLimit:
    """A script with a tokens-per-minute limit, sped up: a bucket that refills at a steady rate.

    It holds the tokens of `burst` calls, and gains those of one call every `seconds`.
    """

    def __init__(self, script, burst, seconds, names_a_time=True):
        self.script, self.burst, self.seconds, self.names_a_time = script, burst, seconds, names_a_time
        self.calls_left, self.refilled, self.refusals = burst, time.monotonic(), 0
        self.lock = threading.Lock()

    def __call__(self, body):
        with self.lock:
            now = time.monotonic()
            self.calls_left = min(self.burst, self.calls_left + (now - self.refilled) / self.seconds)
            self.refilled = now
            if self.calls_left >= 1:
                self.calls_left -= 1
                return self.script(body)
            self.refusals += 1
            refusal = error(429, "Rate limit reached on tokens per minute (TPM).", code="rate_limit_exceeded")
            if self.names_a_time:
                refusal.headers = {"Retry-After": f"{(1 - self.calls_left) * self.seconds + 0.001:.3f}"}
            return refusal


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "headers": self.headers, "body": body})
        answer = self.server.script(body)
        answer = Answer(answer) if isinstance(answer, str) else answer
        if answer.status != 200:
            usual = {"type": "error", "error": {"type": "api_error", "message": answer.text}}
        else:
            usual = (anthropic_message if self.path.endswith("/messages") else chat_completion)(answer)
        content = json.dumps(answer.body or usual).encode()
        with suppress(OSError):  # the client may have given up
            self.send_response(answer.status)
            for name, value in {"Content-Type": "application/json", **answer.headers}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class JudgeServer(ThreadingHTTPServer):
    """Set `script`, a function of the request's body, or call `answers`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.released = threading.Event()

    def answers(self, *answers):
        """Give these in turn, and the last one ever after."""
        queue = iter(answers)
        self.script = lambda body: next(queue, answers[-1])

    def hang(self, body):
        self.released.wait()
        return ""


PROVIDERS = {
    "openai": ("OPENAI_API_KEY", "/v1/chat/completions"),
    "anthropic": ("ANTHROPIC_API_KEY", "/v1/messages"),
    "groq": ("GROQ_API_KEY", "/openai/v1/chat/completions"),
    "openai-compatible": ("JUDGE_API_KEY", "/v1/chat/completions"),
}
KEY = "sk-test-0123456789"


@contextmanager
def every_provider_on(monkeypatch):
    """A server to which each provider's SDK is pointed, with a key."""
    with judge_server() as server:
        for variable, _ in PROVIDERS.values():
            monkeypatch.setenv(variable, KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("GROQ_BASE_URL", server.url)
        yield server


@contextmanager
def judge_server():
    with JudgeServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
