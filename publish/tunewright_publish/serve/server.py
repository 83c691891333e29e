"""The socket and two threads: one answers requests while the other runs the model."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Self

import uvicorn

from tunewright import RunError
from tunewright.base.access import Listener
from tunewright_publish.serve.app import make_app
from tunewright_publish.serve.cascade import Cascade
from tunewright_publish.serve.fallback import Fallback
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.options import ServeOptions
from tunewright_publish.serve.record import Record

GRACE_SECONDS = 5  # for the replies in flight when the server stops


class Server:
    """The HTTP server. It binds its port at once, so that a busy port is reported before the model loads."""

    def __init__(self, options: ServeOptions) -> None:
        self.options = options
        self._listener = Listener(
            options.host, options.port, options.api_key, options.no_api_key, options.allow_origins
        )
        self.url = f"{self._listener.url}/v1"
        self._web_thread = ThreadPoolExecutor(1, "web")
        # MLX ties arrays that are not yet computed to their thread, so the model loads where it will run.
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._models: Models | None = None
        self._stopping = asyncio.Event()
        self._uvicorn: uvicorn.Server | None = None
        self._serving: Future[None] = Future()

    @property
    def models(self) -> list[str]:
        """The names that requests may ask for."""
        return self._models.names if self._models else []

    def swap(self, name: str, adapter: str | Path) -> None:
        """Serve another adapter as `name`. Requests that have begun finish with the old one."""
        assert self._models is not None and self._models.names
        self._model_thread.submit(self._models.put, name, str(adapter)).result()

    def start(self, load: Callable[[], Models], fallback: Fallback | None = None) -> None:
        record = Record(self.options.record) if self.options.record else None
        self._models = self._model_thread.submit(load).result()
        if self._models.names:
            # A thread of its own: asyncio looks up host names in the default executor, and that can be slow.
            self._models.batcher.executor = self._model_thread
        if fallback:
            fallback.check_not_at(self.url)
            self._model_thread.submit(fallback.load, self._model_thread).result()
        cascade = Cascade(self._models, self.options, fallback, record)
        config = uvicorn.Config(
            make_app(cascade, self._listener, self._stopping),
            lifespan="off",
            ws="none",
            log_config=None,
            timeout_graceful_shutdown=2 * GRACE_SECONDS,  # for a client that neither sends nor reads
        )
        self._uvicorn = uvicorn.Server(config)
        self._serving = self._web_thread.submit(asyncio.run, self._serve(self._uvicorn, cascade))
        while not self._uvicorn.started and not self._serving.done():
            time.sleep(0.01)
        if self._serving.done():
            raise RunError(f"The server did not start: {self._serving.exception()}")

    async def _serve(self, server: uvicorn.Server, cascade: Cascade) -> None:
        ending = asyncio.create_task(self._end_late_replies(server))
        await server.serve([self._listener.socket])
        ending.cancel()
        await cascade.close(GRACE_SECONDS)

    async def _end_late_replies(self, server: uvicorn.Server) -> None:
        """End them with an error that their clients can read. uvicorn would cancel them, with tracebacks."""
        while not server.should_exit:
            await asyncio.sleep(0.1)
        await asyncio.sleep(GRACE_SECONDS)
        self._stopping.set()

    def wait(self) -> None:
        """Block until the process is interrupted."""
        while not self._serving.done():
            wait([self._serving], timeout=0.5)  # an endless wait would miss a signal sent to another thread
        self._serving.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._uvicorn is not None:
            self._uvicorn.should_exit = True
        self._web_thread.shutdown()
        self._model_thread.shutdown()
        self._listener.socket.close()
