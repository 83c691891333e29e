"""An OpenAI-compatible server for a base model and its adapters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewright import Context, Registry, Settings, name_sources, parse_options, require
from tunewright_publish.serve.options import ServeOptions

if TYPE_CHECKING:
    from tunewright_publish.serve.server import Server


@contextmanager
def serve_adapters(
    adapters: Mapping[str, str | Path] | Sequence[str | Path] = (),
    *,
    model: str | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
    **values: Any,
) -> Iterator["Server"]:
    """Serve in a background thread for as long as the `with` block lasts. Keywords are `ServeOptions`."""
    for module in ("fastapi", "uvicorn"):
        require(module, "serve", "Serving")
    from tunewright_publish.serve.models import Models, read_adapters
    from tunewright_publish.serve.rewriting import rewriting_tasks
    from tunewright_publish.serve.server import Server

    chosen = parse_options(ServeOptions, values, "serve")
    sources = name_sources(adapters)
    own_base, interfaces = read_adapters(sources, model)
    given = {"model": model or own_base, "backend": backend, "options": dict(options or {})}
    with (
        Context(parse_options(Settings, given, "serve"), registry) as context,
        rewriting_tasks(sources, context.registry) as tasks,
        Server(chosen) as server,
    ):
        server.start(lambda: Models(context, sources, interfaces, tasks))
        yield server
