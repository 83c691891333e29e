"""The tasks that turn a client's request into the prompt that their adapter learned."""

import logging

from tunewright import Context, Job, Registry, Settings, Task, TunewrightError, load_adapter
from tunewright.adapters.adapter import Adapter
from tunewright.base.options import parse_options
from tunewright.operations.keywords import inherit_settings
from tunewright_publish.trained import system_prompt

log = logging.getLogger(__name__)


def rewriting_task(name: str, source: str, context: Context) -> Task | None:
    """The adapter's task, set up as it was in training, if it has a `rewrite_request` of its own."""
    adapter = load_adapter(source)
    if not _rewrites(adapter, context.registry):
        return None
    try:
        values = inherit_settings({}, source) | {"system_prompt": system_prompt(adapter)}
        return Job(context.owned(Context(parse_options(Settings, values, source), context.registry))).task
    except TunewrightError as error:
        log.warning(f"Requests reach '{name}' as they are sent, since its task did not load: {error}")
        return None


def _rewrites(adapter: Adapter, registry: Registry) -> bool:
    """Other tasks are never built, so that serving needs none of their files, libraries or servers."""
    try:
        kind = registry.get("task", adapter.record.task or "").load()
    except TunewrightError:
        return False
    return getattr(kind, "rewrite_request", Task.rewrite_request) is not Task.rewrite_request
