"""The routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, TypeAdapter
from starlette.exceptions import HTTPException

from tunewright.base.access import Listener
from tunewright_publish.serve.body import Head
from tunewright_publish.serve.cascade import Cascade
from tunewright_publish.serve.completion import Json
from tunewright_publish.serve.decisions import DecisionBody, decide
from tunewright_publish.serve.errors import Refusal, as_refusal, event
from tunewright_publish.serve.gate import HEALTH, Gate
from tunewright_publish.serve.models import BASE
from tunewright_publish.serve.responses import RecentItems, chat_request, response, response_events

JSON_OBJECT = TypeAdapter(Json)


class Swap(BaseModel):
    adapter: str


def make_app(cascade: Cascade, listener: Listener, stopping: asyncio.Event) -> FastAPI:
    app, models, started = FastAPI(openapi_url=None), cascade.models, int(time.time())
    options, recent = cascade.options, RecentItems()
    app.add_middleware(Gate, options=options, listener=listener, stopping=stopping)
    if origins := options.allow_origins:
        # Added last, so that it runs first: a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        return as_refusal(error).response()

    @app.get(HEALTH)
    async def health() -> dict[str, Any]:
        alarms = cascade.alarms.sounding()
        return {
            "status": "alarm" if alarms else "ok",
            "alarms": alarms,
            "replies_in_flight": models.in_flight,
        }

    @app.get("/metrics")
    async def metrics() -> Response:
        cascade.alarms.sounding()
        return Response(generate_latest(cascade.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [await show_model(name) for name in cascade.names]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        shown = {"id": name, "object": "model", "created": started, "owned_by": "tunewright"}
        if name not in models.names and cascade.forwards:
            return shown
        served = models.get(name)
        return shown | {
            "parent": BASE if served.slot else None,
            "max_model_len": models.context_length,
            "threshold": served.threshold,
        }

    @app.put("/v1/models/{name:path}")
    async def swap_model(name: str, request: Request) -> dict[str, Any]:
        if not options.allow_swap:
            raise Refusal(403, "swap_not_allowed", "To swap adapters, start the server with --allow-swap.")
        with _refusing():
            adapter = Swap.model_validate_json(await request.body()).adapter
            await asyncio.get_running_loop().run_in_executor(
                models.batcher.executor, models.put, name, adapter
            )
        return await show_model(name)

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        with _refusing():
            sent = JSON_OBJECT.validate_json(await request.body())
            completion = await cascade.begin(sent)
            if not (head := Head.model_validate(sent)).stream:
                return JSONResponse(await cascade.whole(sent, completion))
            wanted = head.stream_options
            return await _stream(
                cascade.chunks(sent, completion), bool(wanted and wanted.include_usage), "[DONE]"
            )

    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        with _refusing():
            sent = JSON_OBJECT.validate_json(await request.body())
            completion = await cascade.begin(chat := chat_request(sent, recent))
            if not Head.model_validate(chat).stream:
                recent.keep(sent, whole := response(sent, await cascade.whole(chat, completion)))
                return JSONResponse(whole)
            return await _stream(response_events(sent, cascade.chunks(chat, completion), recent))

    @app.post("/v1/decisions")
    async def decisions(request: Request) -> Response:
        with _refusing():
            return JSONResponse(await decide(DecisionBody.model_validate_json(await request.body()), cascade))

    return app


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise as_refusal(error) from error


async def _stream(values: AsyncGenerator[Json, None], with_usage: bool = True, end: str = "") -> Response:
    """The first value is awaited here, so that a refusal or a fallback that is down sets the status."""
    first = await anext(values)

    async def events() -> AsyncIterator[str]:
        try:
            async with aclosing(values):
                yield event(first)
                async for value in values:
                    if with_usage or value["choices"]:
                        yield event(value)
        except Exception as error:  # the status has been sent, so the failure goes into the stream
            yield event(as_refusal(error).body())
            return
        if end:
            yield f"data: {end}\n\n"

    return StreamingResponse(events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
