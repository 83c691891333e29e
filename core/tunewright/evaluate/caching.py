"""Which of an evaluation's replies are kept for the next one."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from tunewright.adapters.models import find_model
from tunewright.base.cache import cache_folder
from tunewright.chat.local import LocalModel
from tunewright.chat.replies import ReplyCache
from tunewright.host.context import Context


@contextmanager
def cached_replies(context: Context, name: str) -> Iterator[None]:
    """Within the block, the model answers from the cache whenever it is asked without an adapter."""
    backend = context.backend()
    if not (backend.repeatable and isinstance(model := context.load_model(name), LocalModel)):
        yield
        return
    folder, facts = find_model(name).folder, backend.describe()
    files = {file.name: (file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir()}
    runner = [type(backend).__name__, context.settings.section("backend"), facts["device"], facts["dtype"]]
    model.replies = ReplyCache(cache_folder("replies"), [version("tunewright"), str(folder), files, runner])
    try:
        yield
    finally:
        model.replies = None
