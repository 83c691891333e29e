"""The tasks that turn a client's request into the prompt that their adapter learned."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tunewright import (
    Adapter,
    Context,
    Job,
    Registry,
    Settings,
    Task,
    TunewrightError,
    inherit_settings,
    load_adapter,
    parse_options,
)
from tunewright_publish.trained import system_prompt

log = logging.getLogger(__name__)


@contextmanager
def rewriting_tasks(sources: Mapping[str, str], registry: Registry) -> Iterator[dict[str, Task]]:
    """By adapter, each task that has a `rewrite_request` of its own, set up as it was in training."""
    tasks = {}
    with ExitStack() as contexts:
        for name, source in sources.items():
            adapter = load_adapter(source)
            if not _rewrites(adapter, registry):
                continue
            try:
                values = inherit_settings({}, source) | {"system_prompt": system_prompt(adapter)}
                settings = parse_options(Settings, values, source)
                tasks[name] = Job(contexts.enter_context(Context(settings, registry))).task
            except TunewrightError as error:
                log.warning(f"Requests reach '{name}' as they are sent, since its task did not load: {error}")
        yield tasks


def _rewrites(adapter: Adapter, registry: Registry) -> bool:
    """Other tasks are never built, so that serving needs none of their files, libraries or servers."""
    try:
        kind = registry.get("task", adapter.record.get("settings", {}).get("task") or "").load()
    except TunewrightError:
        return False
    return getattr(kind, "rewrite_request", Task.rewrite_request) is not Task.rewrite_request
