"""Holding Python's garbage collector back while many lasting objects are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """It would search the growing heap again and again, which takes a third of the time of reading a file."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if not gc.get_freeze_count():
                # This moves the new objects to the oldest generation, and saves two searches of them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
