"""Ways to call a server."""

import time

import httpx2
from openai.lib.streaming.chat import ChatCompletionStreamState


def asking(text="301 b", model="echo", **values):
    return {"model": model, "messages": [{"role": "user", "content": text}], **values}


def whole(client, request):
    return client.chat.completions.create(**request)


def streamed(client, request):
    chunks = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def in_flight(server):
    return httpx2.get(server.url.removesuffix("/v1") + "/health").json()["replies_in_flight"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
