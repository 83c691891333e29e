"""An OpenAI-compatible server for a base model and its adapters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewright import Context, InputError, Registry, Settings
from tunewright.adapters.store import read_adapter_record
from tunewright.base.errors import require
from tunewright.base.options import parse_options
from tunewright.operations.keywords import name_sources
from tunewright.tuned.settings import in_calibrated_precision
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
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", "Serving")
    from tunewright_publish.serve.fallback import Fallback
    from tunewright_publish.serve.models import Models, base_model
    from tunewright_publish.serve.server import Server

    chosen, sources = parse_options(ServeOptions, values, "serve"), name_sources(adapters)
    for key in options or ():
        if key.partition(".")[0] not in ("backend", *["fallback"] * bool(chosen.fallback)):
            raise InputError(
                f"Serving takes only `backend.` options, and `fallback.` ones with --fallback, and '{key}' "
                "is not one. Leave it out."
            )
    if chosen.fallback and not sources:
        if not chosen.record:
            raise InputError("Name an adapter to serve, or add --record FILE to record a program's requests.")
        if model or chosen.audit or chosen.allow_swap:
            raise InputError(
                "--model, --audit and --allow-swap need an adapter. Name one, or leave them out."
            )
    if not backend and any(read_adapter_record(source).head for source in sources.values()):
        backend = "torch"  # the only one that runs encoders
    given = {"model": base_model(sources, model), "backend": backend, "options": options or {}}
    for source in sources.values():
        given = in_calibrated_precision(given, source)
    settings = parse_options(Settings, given, "serve")
    with Context(settings, registry) as context, Server(chosen) as server:
        fallback = Fallback(context, chosen.fallback, chosen.fallback_url) if chosen.fallback else None
        server.start(lambda: Models(context, sources, bool(fallback)), fallback)
        yield server
